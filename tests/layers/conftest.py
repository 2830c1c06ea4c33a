import pytest
from harness.blocks import layer_store


@pytest.fixture(params=["fuse", pytest.param("ublk", marks=pytest.mark.needs_lab)])
def blocks(request, tmp_path):
    with layer_store(tmp_path, request.param) as store_and_run:
        yield store_and_run
