"""Copies a guest's files: with its own tar, which is quickest, or else one by one through envd.

Whatever the guest sends, nothing outside the target changes. Everything first goes into a private
directory, in which no link is ever followed. Only when all of it has arrived, and nothing is in the
way, does it move into place.
"""

import contextlib
import functools
import io
import os
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from agentenv.cli.guest import CommandSpec, Guest
from agentenv.cli.terminal import Advance, bar, counted, escaped, warn
from agentenv.cli.transfer.uploads import copy_name
from agentenv.client import CHUNK_BYTES, ApiError, Client, Json, Unreachable, route
from agentenv.errors import AenvError, Conflict, InvalidRequest, NotFound

# An entry of the tree, whose root is named ".", and its content.
Member = tuple[tarfile.TarInfo, Iterable[bytes]]

_MAX_MTIME = 1 << 33
_DIRECTORY, _FILE = "FILE_TYPE_DIRECTORY", "FILE_TYPE_FILE"
_MAX_STDERR_CHARS = 500
# GNU tar's words. The archive is whole, and a running sandbox's files do change.
_CHANGED = "changed as we read it", "removed before we read it"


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


def _stage(
    root: Path, members: Iterable[Member], *, is_directory: bool
) -> dict[Path, tarfile.TarInfo]:
    """Write the members under `root`. Return the directories, whose modes must be set last."""
    directories = {}
    for member, content in members:
        path = _inside(root, member.name)
        if os.path.lexists(path) or (path == root and member.isdir() != is_directory):
            raise _unsafe_name(member.name)
        if member.isdir():
            path.mkdir(0o700)
            directories[path] = member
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
        for path, member in reversed(directories.items()):
            if not os.path.lexists(path):
                _set_attributes(target / path.relative_to(root), member)


class _Output(io.RawIOBase):
    """A command's stdout as a file, with the end of its stderr."""

    def __init__(self, chunks: Iterator[tuple[str, bytes]], advance: Advance) -> None:
        self._chunks = chunks
        self._advance = advance
        self._held = memoryview(b"")
        self.stderr = ""

    def readinto(self, buffer: Any) -> int:
        while not self._held:
            stream, data = next(self._chunks, ("", b""))
            if not stream:
                return 0
            if stream == "stdout":
                self._held = memoryview(data)
                self._advance(len(data))
            else:
                self.stderr += data.decode(errors="replace")
                self.stderr = self.stderr[-_MAX_STDERR_CHARS:]
        taken, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)


def _stdout_of(guest: Guest, *arguments: str) -> bytes | None:
    """Run a command and return its stdout, or None if it fails or the image lacks it."""
    with guest.start(CommandSpec(arguments)) as command:
        printed = b"".join(
            data[:CHUNK_BYTES] for stream, data in command.output() if stream == "stdout"
        )
    return None if command.status else printed


def _members_of(archive: tarfile.TarFile) -> Iterator[Member]:
    for member in archive:
        file = archive.extractfile(member) if member.isreg() else None
        yield member, _content_of(file) if file else ()


def _through_tar(guest: Guest, top: Json, advance: Advance) -> Generator[Member]:
    with guest.start(
        CommandSpec(("tar", "-cf", "-", "."), top["path"], {"LC_ALL": "C"})
    ) as command:
        output = _Output(command.output(), advance)
        damage = None
        try:
            with tarfile.open(fileobj=output, mode="r|") as archive:
                yield from _members_of(archive)
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            damage = str(error)
        except BaseException:
            # Otherwise tar would wait for ever for its output to be read.
            with contextlib.suppress(ApiError, Unreachable):
                command.kill()
            raise
        # Only padding follows the end, and a damaged header looks like the end.
        while rest := output.read(CHUNK_BYTES):
            damage = damage or ("a header is damaged" if rest.strip(b"\0") else None)
    stderr = output.stderr.strip()
    if command.status == 1 and any(words in stderr for words in _CHANGED) and not damage:
        warn(stderr)
    elif command.status or damage:
        raise AenvError(f"tar failed in the sandbox: {escaped(stderr or damage or 'no cause')}")


