"""A real blockd, and its devices as a VMM sees them."""

import asyncio
import contextlib
import ctypes
import os

from agentenv.layers.blockd import Blockd
from agentenv.layers.store import LayerStore

_PUNCH_HOLE = 3
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def layer_store(directory):
    """Yields the store, and a function that runs its coroutines."""
    with asyncio.Runner() as runner:
        blockd = Blockd(directory / "blockd")
        runner.run(blockd.start())
        try:
            yield LayerStore(directory / "layers", blockd), runner.run
        finally:
            runner.run(blockd.stop())


def discard(fd, offset, length):
    if _libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_long(offset), ctypes.c_long(length)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
