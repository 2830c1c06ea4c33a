import pytest
from harness.blocks import layer_store
from harness.vmms import needs_ublk


@pytest.fixture(
    params=[
        pytest.param("fuse", marks=pytest.mark.root),
        pytest.param("ublk", marks=[pytest.mark.root, needs_ublk]),
    ]
)
def blocks(request, tmp_path):
    with layer_store(tmp_path, request.param) as store_and_run:
        yield store_and_run
