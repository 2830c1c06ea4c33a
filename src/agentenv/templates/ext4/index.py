"""An index of a file system, which leads from changed blocks to the paths that they belong to.

Building it reads every directory once. With it, a comparison with any later state of that disk
reads only what has changed, however many files there are.
"""

import bisect
import stat
import struct
from array import array
from collections.abc import Iterable, Iterator

from agentenv.errors import ImageError
from agentenv.templates.ext4.reading import BLOCK, HAS_EXTENTS, ROOT, Device, Reader

_MAX_EXTENT_TREE_DEPTH = 5
# A length above this marks an extent that has not been written.
_MAX_EXTENT_BLOCKS = 32768
# Reading a file changes its time of access and so its checksum. These parts have neither.
_SIGNIFICANT = slice(0, 8), slice(12, 0x7C), slice(0x84, 0x8C), slice(0x90, None)
_LOW_HALF = (1 << 32) - 1


class Ranges:
    """A set of a disk's bytes."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Take offsets and lengths, in any order."""
        self._starts: list[int] = []
        self._ends: list[int] = []
        for offset, length in sorted(ranges):
            if self._ends and offset <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], offset + length)
            else:
                self._starts.append(offset)
                self._ends.append(offset + length)

    def blocks_within(self, first: int = 0, count: int = 1 << 50) -> Iterator[range]:
        """Yield the runs of blocks, among these, that have any of the bytes."""
        place = bisect.bisect(self._ends, first * BLOCK)
        while place < len(self._ends) and self._starts[place] < (first + count) * BLOCK:
            stop = (self._ends[place] + BLOCK - 1) // BLOCK
            yield range(max(first, self._starts[place] // BLOCK), min(first + count, stop))
            place += 1


def extents_under(
    device: Device, node: bytes, levels: int = _MAX_EXTENT_TREE_DEPTH
) -> Iterator[tuple[int, int]]:
    """Yield the first block and the length of all that a node of an extent tree leads to."""
    _, count, _, depth = struct.unpack_from("<4H", node)
    if depth > levels or 12 * (count + 1) > len(node):
        raise ImageError("the file system is damaged: a file's extents are malformed")
    for at in range(12, 12 * (count + 1), 12):
        if depth:
            low, high = struct.unpack_from("<4xIH", node, at)
            block = high << 32 | low
            yield block, 1
            child = device.read(block * BLOCK, BLOCK).ljust(BLOCK, b"\0")
            yield from extents_under(device, child, depth - 1)
        else:
            length, high, low = struct.unpack_from("<4xHHI", node, at)
            yield high << 32 | low, (length - 1) % _MAX_EXTENT_BLOCKS + 1


def build(files: Reader) -> bytes:
    """Return the index of a file system, as `Index` reads it."""
    # Pairs of an inode and a directory that has it, and triples of blocks and their inode.
    links: list[int] = []
    extents: list[tuple[int, int, int]] = []
    left, seen = [ROOT], {ROOT}
    while left:
        number = left.pop()
        inode = files.inode(number)
        if inode.flags & HAS_EXTENTS:
            runs = extents_under(files.device, bytes(inode.body))
            extents += [(first + count, first, number) for first, count in runs]
        if block := inode.xattr_high << 32 | inode.xattr_block:
            extents.append((block + 1, block, number))
        for child in files.entries(number).values() if stat.S_ISDIR(inode.mode) else ():
            links.append(child << 32 | number)
            if child not in seen:
                seen.add(child)
                left.append(child)
    numbers = array("Q", [len(links), *sorted(links)])
    for column in zip(*sorted(extents), strict=True):
        numbers.extend(column)
    return numbers.tobytes()


class Index:
    """The index of the older of two file systems. Nothing is copied out of its buffer."""

    def __init__(self, content: memoryview) -> None:
        numbers = content.cast("Q")
        self._links, rest = numbers[1 : 1 + numbers[0]], numbers[1 + numbers[0] :]
        count = len(rest) // 3
        self._ends, self._firsts, self._owners = (rest[n * count :][:count] for n in range(3))

    def touched(self, old: Reader, new: Reader, unlike: Ranges) -> set[int] | None:
        """Return the inodes that may differ, and their ancestors, or None if any may differ."""
        tables = old.inode_tables()
        is_alike = old.geometry[1:] == new.geometry[1:] and old.geometry.block_bytes == BLOCK
        if not is_alike or tables != new.inode_tables()[: len(tables)]:
            return None
        found = {ROOT, *_changed_inodes(old, new, tables, unlike)}
        for blocks in unlike.blocks_within():
            place = bisect.bisect(self._ends, blocks.start)
            while place < len(self._ends) and self._firsts[place] < blocks.stop:
                owner, first, end = self._owners[place], self._firsts[place], self._ends[place]
                # A block that has only moved from the journal to its place is still the same.
                own_blocks = range(max(first, blocks.start), min(end, blocks.stop))
                if owner not in found and any(_differs(old, new, each) for each in own_blocks):
                    found.add(owner)
                place += 1
        left = list(found)
        while left:
            child = left.pop()
            first, stop = (bisect.bisect_left(self._links, n << 32) for n in (child, child + 1))
            parents = {link & _LOW_HALF for link in self._links[first:stop]} - found
            found |= parents
            left += parents
        return found


def _differs(old: Reader, new: Reader, block: int) -> bool:
    return old.device.read(block * BLOCK, BLOCK) != new.device.read(block * BLOCK, BLOCK)


def _changed_inodes(old: Reader, new: Reader, tables: list[int], unlike: Ranges) -> Iterator[int]:
    size, per_group = old.geometry.inode_bytes, old.geometry.inodes_per_group
    for group, table in enumerate(tables):
        for blocks in unlike.blocks_within(table, (size * per_group + BLOCK - 1) // BLOCK):
            for block in blocks:
                before, after = (each.device.read(block * BLOCK, BLOCK) for each in (old, new))
                for at in range(0, BLOCK, size) if before != after else ():
                    was, is_now = before[at : at + size], after[at : at + size]
                    if was != is_now and any(was[part] != is_now[part] for part in _SIGNIFICANT):
                        yield group * per_group + ((block - table) * BLOCK + at) // size + 1
