"""overlaybd's LSMT file: a header, data, an index of extents, and a trailer."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from agentenv.errors import FormatError
from agentenv.host.durable import allocated_ranges
from agentenv.storage.layers.extents import (
    LENGTH,
    OFFSET,
    POSITION,
    SOURCE,
    ZERO,
    Extents,
    join_neighbours,
    make_extents,
    no_extents,
)

HEADER_SIZE = 4096
SECTOR = 512
MAGIC = bytes.fromhex("4c534d5400010200 657e63d29444084ca2d2c8ec4fcfae8a")

_FIELDS = struct.Struct("<24sIIQQQ37s37s2xBB256s")
_IS_HEADER, _IS_DATA, _IS_SEALED = 1, 2, 4
_VERSION = 1
_NO_UUID = b"00000000-0000-0000-0000-000000000000"
_ENTRY_SIZE = 16
_ENTRIES_PER_BLOCK = 256
_MAX_ENTRIES = 1 << 26
_PADDING = (1 << 50) - 1
# The longest entry that keeps its successor aligned to 4 KiB.
_MAX_ENTRY_BYTES = 16376 * SECTOR

_PAGE = 4096
_BATCH = 4 << 20


@dataclass(frozen=True)
class Index:
    """The size of a layer's device, and the extents that the layer maps."""

    size: int
    extents: Extents


def _block(flags: int, index_offset: int, entries: int, size: int) -> bytes:
    fields = (index_offset, entries, size, _NO_UUID, _NO_UUID, _VERSION, 1, b"")
    return _FIELDS.pack(MAGIC, _FIELDS.size, flags, *fields).ljust(HEADER_SIZE, b"\0")


