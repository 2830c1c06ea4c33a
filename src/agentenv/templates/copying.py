"""COPY: the archives that clients upload, and Docker's rules for where their files go."""

import asyncio
import contextlib
import os
import posixpath
import stat
import tarfile
from collections.abc import AsyncIterable, AsyncIterator, Generator
from pathlib import Path

from agentenv.errors import BuildError, GuestRefusal
from agentenv.ext4 import streams
from agentenv.guest import files
from agentenv.guest.files import Member
from agentenv.guest.link import Link
from agentenv.host import durable
from agentenv.images.staging import Staging, receive
from agentenv.snapshots.cache import key_of

_BATCH = 1 << 20


class Uploads:
    """By the key that the client gives each, which says nothing that the server could check."""

    def __init__(self, directory: Path, staging: Staging, limit: int) -> None:
        directory.mkdir(0o700, exist_ok=True)
        self.limit = limit
        self._directory, self._staging = directory, staging

    def find(self, key: str) -> Path | None:
        path = self._directory / key_of(key)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            return path
        return None

    async def add(self, key: str, content: AsyncIterable[bytes]) -> None:
        async with self._staging.room() as room:
            await receive(content, room / "upload", self.limit)
            await asyncio.to_thread(_names_in, room / "upload", self.limit)
            await asyncio.to_thread(durable.sync, room / "upload")
            (room / "upload").replace(self._directory / key_of(key))

    def prune(self, unused_since: float) -> None:
        """Blocks."""
        for path in self._directory.iterdir():
            if path.stat().st_mtime <= unused_since:
                path.unlink()


def _normal(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")


def _names_in(archive: Path, limit: int) -> dict[str, bool]:
    """Blocks. Whether each is a directory."""
    with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
        return {_normal(member.name): member.isdir() for member in streams.members(stream)}


def _places(names: dict[str, bool], destination: str, is_directory: bool) -> dict[str, str]:
    """What the source matched is what lies in no other member. Of a directory, the content is
    copied; a file goes into the destination, or if it is alone, can become it."""
    tops = {}
    for name in names:
        lineage = [name, *map(str, Path(name).parents)]
        tops[name] = next(each for each in reversed(lineage) if each in names)
    if len(names) == 1 and not is_directory:
        return dict.fromkeys(names, destination)
    return {
        name: _normal(f"{destination}/{name[len(top if names[top] else posixpath.dirname(top)) :]}")
        for name, top in tops.items()
    }


def _member(found: tarfile.TarInfo, places: dict[str, str], mode: int | None) -> Member:
    path, seconds = places[_normal(found.name)], max(0, min(int(found.mtime), 1 << 33))
    bits = found.mode & 0o7777 if mode is None else mode
    if found.issym():
        return Member(path, stat.S_IFLNK, seconds, found.linkname)
    if found.islnk() and _normal(found.linkname) in places:
        return Member(path, stat.S_IFREG | bits, seconds, places[_normal(found.linkname)])
    if found.isdir() or (found.isreg() and not found.issparse()):
        return Member(path, (stat.S_IFDIR if found.isdir() else stat.S_IFREG) | bits, seconds)
    raise BuildError(f"{found.name[:200]!r} is neither a file, a directory nor a link")


def _batches(
    archive: Path, limit: int, places: dict[str, str], mode: int | None
) -> Generator[list[Member | bytes]]:
    """Blocks."""
    with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
        batch: list[Member | bytes] = []
        began = 0
        for found in streams.members(stream):
            batch.append(_member(found, places, mode))
            for _, data in streams.content(stream, found) if found.isreg() else ():
                batch.append(data)
                if stream.tell() > began + _BATCH:
                    yield batch
                    batch, began = [], stream.tell()
        yield batch


async def copy(
    link: Link, archive: Path, limit: int, destination: str, owner: str, mode: int | None
) -> None:
    """`destination` is absolute."""
    is_directory = destination.endswith(("/", "/."))
    with contextlib.suppress(GuestRefusal):
        is_directory |= stat.S_ISDIR((await files.stat(link, "root", destination)).target_mode)
    names = await asyncio.to_thread(_names_in, archive, limit)
    if not names:
        raise BuildError("its archive is empty")
    places = await asyncio.to_thread(_places, names, _normal(destination), is_directory)
    batches = _batches(archive, limit, places, mode)

    async def pieces() -> AsyncIterator[Member | bytes]:
        while batch := await asyncio.to_thread(lambda: next(batches, None)):
            for piece in batch:
                yield piece

    await files.unpack(link, owner, pieces())
