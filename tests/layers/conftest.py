import pytest
from harness.blocks import layer_store


@pytest.fixture
def blocks(tmp_path):
    with layer_store(tmp_path) as store_and_run:
        yield store_and_run
