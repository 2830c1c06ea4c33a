"""A real blockd, and its devices as a VMM sees them."""

import asyncio
import contextlib

from agentenv.config import BlockdSettings
from agentenv.layers.blockd import Blockd
from agentenv.layers.store import LayerStore


@contextlib.contextmanager
def layer_store(directory, transport):
    """Yields the store, and a function that runs its coroutines."""
    with asyncio.Runner() as runner:
        blockd = Blockd(directory / "blockd", BlockdSettings(transport=transport))
        runner.run(blockd.start())
        try:
            yield LayerStore(directory / "layers", blockd), runner.run
        finally:
            runner.run(blockd.stop())
