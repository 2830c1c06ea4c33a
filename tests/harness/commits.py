"""Layers and commits for a repository, with no node behind them."""

import asyncio
import random
import uuid

from agentenv.storage.layers.copies import CHUNK
from agentenv.storage.layers.lsmt import layer_from_raw
from agentenv.storage.repository.documents import Commit, StoredLayer
from agentenv.storage.repository.packs import Outgoing


class FileSource:
    def __init__(self, path):
        self.content, self.asked = path.read_bytes(), []

    async def size(self):
        return len(self.content)

    async def fetch(self, numbers):
        self.asked.append(list(numbers))
        await asyncio.sleep(0)
        return {number: self.content[number * CHUNK : (number + 1) * CHUNK] for number in numbers}


def make_layer(directory, seed, size=1 << 20):
    """Every other page of it compresses."""
    noise = random.Random(seed)
    raw = b"".join(noise.randbytes(4096) + b"x" * 4096 for _ in range(size // 8192))
    (directory / "raw").write_bytes(raw)
    layer_from_raw(directory / "raw", directory / f"layer-{seed}")
    return directory / f"layer-{seed}"


async def uploaded(repository, path):
    outgoing = await Outgoing.of(path)
    await outgoing.upload(repository.objects)
    return outgoing.packed


def commit_of(*packed, **more):
    layers = {each.digest: StoredLayer(place=each, stored_bytes=0) for each in packed}
    content = {"manifest": "", "device_state": b"\xff", "layers": layers}
    return Commit(snapshot_id=str(uuid.uuid4()), **content, **more)
