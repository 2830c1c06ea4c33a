"""COPY: the archives that clients upload, and Docker's rules for where their files go."""

import asyncio
import collections
import contextlib
import fnmatch
import os
import posixpath
import stat
import tarfile
from collections.abc import AsyncIterable, AsyncIterator, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentenv.errors import BuildError, GuestError, TooLarge
from agentenv.host import durable
from agentenv.runtime.guest import files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.files import Member
from agentenv.storage.snapshots.build_cache import key_of
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.templates.ext4 import streams
from agentenv.templates.oci import workers
from agentenv.templates.oci.staging import Staging, receive

_BATCH = 1 << 20
_MOST_LINKS = 40
_MOST_MEMBERS, _LARGEST_INDEX = 2_000_000, 256 << 20


class _Entry(NamedTuple):
    is_directory: bool
    symbolic_target: str | None
    # The member that has its content.
    origin: str


Index = dict[str, _Entry]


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

    @contextlib.asynccontextmanager
    async def packed(self, store: SnapshotStore, disk_id: str) -> AsyncIterator[Path]:
        """A clean disk's files, as if they had been uploaded."""
        async with self._staging.room() as room:
            with contextlib.closing(await store.views.open(disk_id, Role.DISK)) as view:
                await workers.pack(view.path, room / "stage")
            yield room / "stage"

    def prune(self, unused_since: float) -> None:
        """Blocks."""
        for path in self._directory.iterdir():
            if path.stat().st_mtime <= unused_since:
                path.unlink()


