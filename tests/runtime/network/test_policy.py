"""Which network policies a create accepts."""

import pytest
from e2b import SandboxException


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"allow_out": ["https://good.test"]}, "ports and IPv6 are not supported"),
        ({"deny_out": ["10.0.0.256"]}, "denyOut: '10.0.0.256' is neither an address"),
        ({"deny_out": ["1.1.1.1 } flush ruleset"]}, "is neither an address"),
        ({"rules": {"good.test": [{}]}}, "network.rules is not supported"),
    ],
)
def test_a_rule_that_would_not_be_enforced_is_refused(fake, network, cause):
    with pytest.raises(SandboxException, match=cause):
        fake.create(network=network)
    assert fake.sandbox_ids() == []
