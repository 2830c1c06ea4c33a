"""Sends local files to the server. A tree goes to `POST /tree`, which needs no guest program."""

import contextlib
import json
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from agentenv.cli.guest import Guest
from agentenv.cli.terminal import Advance, bar, warn
from agentenv.client import CHUNK_BYTES
from agentenv.errors import AenvError, InvalidRequest

_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK


def copy_name(path: str) -> str:
    """Return what a copy is called inside a directory, or "" if only the content is meant."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


@contextlib.contextmanager
def _translating_file_errors() -> Iterator[None]:
    """Reword an OSError in a request's body, which would be taken for the connection's."""
    try:
        yield
    except OSError as error:
        raise AenvError(f"{error.filename or 'a local file'}: {error.strerror}") from None


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's content as a request's body."""
    with _translating_file_errors():
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a tree's paths, parents first. No link is followed but `root`."""
    yield root, root.stat()
    pending = [root] if root.is_dir() else []
    while pending:
        for entry in sorted(os.scandir(pending.pop()), key=lambda entry: entry.name):
            yield Path(entry), entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry))


def _content(path: Path, size: int, advance: Advance) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size:
            chunk = file.read(min(size, CHUNK_BYTES))
            if not chunk:
                raise AenvError(f"{path} shrank while it was being sent; upload it again")
            size -= len(chunk)
            yield chunk
            advance(len(chunk))


def _body(
    found: Sequence[tuple[Path, os.stat_result]], place: str, advance: Advance
) -> Iterator[bytes]:
    first_names: dict[tuple[int, int], str] = {}
    with _translating_file_errors():
        for path, status in found:
            name = posixpath.normpath(posixpath.join(place, path.relative_to(found[0][0])))
            target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
            size = 0
            if stat.S_ISREG(status.st_mode):
                first = first_names.setdefault((status.st_dev, status.st_ino), name)
                target, size = ("", status.st_size) if first == name else (first, 0)
            header = {"path": name, "mode": status.st_mode, "modified": int(status.st_mtime)}
            yield json.dumps({**header, "target": target, "size": size}).encode() + b"\n"
            if size:
                yield from _content(path, size, advance)


def upload(guest: Guest, local: str, remote: str) -> tuple[str, bool]:
    """Copy a file or a tree into a guest. Return where it went, and if it is a directory."""
    found = []
    root = Path(local)
    for path, status in _walk(root):
        if stat.S_IFMT(status.st_mode) in _KINDS:
            found.append((path, status))
        elif path is root:
            raise InvalidRequest(f"{local} is neither a file nor a directory")
        else:
            warn(f"{path} is left out: it is neither a file, a directory nor a link")
    existing = guest.stat(remote)
    is_directory = root.is_dir()
    if remote.endswith("/") or (existing and existing.get("type") == "FILE_TYPE_DIRECTORY"):
        remote = posixpath.join(remote, copy_name(local))
        existing = guest.stat(remote)
    if existing and is_directory != (existing.get("type") == "FILE_TYPE_DIRECTORY"):
        kind = "not a directory" if is_directory else "a directory"
        raise InvalidRequest(f"{remote} is {kind} in the sandbox; remove it, or name another place")
    total = sum(status.st_size for _, status in found if stat.S_ISREG(status.st_mode))
    with (
        bar(f"Uploading {local}", total, "bytes") as advance,
        guest.stream("POST", "/tree", _body(found, remote, advance)) as response,
    ):
        response.json()
    return remote, is_directory