def _content_of(file: Any) -> Iterator[bytes]:
    try:
        yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")
    except tarfile.TarError as error:
        raise AenvError(f"tar failed in the sandbox: {error}") from None


def _read(guest: Guest, path: str, advance: Advance) -> Iterator[bytes]:
    with guest.stream("GET", route("/files", path=path)) as response:
        yield from counted(response.chunks(), advance)


def _link_text(guest: Guest, entry: Json) -> str | None:
    """Recover a link's text. envd says only where the link leads, and how long its text is."""
    path, end = entry["path"], entry["symlinkTarget"]
    if printed := _stdout_of(guest, "readlink", path):
        return printed.removesuffix(b"\n").decode(errors="surrogateescape")
    if end == path:
        return None
    is_absolute = len(end.encode()) == int(entry["size"])
    return str(end if is_absolute else posixpath.relpath(end, posixpath.dirname(path)))


def _one_by_one(guest: Guest, top: Json, advance: Advance) -> Generator[Member]:
    pending = [(".", top)]
    while pending:
        name, entry = pending.pop()
        member = tarfile.TarInfo(name)
        member.mode = entry["mode"]
        if entry["permissions"].endswith(("t", "T")):
            member.mode |= stat.S_ISVTX
        member.mtime = int(datetime.fromisoformat(entry["modifiedTime"]).timestamp())
        if "symlinkTarget" in entry:
            text = _link_text(guest, entry)
            if not text:
                warn(f"{entry['path']} is left out: it dangles, and the image has no readlink")
                continue
            member.type, member.linkname = tarfile.SYMTYPE, text
        elif entry.get("type") == _DIRECTORY:
            member.type = tarfile.DIRTYPE
            children = guest.call("filesystem.Filesystem/ListDir", path=entry["path"])["entries"]
            pending += [(f"{name}/{child['name']}", child) for child in children]
        elif entry.get("type") != _FILE:
            member.type = tarfile.FIFOTYPE
        yield member, _read(guest, entry["path"], advance) if member.isreg() else ()


def _target_of(remote: str, local: str) -> Path:
    target = Path(local)
    if local.endswith("/") or target.is_dir():
        return (target.resolve() if target.is_symlink() else target) / copy_name(remote)
    return target


def download_archive(
    client: Client, path: str, remote: str, local: str, *, force: bool
) -> tuple[Path, bool]:
    """Do as `download` does, from the tar archive that the server has at `path`."""
    target = _target_of(remote, local)
    with (
        bar(f"Downloading {remote}", None, "bytes") as tick,
        client.stream("GET", path) as response,
    ):
        output = _Output((("stdout", chunk) for chunk in response.chunks()), tick)
        with tarfile.open(fileobj=output, mode="r|") as archive:
            top = archive.next()
            assert top
            extract(_members_of(archive), target, is_directory=top.isdir(), force=force)
    return target, top.isdir()


def download(guest: Guest, remote: str, local: str, *, force: bool) -> tuple[Path, bool]:
    """Copy a file or a tree out of a guest. Return where it went, and if it is a directory."""
    top = guest.stat(remote)
    if top and "symlinkTarget" in top:
        top = guest.stat(top["symlinkTarget"]) if "type" in top else None
    if not top:
        raise NotFound(f"sandbox {guest.sandbox_id} has no {remote}")
    if "type" not in top:
        raise InvalidRequest(f"{remote} is neither a file nor a directory")
    target, is_directory = _target_of(remote, local), top["type"] == _DIRECTORY
    # envd reads files as root, whichever user is named, so tar must too.
    guest = replace(guest, user="root")
    has_tar = is_directory and _stdout_of(guest, "tar", "-cf", "-", "/dev/null")
    read_tree = _through_tar if has_tar else _one_by_one
    with (
        bar(f"Downloading {remote}", None if is_directory else int(top["size"]), "bytes") as tick,
        contextlib.closing(read_tree(guest, top, tick)) as members,
    ):
        extract(members, target, is_directory=is_directory, force=force)
    return target, is_directory
