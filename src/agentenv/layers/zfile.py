"""overlaybd's ZFile: a file compressed in blocks that can be read one by one."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

import cramjam
import google_crc32c
import numpy as np

from agentenv.errors import FormatError

MAGIC = bytes.fromhex("5a46696c65000100 74756a692e79796640416c6962616261")

_HEADER_SIZE = 512
_FIELDS = struct.Struct("<24sIIQQQQI4xIBBB5xIB")
_HEADER_IS_FINAL, _HAS_CHECKSUMS = 8, 16
_LZ4, _ZSTD = 1, 2
_LARGEST_BLOCK = 65536
_BLOCK_SEED = 100007


def checksum(data: bytes, seed: int = 0) -> int:
    """CRC-32C without the usual inversions."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"not a usable ZFile: {problem}")


def _decompress(algorithm: int, stored: bytes, size: int) -> bytes:
    if algorithm == _LZ4:
        return bytes(cramjam.lz4.decompress_block(stored, output_len=size))
    block = bytearray(size)
    return bytes(block[: cramjam.zstd.decompress_into(stored, block)])


def read_blocks(file: BinaryIO) -> Iterator[bytes]:
    """The uncompressed content, in order, with every checksum that the file has verified."""
    end = file.seek(0, os.SEEK_END)
    _check(end >= 2 * _HEADER_SIZE, "it is cut short")
    file.seek(0)
    header = file.read(_HEADER_SIZE)
    if not _FIELDS.unpack_from(header)[3] & _HEADER_IS_FINAL:
        file.seek(end - _HEADER_SIZE)
        header = file.read(_HEADER_SIZE)
    magic, _, header_sum, flags, table_offset, count, size, table_sum, block_size, *options = (
        _FIELDS.unpack_from(header)
    )
    algorithm, _, uses_dictionary, dictionary_size, blocks_have_sums = options
    _check(magic == MAGIC, "it has no trailer, so it is cut short")
    _check(algorithm in (_LZ4, _ZSTD), f"compression {algorithm} is unknown")
    _check(not uses_dictionary, "it needs a dictionary")
    _check(0 < block_size <= _LARGEST_BLOCK, f"its blocks are {block_size} bytes")
    _check(count == -(-size // block_size), "its size and its number of blocks disagree")
    _check(table_offset + 4 * count <= end, "its jump table is misplaced")
    file.seek(table_offset)
    table = file.read(4 * count)
    if flags & _HAS_CHECKSUMS:
        blanked = header[:28] + bytes(4) + header[32:]
        _check(checksum(blanked) == header_sum, "its header's checksum is wrong")
        _check(checksum(table) == table_sum, "its jump table's checksum is wrong")
    lengths = np.frombuffer(table, "<u4")
    start = _HEADER_SIZE + dictionary_size
    _check(start + int(lengths.sum(dtype=np.uint64)) <= table_offset, "its blocks overrun")

    file.seek(start)
    for number, length in enumerate(lengths.tolist()):
        stored = file.read(length)
        if blocks_have_sums == 1:
            stored, expected = stored[:-4], int.from_bytes(stored[-4:], "little")
            _check(checksum(stored, _BLOCK_SEED) == expected, f"block {number}'s checksum is wrong")
        wanted = min(block_size, size - number * block_size)
        try:
            block = _decompress(algorithm, stored, wanted)
        except cramjam.DecompressionError as error:
            raise FormatError(f"not a usable ZFile: block {number}: {error}") from error
        _check(len(block) == wanted, f"block {number} is cut short")
        yield block
