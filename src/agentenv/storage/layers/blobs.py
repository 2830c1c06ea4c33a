"""Another program's overlaybd layer, as the source of a copy."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from agentenv.errors import FormatError
from agentenv.storage.layers import zfile
from agentenv.storage.layers.copies import CHUNK, runs
from agentenv.storage.layers.zfile import Read, ZFile

_TAR_BLOCK = 512
# Not the shared threads, any of which may be waiting for what these bring.
_threads = ThreadPoolExecutor(4, "blobs")


def _payload(head: bytes, size: int) -> tuple[int, int]:
    """Return the offset and size of a layer, inside its tar wrapper if it has one."""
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
        self._size = size
        self._read = read
        self._compressed = compressed

    @classmethod
    async def open(cls, read: Read, size: int) -> Self:
        """Open a blob of `size` bytes, which `read` reads ranges of."""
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
        """Read a range of the LSMT file that begins at the start of a chunk."""
        if not self._compressed:
            return await self._read(offset, length)
        span = await self._read(*self._compressed.span(offset, length))
        decode = self._compressed.decode
        return await asyncio.wrap_future(_threads.submit(decode, offset, length, span))

    async def size(self) -> int:
        """Return the size of the LSMT file."""
        return self._size

    async def fetch(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Read chunks of the LSMT file."""
        chunks: dict[int, bytes] = {}
        for first, end in runs(numbers):
            data = await self.read(first * CHUNK, min(end * CHUNK, self._size) - first * CHUNK)
            chunks |= {first + n: data[n * CHUNK : (n + 1) * CHUNK] for n in range(end - first)}
        return chunks
