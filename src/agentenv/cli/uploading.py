"""Sends a tree to `POST /tree`, which needs no program in the image."""

import json
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentenv.cli import local_files
from agentenv.cli.bars import Advance, bar
from agentenv.cli.client import PIECE
from agentenv.cli.guest import Guest
from agentenv.cli.terminal import warn
from agentenv.errors import AenvError, InvalidRequest

_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK


def _content(path: Path, size: int, advance: Advance) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size:
            if not (piece := file.read(min(size, PIECE))):
                raise AenvError(f"{path} shrank while it was being sent; upload it again")
            size -= len(piece)
            yield piece
            advance(len(piece))


def _body(
    found: Sequence[tuple[Path, os.stat_result]], place: str, advance: Advance
) -> Iterator[bytes]:
    first_names: dict[tuple[int, int], str] = {}
    with local_files.translating():
        for path, status in found:
            name = posixpath.normpath(posixpath.join(place, path.relative_to(found[0][0])))
            target, size = os.readlink(path) if stat.S_ISLNK(status.st_mode) else "", 0
            if stat.S_ISREG(status.st_mode):
                first = first_names.setdefault((status.st_dev, status.st_ino), name)
                target, size = ("", status.st_size) if first == name else (first, 0)
            header = {"path": name, "mode": status.st_mode, "modified": int(status.st_mtime)}
            yield json.dumps({**header, "target": target, "size": size}).encode() + b"\n"
            if size:
                yield from _content(path, size, advance)


def upload(guest: Guest, local: str, remote: str) -> tuple[str, bool]:
    """Where it went, and whether it is a directory."""
    found = []
    for path, status in local_files.walk(root := Path(local)):
        if stat.S_IFMT(status.st_mode) in _KINDS:
            found.append((path, status))
        elif path is root:
            raise InvalidRequest(f"{local} is neither a file nor a directory")
        else:
            warn(f"{path} is left out: it is neither a file, a directory nor a link")
    there, is_directory = guest.stat(remote), root.is_dir()
    if remote.endswith("/") or (there and there.get("type") == "FILE_TYPE_DIRECTORY"):
        remote = posixpath.join(remote, local_files.last_name(local))
        there = guest.stat(remote)
    if there and is_directory != (there.get("type") == "FILE_TYPE_DIRECTORY"):
        kind = "not a directory" if is_directory else "a directory"
        raise InvalidRequest(f"{remote} is {kind} in the sandbox; remove it, or name another place")
    total = sum(status.st_size for _, status in found if stat.S_ISREG(status.st_mode))
    with (
        bar(f"Uploading {local}", total, "bytes") as advance,
        guest.request("POST", "/tree", _body(found, remote, advance)) as reply,
    ):
        reply.json()
    return remote, is_directory