def _normal(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")


def _names_in(archive: Path, limit: int) -> Index:
    """Blocks."""
    index, size = Index(), 0
    with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
        for each in streams.members(stream):
            size += len(each.name) + len(each.linkname)
            if len(index) == _MOST_MEMBERS or size > _LARGEST_INDEX:
                raise TooLarge(
                    f"the archive has over {_MOST_MEMBERS} members,"
                    f" or over {_LARGEST_INDEX >> 20} MiB of names; copy it in parts"
                )
            index[_normal(each.name)] = _Entry(
                each.isdir(),
                each.linkname if each.issym() else None,
                _normal(each.linkname if each.islnk() else each.name),
            )
    return index


def _followed(index: Index, path: str) -> str | None:
    """Where it leads inside the archive, if anywhere."""
    here, parts, links = "/", path.split("/")[::-1], 0
    while parts:
        there = _normal(f"{here}/{parts.pop()}")
        if there not in index or links > _MOST_LINKS:
            return None
        if (target := index[there].symbolic_target) is None:
            here = there
        else:
            here, links = "/" if target.startswith("/") else here, links + 1
            parts += target.split("/")[::-1]
    return here


def _matches(index: Index, source: str) -> list[tuple[str, str]]:
    """The last name of each, and the member that it leads to."""
    found, has_wildcard = [("", "/")], False
    for part in filter(None, _normal(source).split("/")):
        candidates = [(part, parent) for _, parent in found]
        if set(part) & set("*?["):
            parents, has_wildcard = {parent for _, parent in found}, True
            candidates = [
                (name, parent)
                for parent, name in map(posixpath.split, index)
                if name
                and parent in parents
                and fnmatch.fnmatchcase(name, part.replace("[^", "[!"))
            ]
        ends = ((name, _followed(index, f"{parent}/{name}")) for name, parent in candidates)
        found = [(name, end) for name, end in ends if end]
    if not found and not has_wildcard:
        raise BuildError(f"the stage has no {source[:200]!r}")
    return found


def _chosen(index: Index, sources: Sequence[str], destination: str, into: bool) -> dict[str, str]:
    """Each place, and the member that goes there."""
    tops = [match for source in sources for match in _matches(index, source)]
    places: dict[str, str] = {}
    for name, top in tops:
        if index[top].is_directory:
            below = (each for each in index if f"{each}/".startswith(f"{top.rstrip('/')}/"))
            places |= {_normal(f"{destination}/{each[len(top) :]}"): each for each in below}
        else:
            places[_normal(f"{destination}/{name}") if into or tops[1:] else destination] = top
    return places


def _everything(index: Index, destination: str, into: bool) -> dict[str, str]:
    """What the source matched is what lies in no other member. Of a directory, the content is
    copied; a file goes into the destination, or if it is alone, can become it."""
    if len(index) == 1 and not into:
        return dict.fromkeys([destination], *index)
    places = {}
    for name in index:
        lineage = [name, *map(str, Path(name).parents)]
        top = next(each for each in reversed(lineage) if each in index)
        rest = name[len(top if index[top].is_directory else posixpath.dirname(top)) :]
        places[_normal(f"{destination}/{rest}")] = name
    return places


def _member(found: tarfile.TarInfo, path: str, mode: int | None) -> Member:
    seconds = max(0, min(int(found.mtime), 1 << 33))
    bits = found.mode & 0o7777 if mode is None else mode
    if found.issym():
        return Member(path, stat.S_IFLNK, seconds, found.linkname)
    if found.isdir() or (found.isreg() and not found.issparse()):
        return Member(path, (stat.S_IFDIR if found.isdir() else stat.S_IFREG) | bits, seconds)
    raise BuildError(f"{found.name[:200]!r} is neither a file, a directory nor a link")


class Placing(NamedTuple):
    # Absolute.
    destination: str
    # Without one, each file keeps its own.
    owner: str | None
    mode: int | None


def _batches(
    archive: Path, limit: int, places: dict[str, list[str]], how: Placing
) -> Generator[list[tuple[str, Member | bytes]]]:
    """Blocks. Each piece comes with its owner."""
    with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
        batch: list[tuple[str, Member | bytes]] = []
        # They come last, when their directories have been made.
        hard_links: list[tuple[str, Member | bytes]] = []
        began = 0
        for found in streams.members(stream):
            if not (paths := places.get(_normal(found.name))):
                continue
            owner = how.owner or f"{found.uid}:{found.gid}"
            first, *others = (_member(found, path, how.mode) for path in paths)
            batch.append((owner, first))
            if not found.isreg():
                batch += [(owner, each) for each in others]
                continue
            hard_links += [(owner, each._replace(target=first.path)) for each in others]
            for _, data in streams.content(stream, found):
                batch.append((owner, data))
                if stream.tell() > began + _BATCH:
                    yield batch
                    batch, began = [], stream.tell()
        yield batch + hard_links


def _places(
    index: Index, sources: Sequence[str] | None, destination: str, into: bool
) -> dict[str, list[str]]:
    """Where each member's content goes."""
    if sources is None:
        chosen = _everything(index, destination, into)
    else:
        chosen = _chosen(index, sources, destination, into)
    places = collections.defaultdict(list)
    for place, name in chosen.items():
        origin = index[name].origin
        places[origin if origin in index else name].append(place)
    return places


async def is_directory(envd: EnvdClient, destination: str) -> bool:
    """Or is meant to be one."""
    with contextlib.suppress(GuestError):
        if stat.S_ISDIR((await files.stat(envd, "root", destination)).target_mode):
            return True
    return destination.endswith(("/", "/."))


async def copy(
    envd: EnvdClient, archive: Path, limit: int, how: Placing, sources: Sequence[str] | None = None
) -> None:
    """Without `sources`, the archive holds just what is to be copied."""
    into = await is_directory(envd, how.destination)
    if not (index := await asyncio.to_thread(_names_in, archive, limit)):
        raise BuildError("its archive is empty")
    places = await asyncio.to_thread(_places, index, sources, _normal(how.destination), into)
    batches = _batches(archive, limit, places, how)
    held: collections.deque[tuple[str, Member | bytes]] = collections.deque()

    async def next_owner() -> str | None:
        if not held:
            held.extend(await asyncio.to_thread(lambda: next(batches, [])))
        return held[0][0] if held else None

    async def pieces_of(owner: str) -> AsyncIterator[Member | bytes]:
        while await next_owner() == owner:
            yield held.popleft()[1]

    while owner := await next_owner():
        await files.unpack(envd, owner, pieces_of(owner))
