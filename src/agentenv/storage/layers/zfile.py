"""overlaybd's ZFile: a file compressed in blocks that can be read one by one."""

import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

import cramjam
import google_crc32c
import numpy as np
from numpy.typing import NDArray

from agentenv.errors import FormatError

MAGIC = bytes.fromhex("5a46696c65000100 74756a692e79796640416c6962616261")
HEADER_SIZE = 512

_FIELDS = struct.Struct("<24sIIQQQQI4xIBBB5xIB")
_HEADER_IS_FINAL, _HAS_CHECKSUMS = 8, 16
_LZ4, _ZSTD = 1, 2
_MAX_BLOCK_BYTES = 65536
_MAX_BLOCKS = 1 << 26
_BLOCK_SEED = 100007

# Reads a range of the file, given its offset and its length.
Read = Callable[[int, int], Awaitable[bytes]]


def checksum(data: bytes, seed: int = 0) -> int:
    """Return the CRC-32C of `data` without the usual inversions."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"not a usable ZFile: {problem}")


@dataclass(frozen=True)
class ZFile:
    """A ZFile's parameters and jump table."""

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
        _check(end >= 2 * HEADER_SIZE, "it is cut short")
        if not _FIELDS.unpack_from(header)[3] & _HEADER_IS_FINAL:
            header = await read(end - HEADER_SIZE, HEADER_SIZE)
        magic, _, header_sum, flags, table_offset, count, size, table_sum, block_size, *options = (
            _FIELDS.unpack_from(header)
        )
        algorithm, _, uses_dictionary, dictionary_size, blocks_have_sums = options
        _check(magic == MAGIC, "it has no trailer, so it is cut short")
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
        starts = np.cumsum(np.append([HEADER_SIZE + dictionary_size], lengths), dtype=np.int64)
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
