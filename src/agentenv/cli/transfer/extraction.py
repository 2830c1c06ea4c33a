"""Writes what a guest has sent. Whatever that is, nothing outside the target changes.

Everything first goes into a private directory, in which no link is ever followed. Only when all of
it has arrived, and nothing is in the way, does it move into place.
"""

import contextlib
import os
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from agentenv.cli.terminal import escaped, warn
from agentenv.errors import AenvError, Conflict

# An entry of the tree, whose root is named ".", and its content.
Member = tuple[tarfile.TarInfo, Iterable[bytes]]

_MAX_MTIME = 1 << 33


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _unsafe_name(name: str) -> AenvError:
    return AenvError(f"the sandbox sent {name[:200]!r}, which is not a new path inside the target")


def _inside(root: Path, name: str) -> Path:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise _unsafe_name(name)
    if not all(_is_directory(root.joinpath(*parts[:depth])) for depth in range(len(parts))):
        raise _unsafe_name(name)
    return root.joinpath(*parts)


def _set_attributes(path: Path, member: tarfile.TarInfo) -> None:
    """Set the time and the mode, without setuid and setgid, which would be this user's."""
    seconds = member.mtime if 0 <= member.mtime <= _MAX_MTIME else 0
    os.utime(path, (seconds, seconds), follow_symlinks=False)
    if not member.issym():
        path.chmod(member.mode & 0o1777)


def _make(root: Path, path: Path, member: tarfile.TarInfo, content: Iterable[bytes]) -> None:
    if member.issym():
        if "\0" in member.linkname:
            raise _unsafe_name(member.linkname)
        path.symlink_to(member.linkname)
        _set_attributes(path, member)
    elif member.islnk():
        first = _inside(root, member.linkname)
        if _is_directory(first) or not os.path.lexists(first):
            raise _unsafe_name(member.linkname)
        if first.is_symlink():
            path.symlink_to(os.readlink(first))
        else:
            os.link(first, path)
    elif member.isreg():
        with path.open("xb") as file:
            file.writelines(content)
        _set_attributes(path, member)
    else:
        warn(f"{member.name} is left out: it is neither a file, a directory nor a link")


def _stage(root: Path, members: Iterable[Member], *, is_directory: bool) -> dict[Path, Member]:
    """Write the members under `root`. Return the directories, whose modes must be set last."""
    directories = {}
    for member, content in members:
        path = _inside(root, member.name)
        if os.path.lexists(path) or (path == root and member.isdir() != is_directory):
            raise _unsafe_name(member.name)
        if member.isdir():
            path.mkdir(0o700)
            directories[path] = member, content
        else:
            _make(root, path, member, content)
    if not os.path.lexists(root):
        raise AenvError("the sandbox sent nothing")
    return directories


def _plan_moves(root: Path, target: Path, *, force: bool) -> list[tuple[Path, Path]]:
    moves = []
    pending = [(root, target)]
    while pending:
        source, place = pending.pop()
        if _is_directory(place):
            if not _is_directory(source):
                raise Conflict(f"{escaped(place)} is a directory; move it, or name another place")
            pending += [(child, place / child.name) for child in source.iterdir()]
        elif os.path.lexists(place) and not force:
            raise Conflict(f"{escaped(place)} exists; --force replaces it")
        else:
            moves.append((source, place))
    return moves


def extract(members: Iterable[Member], target: Path, *, is_directory: bool, force: bool) -> None:
    """Write a tree to `target`. Existing directories are merged into, and keep their modes."""
    if os.path.lexists(target) and not _is_directory(target) and not force:
        raise Conflict(f"{target} exists; --force replaces it")
    beside = target if _is_directory(target) else target.parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".aenv-", dir=beside) as private:
        root = Path(private, "root")
        directories = _stage(root, members, is_directory=is_directory)
        for source, place in _plan_moves(root, target, force=force):
            if _is_directory(source):
                with contextlib.suppress(FileNotFoundError):
                    place.unlink()
            source.replace(place)
        for path, (member, _) in reversed(directories.items()):
            if not os.path.lexists(path):
                _set_attributes(target / path.relative_to(root), member)
