"""Shows a disk as it would be once its journal was replayed, without writing to it.

After `sync`, a guest's changes to directories and inodes may be only in the journal. The format is
JBD2, which Linux describes in Documentation/filesystems/ext4/journal.rst.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from agentenv.errors import ImageError
from agentenv.templates.ext4.index import Ranges
from agentenv.templates.ext4.reading import BLOCK, Device, Reader

_MAGIC = 0xC03B3998
_HEADER = struct.Struct(">3I")
_DESCRIPTOR, _COMMIT, _REVOCATION = 1, 2, 5
_HAS_WIDE_BLOCKS, _HAS_CHECKSUMS_V2, _HAS_CHECKSUMS_V3 = 0x2, 0x8, 0x10
_IS_ESCAPED, _HAS_SAME_UUID, _IS_LAST = 0x1, 0x2, 0x8
_UUID_BYTES = 16


class _Copy(NamedTuple):
    """Where the journal has a block's newest content."""

    block: int
    # Its first word looked like the journal's own, and was zeroed.
    is_escaped: bool


def _tags(descriptor: bytes, features: int) -> Iterator[tuple[int, int]]:
    """Yield the number and the flags of each block that follows a descriptor in the journal."""
    is_wide = features & _HAS_WIDE_BLOCKS
    if features & _HAS_CHECKSUMS_V3:
        size = 16
    else:
        size = (12 if is_wide else 8) + (2 if features & _HAS_CHECKSUMS_V2 else 0)
    end = BLOCK - (4 if features & (_HAS_CHECKSUMS_V2 | _HAS_CHECKSUMS_V3) else 0)
    at, flags = _HEADER.size, 0
    while at + size <= end and not flags & _IS_LAST:
        low, flags = struct.unpack_from(">I2xH", descriptor, at)
        high = int.from_bytes(descriptor[at + 8 : at + 12]) if is_wide else 0
        yield high << 32 | low, flags
        at += size + (0 if flags & _HAS_SAME_UUID else _UUID_BYTES)


def _revoked(record: bytes, features: int) -> Iterator[int]:
    size = 8 if features & _HAS_WIDE_BLOCKS else 4
    for at in range(16, min(BLOCK, int.from_bytes(record[12:16])) - size + 1, size):
        yield int.from_bytes(record[at : at + size])


def _committed_copies(device: Device) -> dict[int, _Copy]:
    """Read the journal up to its last whole transaction."""
    files = Reader(device)
    journal = files.geometry.journal_inode
    if not journal:
        return {}
    head = device.read(files.physical_block(journal, 0) * BLOCK, BLOCK)
    magic, size, length, first, sequence, place, features = struct.unpack_from(">I8x5I8xI", head)
    if not place:
        return {}
    if magic != _MAGIC or size != BLOCK or not 0 < first <= place < length:
        raise ImageError("the file system is damaged: its journal has no valid header")
    # The journal is a ring, and is read once at most.
    ring = (first + (place - first + step) % (length - first) for step in range(length - first))
    blocks = (files.physical_block(journal, each) for each in ring)

    copies: dict[int, _Copy] = {}
    written: dict[int, _Copy] = {}
    revoked: list[int] = []
    for block in blocks:
        record = device.read(block * BLOCK, BLOCK).ljust(BLOCK, b"\0")
        magic, kind, own_sequence = _HEADER.unpack_from(record)
        if magic != _MAGIC or own_sequence != sequence:
            break
        if kind == _DESCRIPTOR:
            for (target, flags), source in zip(_tags(record, features), blocks, strict=False):
                written[target] = _Copy(source, bool(flags & _IS_ESCAPED))
        elif kind == _REVOCATION:
            revoked += _revoked(record, features)
        elif kind == _COMMIT:
            copies |= written
            for target in revoked:
                copies.pop(target, None)
            written, revoked, sequence = {}, [], (sequence + 1) & 0xFFFFFFFF
        else:
            break
    return copies


class Replayed:
    """A read-only `Device` that has the journal's committed blocks in their places."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copies = _committed_copies(device)

    def ranges_unlike(self, other: "Replayed", unlike: Ranges) -> list[tuple[int, int]]:
        """Return the offset and the length of each block that the two journals may leave unequal.

        The two disks are equal outside `unlike`. A journal that they share can be long.
        """
        replaced_alike = {
            number
            for number, copy in self._copies.items() & other._copies.items()
            if not any(unlike.blocks_within(copy.block, 1))
        }
        replaced = self._copies.keys() | other._copies.keys()
        return [(number * BLOCK, BLOCK) for number in replaced - replaced_alike]

    def read(self, offset: int, length: int) -> bytes:
        """Read a range of bytes."""
        numbers = range(offset // BLOCK, (offset + length + BLOCK - 1) // BLOCK)
        if self._copies.keys().isdisjoint(numbers):
            return self._device.read(offset, length)
        return b"".join(map(self._block, numbers))[offset % BLOCK :][:length]

    def _block(self, number: int) -> bytes:
        copy = self._copies.get(number, _Copy(number, False))
        content = self._device.read(copy.block * BLOCK, BLOCK)
        return _MAGIC.to_bytes(4) + content[4:] if copy.is_escaped else content

    def write(self, offset: int, data: bytes) -> None:
        """Refuse to write."""
        raise ImageError("a snapshot's disk cannot be written")
