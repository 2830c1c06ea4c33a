"""Changes a file system that was made with `FEATURES`, and collects the changes as a new layer."""

import bisect
import ctypes
import os
import stat
import struct
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref, c_uint, c_uint64, c_void_p
from typing import BinaryIO

from agentenv.errors import ImageError
from agentenv.templates.ext4.reading import (
    BLOCK,
    DIRECTORY_IS_FULL,
    EXTENTS_IN_INODE,
    HAS_EXTENTS,
    IS_INDEXED,
    MAX_INLINE_LINK_BYTES,
    Extent,
    Inode,
    LibraryError,
    Reader,
)

# An offset in the disk, a length, and a position in a file, in bytes.
Span = tuple[int, int, int]
# Spelled out, so that the host's mke2fs.conf changes nothing. Directory blocks are made here, and
# have no checksums.
FEATURES = (
    "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,sparse_super,"
    "large_file,huge_file,uninit_bg,dir_nlink,extra_isize"
)

_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, 0, stat.S_IFLNK)
_MAX_LINKS = 65000
_MAX_EXTENT_BLOCKS = 32767
_MAX_NAME_BYTES = 255
_LAST_LEAF, _INSERT_AFTER, _HALF_MD4 = 2, 1, 1
_DOTS = 24


class Draft:
    """A disk whose top layer is being written.

    Files' content goes straight to `output`, and cannot be read back. The other blocks change
    often, so they wait in memory.
    """

    def __init__(self, lower: Sequence[tuple[int, int, int, int]], output: BinaryIO) -> None:
        """Take the offset, length, open file and position of each lower extent, in order."""
        self._lower = lower
        self._starts = [extent[0] for extent in lower]
        self._output = output
        self._blocks: dict[int, bytes] = {}
        # Each run ascends. A later one hides an earlier, whose blocks were freed and used again.
        self._runs: list[list[Span]] = [[]]

    def _read_lower(self, offset: int, length: int) -> bytes:
        data = bytearray(length)
        for index in range(max(0, bisect.bisect(self._starts, offset) - 1), len(self._lower)):
            start, size, fd, position = self._lower[index]
            if start >= offset + length:
                break
            begin, end = max(start, offset), min(start + size, offset + length)
            if begin < end:
                piece = os.pread(fd, end - begin, position + begin - start)
                data[begin - offset : end - offset] = piece
        return bytes(data)

    def read(self, offset: int, length: int) -> bytes:
        """Read metadata, from memory or from the lower layers."""
        first = offset - offset % BLOCK
        blocks = [
            self._blocks.get(at) or self._read_lower(at, BLOCK)
            for at in range(first, offset + length, BLOCK)
        ]
        return b"".join(blocks)[offset - first : offset - first + length]

    def write(self, offset: int, data: bytes) -> None:
        """Write metadata, which stays in memory until `finish`."""
        if offset % BLOCK or len(data) % BLOCK:
            lead, end = offset % BLOCK, offset + len(data)
            offset -= lead
            data = self.read(offset, lead) + data + self.read(end, -end % BLOCK)
        for at in range(0, len(data), BLOCK):
            self._blocks[offset + at] = data[at : at + BLOCK]

    def append(self, offset: int, data: bytes) -> None:
        """Write a file's content to the output, padded to whole blocks."""
        length = len(data) + -len(data) % BLOCK
        position = self._output.tell()
        run = self._runs[-1]
        self._output.write(data)
        self._output.write(bytes(length - len(data)))
        for at in range(offset, offset + length, BLOCK):
            self._blocks.pop(at, None)
        end = run[-1][0] + run[-1][1] if run else -1
        if offset == end:
            run[-1] = run[-1][0], run[-1][1] + length, run[-1][2]
        elif offset > end:
            run.append((offset, length, position))
        else:
            self._runs.append([(offset, length, position)])

    def finish(self) -> list[list[Span]]:
        """Write out the changed metadata, and return the runs of spans, from the bottom up."""
        written = {at for run in self._runs for at in self._blocks if _covers(run, at)}
        self._runs.append([])
        for offset, block in sorted(self._blocks.items()):
            if offset in written or block != self._read_lower(offset, BLOCK):
                self.append(offset, block)
        self._output.flush()
        return [run for run in self._runs if run]


