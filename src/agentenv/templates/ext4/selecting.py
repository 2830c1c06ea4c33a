"""Decides which of a rollout's changes reach its grader, and lists how to make them there.

The grader has the old file system. Every path that is carried lies below real directories there, or
below ones that are carried before it, so no link can lead a change to another place.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from agentenv.errors import ImageError
from agentenv.templates.ext4 import patches
from agentenv.templates.ext4.comparing import Change, Comparison, File
from agentenv.templates.ext4.reading import Reader

MAX_CARRIED_FILES = 100_000
MAX_CARRIED_BYTES = 1 << 30
MAX_IGNORED = 10_000
_MAX_PATH_BYTES = 4095
# The part of a pattern before its first component with a wildcard.
_LITERAL = re.compile(r"(?:/[^/*?\[\\]*(?=/|$))*")


class Entry(NamedTuple):
    """A file, directory or link to make in the grader. Its content is next in the spool."""

    path: str
    mode: int
    modified: int
    # The target of a symbolic link, or of a hard link if the mode is a regular file's.
    target: str
    size: int
    owner: str


@dataclass
class Carried:
    """What to do in the grader, in the order of these fields, and what to tell the client."""

    removed: list[str] = field(default_factory=list)
    # Directories that are there already, and get another mode or owner.
    adjusted: list[Entry] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    patch: str = ""
    is_patch_cut: bool = False


def _ancestors(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _is_directory(file: File | None) -> bool:
    return bool(file and file.kind == "directory")


class Selection:
    """The paths that a client has included, with their links resolved as the start has them."""

    def __init__(
        self, start: Reader, directory: bytes, include: Sequence[str], files: Sequence[str]
    ) -> None:
        """Take patterns as in `.dockerignore`, and the client's own files, from a `directory`."""
        self.directory = start.real_path(directory)
        self.roots: list[bytes] = []
        patterns = []
        for given in include:
            sign, pattern = ("!", given[1:]) if given.startswith("!") else ("", given)
            place = b"" if pattern.startswith("/") else self.directory
            literal = _LITERAL.match("/" + pattern)
            assert literal
            root = start.real_path(place + os.fsencode(literal[0]))
            escaped = re.sub(r"[*?\[\\]", r"\\\g<0>", os.fsdecode(root))
            patterns.append(sign + (escaped + ("/" + pattern)[literal.end() :] or "/**"))
            if not sign:
                self.roots.append(root)
        self._matcher = PatternMatcher(patterns)
        self.files = [
            start.real_path(os.path.join(self.directory + b"/", os.fsencode(path)))
            for path in files
        ]
        self._files = set(self.files)
        self._above_files = {above for path in self.files for above in _ancestors(path)}

    def reaches(self, path: bytes) -> bool:
        """Tell whether anything at or under a path may be included."""
        own = path + b"/"
        return any(own.startswith(root + b"/") or root.startswith(own) for root in self.roots)

    def includes(self, change: Change) -> bool:
        """Tell whether a change is included, and leaves the client's own files alone."""
        path, old, new = change
        if not path or len(path) > _MAX_PATH_BYTES or (new and new.kind == "other"):
            return False
        if not self._files.isdisjoint([path, *_ancestors(path)]):
            return False
        if path in self._above_files and (old or not _is_directory(new)):
            return False
        return self.reaches(path) and self._matcher.matches(os.fsdecode(path[1:]))


def _choose(comparison: Comparison, selection: Selection) -> tuple[list[Change], list[bytes]]:
    """Return the changes to carry, each directory before what is in it, and the other paths."""
    carried: dict[bytes, Change] = {}
    ignored: dict[bytes, None] = {}
    # New directories that are not included, and are made only if something in them is.
    optional: dict[bytes, Change] = {}
    # Paths that stay something else than a directory in the grader.
    blocked: set[bytes] = set()

    def is_wanted(path: bytes) -> bool:
        return len(ignored) < MAX_IGNORED or selection.reaches(path)

    for change in comparison.changes(b"/", is_wanted):
        path, old, new = change
        above = list(_ancestors(path))
        if selection.includes(change) and blocked.isdisjoint(above):
            for needed in (each for each in above if each in optional):
                carried[needed] = optional.pop(needed)
                del ignored[needed]
            carried[path] = change
            if len(carried) > MAX_CARRIED_FILES:
                raise ImageError(
                    f"over {MAX_CARRIED_FILES} included files have changed; include fewer paths"
                )
            continue
        ignored[path] = None
        if _is_directory(new) and not old:
            optional[path] = change
        elif _is_directory(new) and not _is_directory(old):
            blocked.add(path)
        elif not new:
            # What stays keeps its directories from being removed or replaced.
            for each in above:
                if each in carried and not _is_directory(carried[each].new):
                    del carried[each]
                    ignored[each] = None
    return [carried[path] for path in sorted(carried)], sorted(ignored)[:MAX_IGNORED]


def _entry_of(path: bytes, file: File, first_paths: dict[int, str]) -> Entry:
    inode, name = file.inode, os.fsdecode(path)
    mode, target, size = inode.mode, "", 0
    if file.kind == "symlink":
        target = os.fsdecode(b"".join(file.content()))
        if not target or "\0" in target:
            raise ImageError(f"the file system is damaged: the link {name!r} has no valid target")
    elif file.kind == "file":
        # A rollout that had root must not have it in a grader that runs as another user.
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
        first = first_paths.setdefault(file.number, name)
        target, size = ("", inode.size) if first == name else (first, 0)
    seconds = max(0, inode.modified_ns // 10**9)
    return Entry(name, mode, seconds, target, size, "{}:{}".format(*inode.owner))


def carry(comparison: Comparison, selection: Selection, spool: BinaryIO) -> Carried:
    """List the included changes, and write their files' content to `spool`."""
    changes, ignored = _choose(comparison, selection)
    result = Carried(ignored=[path.decode(errors="backslashreplace") or "/" for path in ignored])
    gone: set[bytes] = set()
    first_paths: dict[int, str] = {}
    room = MAX_CARRIED_BYTES
    for path, old, new in changes:
        if old and (not new or (_is_directory(old) != _is_directory(new))):
            if gone.isdisjoint(_ancestors(path)):
                result.removed.append(os.fsdecode(path))
            gone.add(path)
        if not new:
            continue
        entry = _entry_of(path, new, first_paths)
        (result.adjusted if _is_directory(old) and _is_directory(new) else result.entries).append(
            entry
        )
        room -= entry.size
        if room < 0:
            raise ImageError(
                f"the included changes are over {MAX_CARRIED_BYTES >> 20} MiB; include fewer paths"
            )
        if entry.size and sum(map(spool.write, new.content())) != entry.size:
            raise ImageError(f"the file system is damaged: {entry.path!r} is cut short")

    # The working directory is where a user would apply it, unless that has not all of it.
    common = os.path.commonpath([root or b"/" for root in selection.roots] or [b"/"]).rstrip(b"/")
    base = patches.base_for(comparison, common)
    if (base + b"/").startswith(selection.directory + b"/") and not comparison.old.find(
        base + b"/.git"
    ):
        base = selection.directory
    result.patch, result.is_patch_cut = patches.patch_of(changes, base)
    return result
