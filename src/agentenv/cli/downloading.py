"""Reads a guest's files: with its own tar, which is quickest, or else one by one through envd."""

import contextlib
import functools
import io
import posixpath
import tarfile
from collections.abc import Generator, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from agentenv.cli import extraction
from agentenv.cli.bars import Advance, bar, counted
from agentenv.cli.client import PIECE, Json, route
from agentenv.cli.extraction import Member
from agentenv.cli.guest import Guest, Launch
from agentenv.cli.local_files import last_name
from agentenv.cli.terminal import escaped, warn
from agentenv.errors import AenvError, InvalidRequest, NotFound

_DIRECTORY, _FILE = "FILE_TYPE_DIRECTORY", "FILE_TYPE_FILE"
_LONGEST_COMPLAINT = 500
# GNU tar's words. The archive is whole, and a running sandbox's files do change.
_CHANGED = "changed as we read it", "removed before we read it"


class _Output(io.RawIOBase):
    """A command's stdout."""

    def __init__(self, pieces: Iterator[tuple[str, bytes]], advance: Advance) -> None:
        self._pieces, self._advance, self._held = pieces, advance, memoryview(b"")
        self.complaint = ""

    def readinto(self, buffer: Any) -> int:
        while not self._held:
            stream, data = next(self._pieces, ("", b""))
            if not stream:
                return 0
            if stream == "stdout":
                self._held = memoryview(data)
                self._advance(len(data))
            else:
                self.complaint += data.decode(errors="replace")
                self.complaint = self.complaint[-_LONGEST_COMPLAINT:]
        taken, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)


def _printed(guest: Guest, *arguments: str) -> bytes | None:
    """None if it fails, or the image lacks it."""
    with guest.start(Launch(arguments)) as command:
        printed = b"".join(data[:PIECE] for stream, data in command.output() if stream == "stdout")
    return None if command.status else printed


def _through_tar(guest: Guest, path: str, advance: Advance) -> Generator[Member]:
    with guest.start(Launch(("tar", "-cf", "-", "."), path, {"LC_ALL": "C"})) as command:
        output, damage = _Output(command.output(), advance), None
        try:
            with tarfile.open(fileobj=output, mode="r|") as archive:
                for member in archive:
                    file = archive.extractfile(member) if member.isreg() else None
                    yield member, _content_of(file) if file else ()
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            damage = str(error)
        except BaseException:
            # It would wait for ever for its output to be taken.
            with contextlib.suppress(AenvError):
                command.kill()
            raise
        # Only padding follows the end, and a damaged header looks like the end.
        while rest := output.read(PIECE):
            damage = damage or ("a header is damaged" if rest.strip(b"\0") else None)
    complaint = output.complaint.strip()
    if command.status == 1 and any(each in complaint for each in _CHANGED) and not damage:
        warn(complaint)
    elif command.status or damage:
        raise AenvError(f"tar failed in the sandbox: {escaped(complaint or damage or 'no cause')}")


def _content_of(file: Any) -> Iterator[bytes]:
    try:
        yield from iter(functools.partial(file.read, PIECE), b"")
    except tarfile.TarError as error:
        raise AenvError(f"tar failed in the sandbox: {error}") from None


def _read(guest: Guest, path: str, advance: Advance) -> Iterator[bytes]:
    with guest.request("GET", route("/files", path=path)) as reply:
        yield from counted(reply.pieces(), advance)


def _link_text(guest: Guest, entry: Json) -> str | None:
    """envd says only where a link ends up, and how long its text is."""
    path, end = entry["path"], entry["symlinkTarget"]
    if printed := _printed(guest, "readlink", path):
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
        member.mode = entry["mode"] | 0o1000 * entry["permissions"].endswith(("t", "T"))
        member.mtime = int(datetime.fromisoformat(entry["modifiedTime"]).timestamp())
        if "symlinkTarget" in entry:
            if not (text := _link_text(guest, entry)):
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


def download(guest: Guest, remote: str, local: str, *, force: bool) -> tuple[Path, bool]:
    """Where it went, and whether it is a directory."""
    top = guest.stat(remote)
    if top and "symlinkTarget" in top:
        top = guest.stat(top["symlinkTarget"]) if "type" in top else None
    if not top:
        raise NotFound(f"sandbox {guest.sandbox_id} has no {remote}")
    if "type" not in top:
        raise InvalidRequest(f"{remote} is neither a file nor a directory")
    target, is_directory = Path(local), top["type"] == _DIRECTORY
    if local.endswith("/") or target.is_dir():
        target = (target.resolve() if target.is_symlink() else target) / last_name(remote)
    # As envd reads files, whoever is named.
    guest = replace(guest, user="root")
    has_tar = is_directory and _printed(guest, "tar", "-cf", "-", "/dev/null")
    with bar(f"Downloading {remote}", None if is_directory else int(top["size"]), "bytes") as tick:
        members = (
            _through_tar(guest, top["path"], tick) if has_tar else _one_by_one(guest, top, tick)
        )
        with contextlib.closing(members):
            extraction.extract(members, target, is_directory=is_directory, force=force)
    return target, is_directory
