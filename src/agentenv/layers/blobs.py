"""Another program's overlaybd layer, and our own file of it, which fills as it is read."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from agentenv.errors import FormatError
from agentenv.host.tasks import cancel, gather_all
from agentenv.layers import lsmt, zfile
from agentenv.layers.zfile import Read, ZFile

# native/blockd/presence.c has these two as well.
CHUNK = 64 * 1024
MAP = ".map"

_LONGEST_RUN = 32
_TAR_BLOCK = 512
_LARGEST_LAYER = 1 << 42
# Not the shared threads, any of which may be waiting for what these bring.
_threads = ThreadPoolExecutor(4, "blobs")


def _payload(head: bytes, size: int) -> tuple[int, int]:
    """Its offset and size, inside a tar wrapper if there is one."""
    if head[257:262] != b"ustar":
        return 0, size
    try:
        if head[156:157] != b"x":
            return _TAR_BLOCK, int(head[124:136].strip(b" \0"), 8)
        named = re.search(rb"\d+ size=(\d+)\n", head[_TAR_BLOCK : 2 * _TAR_BLOCK])
        return 3 * _TAR_BLOCK, int(named[1]) if named else _payload(head[2 * _TAR_BLOCK :], -1)[1]
    except ValueError:
        raise FormatError("a layer's tar wrapper is damaged") from None


class Blob:
    """An LSMT file, perhaps in a ZFile, perhaps in a tar."""

    def __init__(self, read: Read, size: int, compressed: ZFile | None) -> None:
        self.size = size
        self._read, self._compressed = read, compressed

    @classmethod
    async def open(cls, read: Read, size: int) -> Self:
        if size < 2 * zfile.HEADER_SIZE:
            raise FormatError("a layer is cut short")
        head = await read(0, min(size, 4 * _TAR_BLOCK))
        start, length = _payload(head, size)
        if not 2 * zfile.HEADER_SIZE <= length <= size - start:
            raise FormatError("a layer is cut short")

        async def read_payload(offset: int, length: int) -> bytes:
            return await read(start + offset, length)

        if not head.startswith(zfile.MAGIC, start):
            return cls(read_payload, length, None)
        header = head[start : start + zfile.HEADER_SIZE]
        compressed = await ZFile.open(header, read_payload, length)
        return cls(read_payload, compressed.size, compressed)

    async def read(self, offset: int, length: int) -> bytes:
        """From the start of a chunk."""
        if not self._compressed:
            return await self._read(offset, length)
        span = await self._read(*self._compressed.span(offset, length))
        decode = self._compressed.decode
        return await asyncio.wrap_future(_threads.submit(decode, offset, length, span))


class Copy:
    """The plain LSMT file. A chunk is marked in its map only once it is durable."""

    def __init__(self, path: Path, blob: Blob) -> None:
        """Blocks."""
        self._path, self._blob = path, blob
        self._map_path = path.with_name(path.name + MAP)
        self._present = bytearray(self._map_path.read_bytes())
        self._coming: dict[int, asyncio.Task[None]] = {}

    @classmethod
    async def create(cls, path: Path, blob: Blob) -> Self:
        """One that has its index, checked, and none of its data."""

        def make() -> None:
            sizes = {path.name + MAP: -(-blob.size // CHUNK), path.name: blob.size}
            for name, size in sizes.items():
                with open(path.with_name(name), "xb") as file:
                    file.truncate(size)
                    os.fsync(file.fileno())

        if not 2 * lsmt.HEADER_SIZE <= blob.size <= _LARGEST_LAYER:
            raise FormatError(f"a layer's size of {blob.size} bytes is impossible")
        await asyncio.to_thread(make)
        self = await asyncio.to_thread(cls, path, blob)
        try:
            trailer = blob.size - lsmt.HEADER_SIZE
            await gather_all(self.ensure(0, 1), self.ensure(trailer, lsmt.HEADER_SIZE))
            await self.ensure(*await asyncio.to_thread(lsmt.index_range, path))
            await asyncio.to_thread(lsmt.read_index, path)
        finally:
            await self.close()
        return self

    async def complete(self) -> None:
        """Afterwards it is an ordinary layer."""
        await self.ensure(0, self._blob.size)
        await asyncio.to_thread(self._map_path.unlink)

    async def close(self) -> None:
        await cancel(*set(self._coming.values()))

    async def ensure(self, position: int, length: int) -> None:
        end = min(len(self._present), -(-(position + length) // CHUNK))
        for chunk in range(position // CHUNK, end):
            if not self._present[chunk]:
                await asyncio.shield(self._coming.get(chunk) or self._begin(chunk, end))

    def _begin(self, first: int, needed: int) -> asyncio.Task[None]:
        # A reader that has come through some chunks in a row will probably want as many again.
        behind = self._present[max(0, first - _LONGEST_RUN) : first]
        streak = len(behind) - len(behind.rstrip(b"\1"))
        limit = min(max(needed, first + streak), first + _LONGEST_RUN, len(self._present))
        end = first + 1
        while end < limit and not self._present[end] and end not in self._coming:
            end += 1
        task = asyncio.create_task(self._fetch(first, end), name="a layer's chunks")
        self._coming |= dict.fromkeys(range(first, end), task)
        # Whoever asked may have gone, and another will ask again.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _fetch(self, first: int, end: int) -> None:
        try:
            offset = first * CHUNK
            data = await self._blob.read(offset, min(end * CHUNK, self._blob.size) - offset)
            await asyncio.wrap_future(_threads.submit(self._store, first, end, data))
            self._present[first:end] = b"\1" * (end - first)
        finally:
            for chunk in range(first, end):
                del self._coming[chunk]

    def _store(self, first: int, end: int, data: bytes) -> None:
        if data != bytes(len(data)):
            with open(self._path, "r+b") as file:
                file.seek(first * CHUNK)
                file.write(data)
                file.flush()
                os.fdatasync(file.fileno())
        with open(self._map_path, "r+b") as file:
            file.seek(first)
            file.write(b"\1" * (end - first))