def _encode(extents: Extents) -> bytes:
    counts = -(-extents[:, LENGTH] // _MAX_ENTRY_BYTES)
    entries = np.repeat(extents, counts, axis=0)
    firsts = np.repeat(np.cumsum(counts) - counts, counts)
    skipped = (np.arange(len(entries)) - firsts) * _MAX_ENTRY_BYTES
    zeroed = entries[:, SOURCE] == ZERO
    offsets = (entries[:, OFFSET] + skipped) // SECTOR
    lengths = np.minimum(entries[:, LENGTH] - skipped, _MAX_ENTRY_BYTES) // SECTOR
    # Other readers check the position of a zeroed entry too.
    positions = np.where(zeroed, HEADER_SIZE, entries[:, POSITION] + skipped) // SECTOR

    words = np.zeros((len(entries) + -len(entries) % _ENTRIES_PER_BLOCK, 2), "<u8")
    words[:, 0] = _PADDING
    words[: len(entries), 0] = offsets.astype("<u8") | lengths.astype("<u8") << 50
    words[: len(entries), 1] = positions.astype("<u8") | zeroed.astype("<u8") << 55
    return words.tobytes()


def seal(path: Path, index: Index, data_end: int | None = None) -> None:
    """Make a layer of a file whose data is in place: add an index at `data_end`, or at its end."""
    entries = _encode(index.extents)
    with open(path, "r+b") as file:
        end = max(HEADER_SIZE, file.seek(0, os.SEEK_END) if data_end is None else data_end)
        end += -end % HEADER_SIZE
        fields = (end, len(entries) // _ENTRY_SIZE, index.size)
        file.seek(0)
        file.write(_block(_IS_HEADER | _IS_DATA | _IS_SEALED, *fields))
        file.seek(end)
        file.write(entries + _block(_IS_DATA | _IS_SEALED, *fields))
        file.truncate()


def _check(path: Path, condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"{path} is not a usable overlaybd layer: {problem}")


def _read_trailer(path: Path) -> tuple[int, int, int]:
    """Return the index's offset and length, and the device's size."""
    check = partial(_check, path)
    with open(path, "rb") as file:
        check(file.read(len(MAGIC)) == MAGIC, "it has no LSMT header")
        trailer_offset = file.seek(0, os.SEEK_END) - HEADER_SIZE
        check(trailer_offset >= HEADER_SIZE, "it is cut short")
        file.seek(trailer_offset)
        magic, _, flags, index_offset, count, size, _, _, version, _, _ = _FIELDS.unpack(
            file.read(_FIELDS.size)
        )
    sealed = flags & (_IS_HEADER | _IS_DATA | _IS_SEALED) == _IS_DATA | _IS_SEALED
    check(magic == MAGIC and sealed, "it has no trailer, so it is cut short or not sealed")
    check(version <= _VERSION, f"its format is version {version}, and this reads {_VERSION}")
    check(size <= _PADDING * SECTOR, "its size is impossible")
    index_end = index_offset + count * _ENTRY_SIZE
    check(HEADER_SIZE <= index_offset <= index_end <= trailer_offset, "its index is misplaced")
    check(count <= _MAX_ENTRIES, f"its index has {count} entries")
    return index_offset, count * _ENTRY_SIZE, size


def index_range(path: Path) -> tuple[int, int]:
    """Return the offset and the length of a layer's index."""
    return _read_trailer(path)[:2]


def read_index(path: Path) -> Index:
    """Read an index, and check what blockd relies on: entries are sorted, disjoint, in the file."""
    check = partial(_check, path)
    (index_offset, length, size) = _read_trailer(path)
    with open(path, "rb") as file:
        file.seek(index_offset)
        words = np.frombuffer(file.read(length), "<u8").reshape(-1, 2)

    words = words[(words[:, 0] & _PADDING != _PADDING) & (words[:, 0] >> 50 != 0)]
    offsets = (words[:, 0] & _PADDING).astype(np.int64) * SECTOR
    lengths = (words[:, 0] >> 50).astype(np.int64) * SECTOR
    zeroed = words[:, 1] >> 55 & 1 == 1
    sectors = (words[:, 1] & (1 << 55) - 1).astype(np.int64)
    inside = (sectors >= HEADER_SIZE // SECTOR) & (sectors <= (index_offset - lengths) // SECTOR)
    check((zeroed | inside).all(), "an entry points outside its data")
    check((offsets[1:] >= (offsets + lengths)[:-1]).all(), "its entries overlap or are unsorted")
    check((offsets + lengths <= size).all(), "an entry lies past the end of the device")
    positions = np.where(zeroed, 0, sectors) * SECTOR
    extents = make_extents(offsets, lengths, np.where(zeroed, ZERO, 0), positions)
    return Index(size, join_neighbours(extents))


def _allocated_pieces(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    fd = file.fileno()
    for start, end in allocated_ranges(fd):
        start, end = start - start % _PAGE, end + -end % _PAGE
        for offset in range(start, end, _BATCH):
            yield offset, os.pread(fd, min(_BATCH, end - offset), offset)


def layer_from_raw(raw: Path, layer: Path) -> None:
    """Write a bottom layer with the nonzero pages of a raw image, which is whole pages long."""
    found = [no_extents()]
    with open(raw, "rb") as source, open(layer, "wb") as target:
        target.write(bytes(HEADER_SIZE))
        for offset, data in _allocated_pieces(source):
            pages = np.frombuffer(data, np.uint64).reshape(-1, _PAGE // 8)
            used = np.flatnonzero(pages.any(axis=1))
            positions = target.tell() + np.arange(len(used)) * _PAGE
            found.append(make_extents(offset + used * _PAGE, _PAGE, 0, positions))
            target.write(pages[used].tobytes())
    seal(layer, Index(raw.stat().st_size, join_neighbours(np.concatenate(found))))


def raw_from_layer(layer: Path, raw: Path) -> None:
    """Write a sparse raw image of a bottom layer."""
    index = read_index(layer)
    with open(layer, "rb") as source, open(raw, "wb") as target:
        target.truncate(index.size)
        for offset, length, origin, position in index.extents.tolist():
            source.seek(position)
            target.seek(offset)
            if origin != ZERO:
                for done in range(0, length, _BATCH):
                    target.write(source.read(min(_BATCH, length - done)))
