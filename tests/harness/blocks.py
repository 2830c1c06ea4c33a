"""A real blockd, and its devices as a VMM sees them."""

import asyncio
import contextlib
import mmap
import os
import random
from pathlib import Path

from agentenv.config import BlockdSettings
from agentenv.storage.layers.blockd import Blockd
from agentenv.storage.layers.extents import stack
from agentenv.storage.layers.store import LayerStore, new_layer_id

SECTOR = 512
# Past the longest entry of an index, and past one group of blockd's bitmaps.
SIZE = 17 << 20
NOISE = random.Random(0).randbytes(SIZE + 4096)


def worker_of(keeper):
    """The pid of the blockd that does the work, or None between two."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, parent = Path("/proc", pid, "stat").read_text().rpartition(") ")[2].split()[:2]
            if int(parent) == keeper and state != "Z":
                return int(pid)
    return None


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


class Disk:
    """A writable device over a stack, as a sandbox has."""

    def __init__(self, store, run):
        self.store, self.run, self.blockd = store, run, store.blockd
        self.name, self.layers, self.views = new_layer_id(), [], []
        self.move_on(0)
        self.path = run(self.blockd.expose(self.name))
        # A block device has a cache, which would answer in blockd's place.
        self.fd = os.open(self.path, os.O_RDWR | os.O_DIRECT * self.path.is_block_device())

    def read(self, offset, length):
        with mmap.mmap(-1, length) as aligned:
            assert os.preadv(self.fd, [aligned], offset) == length
            return aligned.read()

    def write(self, offset, data):
        with mmap.mmap(-1, len(data)) as aligned:
            aligned.write(data)
            assert os.pwritev(self.fd, [aligned], offset) == len(data)

    def table(self, layers):
        return stack([self.store.table(layer) for layer in layers])

    def put_view(self, name):
        self.run(self.blockd.put_view(name, SIZE, self.table(self.layers), is_memory=False))

    def move_on(self, revision):
        self.upper = new_layer_id()
        self.run(self.store.create(self.upper))
        self.views.append(new_layer_id())
        self.put_view(self.views[-1])
        self.run(
            self.blockd.put_disk(self.name, self.views[-1], self.store.path(self.upper), revision)
        )

    def seal(self):
        changes = self.run(self.blockd.changes(self.name, self.path))
        self.layers.append(self.run(self.store.seal_upper(self.upper, SIZE, changes)).id)
        return changes.revision

    def compact(self, start, end):
        run = self.layers[start:end]
        self.layers[start:end] = [
            self.run(self.store.pack(new_layer_id(), SIZE, self.table(run))).id
        ]
        self.put_view(self.views[-1])
        self.run(self.store.remove(run))

    def close(self):
        os.close(self.fd)
        for name in (self.name, *self.views):
            self.run(self.blockd.remove(name))
        self.run(self.store.remove(self.store.ids()))
