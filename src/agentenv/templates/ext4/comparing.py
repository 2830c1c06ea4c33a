"""Which files differ between two file systems."""

import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from agentenv.errors import ImageError
from agentenv.templates.ext4.index import Index, Ranges, extents_under
from agentenv.templates.ext4.journal import Replayed
from agentenv.templates.ext4.reading import HAS_EXTENTS, Device, Inode, Reader

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class Difference(NamedTuple):
    """A file that was added, removed or modified, as a client is told of it."""

    path: str
    change: Literal["added", "removed", "modified"]
    kind: str
    size: int


class File(NamedTuple):
    """One file in one of the two file systems."""

    files: Reader
    number: int
    inode: Inode

    @classmethod
    def of(cls, files: Reader, number: int | None) -> "File | None":
        """Return the file that has this inode number, if there is a number."""
        return cls(files, number, files.inode(number)) if number else None

    @property
    def kind(self) -> str:
        """Its type: "file", "directory", "symlink" or "other"."""
        return _KINDS.get(stat.S_IFMT(self.inode.mode), "other")

    def entries(self) -> dict[bytes, int]:
        """Return the inode number of each name in it, if it is a directory."""
        return self.files.entries(self.number) if self.kind == "directory" else {}

    def attributes(self) -> object:
        """Return all that is compared of it, apart from its content."""
        return self.inode.mode, self.inode.owner, self.files.xattrs(self.number, self.inode)

    def content(self) -> Iterable[bytes]:
        """Return a regular file's content in chunks, or a link's target."""
        if self.kind == "symlink":
            return [self.files.link_target(self.number, self.inode)]
        return self.files.content(self.number, self.inode.size)


class Change(NamedTuple):
    """A path, and what each file system has there. The root's path is empty."""

    path: bytes
    old: File | None
    new: File | None

    def describe(self) -> Difference:
        """Return the change as a client is told of it."""
        latest = self.new or self.old
        assert latest
        size = 0 if latest.kind == "directory" else latest.inode.size
        text = self.path.decode(errors="backslashreplace") or "/"
        change: Literal["added", "removed", "modified"] = "modified" if self.old else "added"
        return Difference(text, change if self.new else "removed", latest.kind, size)


class Comparison:
    """A comparison of two file systems' files, each as its journal would leave it.

    Times are left out, because two forks can write different bytes to a file in the same tick.
    """

    def __init__(
        self, old: Device, new: Device, unlike: Iterable[tuple[int, int]], index: Index | None
    ) -> None:
        """Take two devices that are equal outside the ranges `unlike`, and the old one's index."""
        before, after = Replayed(old), Replayed(new)
        self.old, self.new = Reader(before), Reader(after)
        ranges = list(unlike)
        self._unlike = Ranges(ranges + before.ranges_unlike(after, Ranges(ranges)))
        self._touched = index.touched(self.old, self.new, self._unlike) if index else None

    def _has_same_content(self, old: File, new: File) -> bool:
        if old.kind not in ("file", "symlink"):
            return old.kind == "directory" or old.inode.device == new.inode.device
        if old.inode.size != new.inode.size:
            return False
        body = bytes(new.inode.body)
        if bytes(old.inode.body) == body and old.inode.flags & new.inode.flags & HAS_EXTENTS:
            extents = extents_under(self.old.device, body)
            if not any(any(self._unlike.blocks_within(*extent)) for extent in extents):
                return True
        pieces = zip(old.content(), new.content(), strict=True)
        return all(before == after for before, after in pieces)

    def _may_differ(self, old: int | None, new: int | None) -> bool:
        return old != new or self._touched is None or old in self._touched

    def changes(
        self, top: bytes, is_wanted: Callable[[bytes], bool] = lambda _: True
    ) -> Iterator[Change]:
        """Yield the changes under a path, each directory before what is in it.

        No link is followed. A path that is not wanted is left out, with all that is under it.
        """
        readers = self.old, self.new
        numbers = [files.find(top) for files in readers]
        if not any(numbers):
            raise ImageError(
                f"neither side has {top.decode()!r}; check its spelling,"
                " and give a path with no link in it"
            )
        left = [(b"".join(b"/" + name for name in top.split(b"/") if name), numbers)]
        seen: set[tuple[int, int]] = set()
        while left:
            path, numbers = left.pop()
            if not is_wanted(path):
                continue
            old, new = sides = list(map(File.of, readers, numbers))
            is_alike = old and new and old.attributes() == new.attributes()
            if not (old and new and is_alike and self._has_same_content(old, new)):
                yield Change(path, old, new)
            before, after = entries = [each.entries() if each else {} for each in sides]
            for side, each in enumerate(sides):
                if each and entries[side]:
                    if (side, each.number) in seen:
                        raise ImageError(f"the file system is damaged: {path!r} holds itself")
                    seen.add((side, each.number))
            left += [
                (path + b"/" + name, [before.get(name), after.get(name)])
                for name in sorted(before.keys() | after.keys(), reverse=True)
                if self._may_differ(before.get(name), after.get(name))
            ]
