"""Another program's overlaybd layer, perhaps compressed as a ZFile, as the source of a copy."""

import asyncio
import re
import struct
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import cramjam
import google_crc32c
import numpy as np
from numpy.typing import NDArray

from agentenv.errors import FormatError
from agentenv.storage.layers.copies import CHUNK, runs

ZFILE_MAGIC = bytes.fromhex("5a46696c65000100 74756a692e79796640416c6962616261")
_ZFILE_HEADER_SIZE = 512

_FIELDS = struct.Struct("<24sIIQQQQI4xIBBB5xIB")
_HEADER_IS_FINAL, _HAS_CHECKSUMS = 8, 16
_LZ4, _ZSTD = 1, 2
_MAX_BLOCK_BYTES = 65536
_MAX_BLOCKS = 1 << 26
_BLOCK_SEED = 100007

# Reads a range of the file, given its offset and its length.
Read = Callable[[int, int], Awaitable[bytes]]

_TAR_BLOCK = 512
# Not the shared threads, any of which may be waiting for what these bring.
_threads = ThreadPoolExecutor(4, "blobs")


def checksum(data: bytes, seed: int = 0) -> int:
    """Return the CRC-32C of `data` without the usual inversions."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"not a usable ZFile: {problem}")


@dataclass(frozen=True)
class ZFile:
    """The parameters and jump table of a file compressed in blocks that can be read one by one."""

    # Uncompressed.
    size: int
    _block_size: int
    _algorithm: int
    _blocks_have_sums: bool
    # Where each block begins, and where the last ends.
    _starts: NDArray[np.int64]

    @classmethod
    async def open(cls, header: bytes, read: Read, end: int) -> Self:
        """Read and check the jump table of a ZFile that is `end` bytes long."""
        _check(end >= 2 * _ZFILE_HEADER_SIZE, "it is cut short")
        if not _FIELDS.unpack_from(header)[3] & _HEADER_IS_FINAL:
            header = await read(end - _ZFILE_HEADER_SIZE, _ZFILE_HEADER_SIZE)
        magic, _, header_sum, flags, table_offset, count, size, table_sum, block_size, *options = (
            _FIELDS.unpack_from(header)
        )
        algorithm, _, uses_dictionary, dictionary_size, blocks_have_sums = options
        _check(magic == ZFILE_MAGIC, "it has no trailer, so it is cut short")
        _check(algorithm in (_LZ4, _ZSTD), f"compression {algorithm} is unknown")
        _check(not uses_dictionary, "it needs a dictionary")
        _check(block_size and _MAX_BLOCK_BYTES % block_size == 0, f"a block is {block_size} bytes")
        _check(count == -(-size // block_size), "its size and its number of blocks disagree")
        _check(0 < count <= _MAX_BLOCKS, f"it has {count} blocks")
        _check(table_offset + 4 * count <= end, "its jump table is misplaced")
        table = await read(table_offset, 4 * count)
        if flags & _HAS_CHECKSUMS:
            blanked = header[:28] + bytes(4) + header[32:]
            _check(checksum(blanked) == header_sum, "its header's checksum is wrong")
            _check(checksum(table) == table_sum, "its jump table's checksum is wrong")
        lengths = np.frombuffer(table, "<u4")
        starts = np.cumsum(
            np.append([_ZFILE_HEADER_SIZE + dictionary_size], lengths), dtype=np.int64
        )
        _check(starts[-1] <= table_offset, "its blocks overrun")
        _check(
            lengths.min() > 0 and lengths.max() <= 2 * _MAX_BLOCK_BYTES, "a block's size is wrong"
        )
        return cls(size, block_size, algorithm, blocks_have_sums == 1, starts)

    def _blocks(self, offset: int, length: int) -> tuple[int, list[int]]:
        first, end = offset // self._block_size, -(-(offset + length) // self._block_size)
        return first, self._starts[first : end + 1].tolist()

    def span(self, offset: int, length: int) -> tuple[int, int]:
        """Return the offset and length of the blocks that hold a range aligned to 64 KiB."""
        _, starts = self._blocks(offset, length)
        return starts[0], starts[-1] - starts[0]

    def decode(self, offset: int, length: int, span: bytes) -> bytes:
        """Decompress a range from its `span`, verifying every checksum that the file has."""
        first, starts = self._blocks(offset, length)
        return b"".join(
            self._decode(first + at, span[starts[at] - starts[0] : starts[at + 1] - starts[0]])
            for at in range(len(starts) - 1)
        )

    def _decode(self, number: int, stored: bytes) -> bytearray:
        if self._blocks_have_sums:
            stored, expected = stored[:-4], int.from_bytes(stored[-4:], "little")
            _check(checksum(stored, _BLOCK_SEED) == expected, f"block {number}'s checksum is wrong")
        block = bytearray(min(self._block_size, self.size - number * self._block_size))
        try:
            if self._algorithm == _LZ4:
                size = cramjam.lz4.decompress_block_into(stored, block, output_len=len(block))
            else:
                size = cramjam.zstd.decompress_into(stored, block)
        except (cramjam.DecompressionError, OSError) as error:
            raise FormatError(f"not a usable ZFile: block {number}: {error}") from error
        _check(size == len(block), f"block {number} is cut short")
        return block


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
        if size < 2 * _ZFILE_HEADER_SIZE:
            raise FormatError("a layer is cut short")
        head = await read(0, min(size, 4 * _TAR_BLOCK))
        start, length = _payload(head, size)
        if not 2 * _ZFILE_HEADER_SIZE <= length <= size - start:
            raise FormatError("a layer is cut short")

        async def read_payload(offset: int, length: int) -> bytes:
            return await read(start + offset, length)

        if not head.startswith(ZFILE_MAGIC, start):
            return cls(read_payload, length, None)
        header = head[start : start + _ZFILE_HEADER_SIZE]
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
