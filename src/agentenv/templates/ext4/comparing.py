"""Which files differ between two file systems."""

import bisect
import stat
import struct
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from agentenv.errors import ImageError
from agentenv.templates.ext4.reading import BLOCK, HAS_EXTENTS, ROOT, Device, Inode, Reader

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_MAX_EXTENT_TREE_DEPTH = 5
# A length above this marks an extent that has not been written.
_MAX_EXTENT_BLOCKS = 32768


class Difference(NamedTuple):
    """A file that was added, removed or modified."""

    path: str
    change: Literal["added", "removed", "modified"]
    kind: str
    size: int


class _File(NamedTuple):
    """One file in one of the two file systems."""

    files: Reader
    number: int
    inode: Inode

    @classmethod
    def of(cls, files: Reader, number: int | None) -> "_File | None":
        return cls(files, number, files.inode(number)) if number else None

    @property
    def kind(self) -> str:
        return _KINDS.get(stat.S_IFMT(self.inode.mode), "other")

    def entries(self) -> dict[bytes, int]:
        return self.files.entries(self.number) if self.kind == "directory" else {}

    def attributes(self) -> object:
        return self.inode.mode, self.inode.owner, self.files.xattrs(self.number, self.inode)


class Comparison:
    """A comparison of two file systems' files.

    Times are left out, because two forks can write different bytes to a file in the same tick.
    """

    def __init__(self, old: Device, new: Device, unlike: Sequence[Sequence[int]]) -> None:
        """Take two devices that are equal outside `unlike`: offsets and lengths, in order."""
        self._device = new
        self._readers = Reader(old), Reader(new)
        self._starts = [offset for offset, _ in unlike]
        self._ends = [offset + length for offset, length in unlike]

    def _is_shared(self, block: int, count: int) -> bool:
        place = bisect.bisect(self._ends, block * BLOCK)
        return place == len(self._ends) or self._starts[place] >= (block + count) * BLOCK

    def _are_shared(self, node: bytes, levels: int = _MAX_EXTENT_TREE_DEPTH) -> bool:
        """Tell whether the devices share all the blocks under a node of an extent tree."""
        _, count, _, depth = struct.unpack_from("<4H", node)
        if depth > levels or 12 * (count + 1) > len(node):
            return False
        for at in range(12, 12 * (count + 1), 12):
            if depth:
                low, high = struct.unpack_from("<4xIH", node, at)
                block = high << 32 | low
                if not self._is_shared(block, 1):
                    return False
                if not self._are_shared(self._device.read(block * BLOCK, BLOCK), depth - 1):
                    return False
            else:
                length, high, low = struct.unpack_from("<4xHHI", node, at)
                if not self._is_shared(high << 32 | low, (length - 1) % _MAX_EXTENT_BLOCKS + 1):
                    return False
        return True

    def _has_same_content(self, old: _File, new: _File) -> bool:
        if old.kind == "symlink":
            before, after = (each.files.link_target(each.number, each.inode) for each in (old, new))
            return before == after
        if old.kind != "file":
            return old.kind == "directory" or old.inode.device == new.inode.device
        if old.inode.size != new.inode.size:
            return False
        is_mapped_alike = bytes(old.inode.body) == bytes(new.inode.body)
        has_extents = old.inode.flags & new.inode.flags & HAS_EXTENTS
        if is_mapped_alike and has_extents and self._are_shared(bytes(new.inode.body)):
            return True
        pieces = (each.files.content(each.number, each.inode.size) for each in (old, new))
        return all(before == after for before, after in zip(*pieces, strict=True))

    def _difference(self, path: bytes, old: _File | None, new: _File | None) -> Difference | None:
        if (
            old
            and new
            and old.attributes() == new.attributes()
            and self._has_same_content(old, new)
        ):
            return None
        latest = new or old
        assert latest
        size = 0 if latest.kind == "directory" else latest.inode.size
        text = path.decode(errors="backslashreplace") or "/"
        change: Literal["added", "removed", "modified"] = "modified" if old else "added"
        return Difference(text, change if new else "removed", latest.kind, size)

    def _find(self, files: Reader, names: Sequence[bytes]) -> int | None:
        number: int | None = ROOT
        for name in names:
            found = _File.of(files, number)
            number = found.entries().get(name) if found else None
        return number

    def differences(self, top: bytes) -> Iterator[Difference]:
        """Yield the differences under a path, whose links are not followed."""
        names = list(filter(None, top.split(b"/")))
        numbers = [self._find(files, names) for files in self._readers]
        if not any(numbers):
            raise ImageError(
                f"neither snapshot has {top.decode()!r}; give a path with no link in it"
            )
        left = [(b"".join(b"/" + name for name in names), numbers)]
        seen: set[tuple[int, int]] = set()
        while left:
            path, numbers = left.pop()
            old, new = sides = list(map(_File.of, self._readers, numbers))
            if difference := self._difference(path, old, new):
                yield difference
            entries = [each.entries() if each else {} for each in sides]
            for side, each in enumerate(sides):
                if each and entries[side]:
                    if (side, each.number) in seen:
                        raise ImageError(f"the file system is damaged: {path!r} holds itself")
                    seen.add((side, each.number))
            left += [
                (path + b"/" + name, [each.get(name) for each in entries])
                for name in sorted(entries[0].keys() | entries[1].keys(), reverse=True)
            ]
