import pytest
from harness.blocks import layer_store
from harness.vmms import needs_ublk


@pytest.fixture(params=["fuse", pytest.param("ublk", marks=needs_ublk)])
def blocks(request, tmp_path):
    with layer_store(tmp_path, request.param) as store_and_run:
        yield store_and_run