def _covers(run: Sequence[Span], offset: int) -> bool:
    index = bisect.bisect(run, offset, key=lambda piece: piece[0]) - 1
    return index >= 0 and offset < run[index][0] + run[index][1]


def _dots(directory: int, parent: int) -> bytes:
    return struct.pack("<IHBB4sIHBB4s", directory, 12, 1, 2, b".", parent, BLOCK - 12, 2, 2, b"..")


class Writer(Reader):
    """A file system that is open for writing."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft, writable=True)
        self._library.call("read_bitmaps")
        self._draft = draft
        self._listings: dict[int, dict[bytes, int]] = {}
        self._next_block = 0

    def close(self) -> None:
        """Write out the bitmaps and the superblock."""
        self._library.call("close")

    def entries(self, directory: int) -> dict[bytes, int]:
        """Return a directory's entries from a cache, which later changes keep up to date."""
        if directory not in self._listings:
            self._listings[directory] = super().entries(directory)
        return self._listings[directory]

    def save(self, number: int, inode: Inode) -> None:
        """Write an inode."""
        self._library.call("write_inode_full", number, byref(inode), ctypes.sizeof(inode))

    def _allocate(self, wanted: int) -> tuple[int, int]:
        """Allocate up to `wanted` blocks in a row, and return the first and their count."""
        first, count = c_uint64(), c_uint64()
        self._library.call(
            "new_range", 0, self._next_block, wanted, None, *map(byref, (first, count))
        )
        self._library.call("block_alloc_stats_range", first, count.value, 1)
        self._next_block = first.value + count.value
        return first.value, count.value

    def _give_one_block(self, inode: Inode, content: bytes) -> None:
        block, _ = self._allocate(1)
        self._draft.write(block * BLOCK, content.ljust(BLOCK, b"\0"))
        inode.set_extents([(0, block, 1)])
        inode.sectors = BLOCK // 512

    def create(self, parent: int, name: bytes, inode: Inode, target: bytes = b"") -> int:
        """Create an empty file or directory, a device, or a link to `target`. Return its inode."""
        found = c_uint()
        is_directory = stat.S_ISDIR(inode.mode)
        self._library.call("new_inode", parent, inode.mode, None, byref(found))
        number = found.value
        self._library.call("inode_alloc_stats2", number, 1, is_directory)
        if is_directory:
            self._give_one_block(inode, _dots(number, parent))
            inode.set_size(BLOCK)
            inode.links = 1
            self._listings[number] = {}
            self._count_subdirectory(parent, 1)
        elif stat.S_ISREG(inode.mode):
            inode.set_extents([])
        elif stat.S_ISLNK(inode.mode):
            if not 0 < len(target) < BLOCK:
                raise ImageError("a symbolic link's target is empty or too long")
            inode.set_size(len(target))
            if len(target) > MAX_INLINE_LINK_BYTES:
                self._give_one_block(inode, target)
            else:
                inode.set_body(target)
        self.link(parent, name, number, inode)
        return number

    def _count_subdirectory(self, directory: int, change: int) -> None:
        inode = self.inode(directory)
        # 1 stands for too many to count.
        if inode.links > 1:
            inode.links = 1 if inode.links + change > _MAX_LINKS else inode.links + change
            self.save(directory, inode)

    def link(self, parent: int, name: bytes, number: int, inode: Inode) -> None:
        """Give an inode a name in a directory."""
        if len(name) > _MAX_NAME_BYTES or inode.links == _MAX_LINKS:
            raise ImageError("a name is too long, or a file has too many links")
        listing = self.entries(parent)
        kind = _TYPES.index(stat.S_IFMT(inode.mode)) + 1
        inode.links += 1
        self.save(number, inode)
        try:
            self._library.call("link", parent, name, number, kind)
        except LibraryError as error:
            if error.code != DIRECTORY_IS_FULL:
                raise
            self._enlarge(parent)
            self._library.call("link", parent, name, number, kind)
        listing[name] = number

    def _enlarge(self, directory: int) -> None:
        """Add a block to a directory, and an index as it outgrows its first block.

        The library keeps up an index but starts none, and without one each new name would cost a
        search of all the others.
        """
        inode = self.inode(directory)
        if inode.size > BLOCK:
            self._library.call("expand_dir", directory)
            return
        high, low = struct.unpack_from("<18xHI", inode.body)
        root = high << 32 | low
        leaf, _ = self._allocate(1)
        old = self._draft.read(root * BLOCK, BLOCK)
        names, last = bytearray(), 0
        # The first entry's size says where the second, "..", ends.
        at = 12 + struct.unpack_from("<H", old, 16)[0]
        while at < BLOCK:
            (size,) = struct.unpack_from("<H", old, at + 4)
            last = len(names)
            names += old[at : at + size]
            at += size
        struct.pack_into("<H", names, last + 4, BLOCK - last)
        index = struct.pack("<4xBB2xHHI", _HALF_MD4, 8, (BLOCK - _DOTS - 8) // 8, 1, 1)
        dots = _dots(directory, struct.unpack_from("<I", old, 12)[0])
        self._draft.write(root * BLOCK, (dots + index).ljust(BLOCK, b"\0"))
        self._draft.write(leaf * BLOCK, bytes(names).ljust(BLOCK, b"\0"))
        inode.set_extents([(0, root, 1), (1, leaf, 1)])
        inode.set_size(2 * BLOCK)
        inode.sectors += BLOCK // 512
        inode.flags |= IS_INDEXED
        self.save(directory, inode)

    def fill(self, number: int, inode: Inode, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Give an empty file its content. Each piece begins at a block, after the one before."""
        extents: list[Extent] = []
        for offset, data in pieces:
            done = 0
            while done < len(data):
                first, count = self._allocate(-(-(len(data) - done) // BLOCK))
                self._draft.append(first * BLOCK, data[done : done + count * BLOCK])
                logical = (offset + done) // BLOCK
                done += count * BLOCK
                start, place, length = extents[-1] if extents else (0, 0, _MAX_EXTENT_BLOCKS)
                follows = (start + length, place + length) == (logical, first)
                if follows and length + count <= _MAX_EXTENT_BLOCKS:
                    extents[-1] = start, place, length + count
                else:
                    extents.append((logical, first, count))
        sectors = sum(count for *_, count in extents) * BLOCK // 512
        inode.sectors_high, inode.sectors = divmod(sectors, 1 << 32)
        inode.set_extents(extents[:EXTENTS_IN_INODE])
        self.save(number, inode)
        if len(extents) > EXTENTS_IN_INODE:
            self._add_extents(number, extents[EXTENTS_IN_INODE:])

    def _add_extents(self, number: int, extents: Iterable[Extent]) -> None:
        tree, call = c_void_p(), self._library.call_on
        self._library.call("extent_open2", number, None, byref(tree))
        for logical, physical, count in extents:
            call(tree, "extent_get", _LAST_LEAF, ctypes.create_string_buffer(24))
            call(
                tree, "extent_insert", _INSERT_AFTER, struct.pack("QQI4x", physical, logical, count)
            )
            call(tree, "extent_fix_parents")
        call(tree, "extent_free")

    def set_xattrs(self, number: int, inode: Inode, xattrs: Mapping[bytes, bytes]) -> None:
        """Replace a file's extended attributes. This outdates `inode`."""
        old = self.xattrs(number, inode)
        if old or xattrs:
            with self._xattrs_of(number) as handle:
                for name in old:
                    self._library.call_on(handle, "xattr_remove", name)
                for name, value in xattrs.items():
                    self._library.call_on(handle, "xattr_set", name, value, len(value))

    def remove(self, parent: int, name: bytes) -> None:
        """Remove a name, with all that is under it."""
        pending = [self.entries(parent).pop(name)]
        self._library.call("unlink", parent, name, 0, 0)
        if stat.S_ISDIR(self.inode(pending[0]).mode):
            self._count_subdirectory(parent, -1)
        while pending:
            number = pending.pop()
            inode = self.inode(number)
            is_directory = stat.S_ISDIR(inode.mode)
            if is_directory:
                pending += self.entries(number).values()
                del self._listings[number]
            elif inode.links > 1:
                inode.links -= 1
                self.save(number, inode)
                continue
            self._library.call("free_ext_attr", number, None)
            if inode.flags & HAS_EXTENTS:
                self._library.call("punch", number, None, None, 0, (1 << 64) - 1)
            self.save(number, Inode())
            self._library.call("inode_alloc_stats2", number, -1, is_directory)
