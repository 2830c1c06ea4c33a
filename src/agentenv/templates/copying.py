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
from agentenv.templates.ext4.streams import normal_path
from agentenv.templates.oci import workers
from agentenv.templates.oci.archives import Staging, receive

_BATCH_BYTES = 1 << 20
_MAX_LINKS_FOLLOWED = 40
_MAX_MEMBERS = 2_000_000
_MAX_INDEX_BYTES = 256 << 20


class _Entry(NamedTuple):
    """What the index of an archive keeps of a member."""

    is_directory: bool
    symbolic_target: str | None
    # The member that has its content.
    origin: str


Index = dict[str, _Entry]


class Uploads:
    """The archives that clients upload, by keys that they choose and the server cannot check."""

    def __init__(self, directory: Path, staging: Staging, limit: int) -> None:
        directory.mkdir(0o700, exist_ok=True)
        self.limit = limit
        self._directory = directory
        self._staging = staging

    def find(self, key: str) -> Path | None:
        """Return an upload and mark it as used, or return None if there is none."""
        path = self._directory / key_of(key)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            return path
        return None

    async def add(self, key: str, content: AsyncIterable[bytes]) -> None:
        """Receive an archive, check that it can be read, and store it."""
        async with self._staging.directory() as directory:
            await receive(content, directory / "upload", self.limit)
            await asyncio.to_thread(_index_of, directory / "upload", self.limit)
            await asyncio.to_thread(durable.sync, directory / "upload")
            (directory / "upload").replace(self._directory / key_of(key))

    @contextlib.asynccontextmanager
    async def packed(self, store: SnapshotStore, disk_id: str) -> AsyncIterator[Path]:
        """Yield a temporary archive of a clean disk's files, as if they had been uploaded."""
        async with self._staging.directory() as directory:
            with contextlib.closing(await store.views.open(disk_id, Role.DISK)) as view:
                await workers.pack(view.path, directory / "stage")
            yield directory / "stage"

    def prune(self, unused_since: float) -> None:
        """Remove the uploads that were last used before this Unix time. It blocks."""
        for path in self._directory.iterdir():
            if path.stat().st_mtime <= unused_since:
                path.unlink()


def _index_of(archive: Path, limit: int) -> Index:
    """Read the names in an archive. It blocks."""
    index = Index()
    size = 0
    with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
        for member in streams.members(stream):
            size += len(member.name) + len(member.linkname)
            if len(index) == _MAX_MEMBERS or size > _MAX_INDEX_BYTES:
                raise TooLarge(
                    f"the archive has over {_MAX_MEMBERS} members,"
                    f" or over {_MAX_INDEX_BYTES >> 20} MiB of names; copy it in parts"
                )
            index[normal_path(member.name)] = _Entry(
                member.isdir(),
                member.linkname if member.issym() else None,
                normal_path(member.linkname if member.islnk() else member.name),
            )
    return index


def _follow_links(index: Index, path: str) -> str | None:
    """Return where a path leads inside the archive, or None if it leads nowhere."""
    here = "/"
    parts = path.split("/")[::-1]
    links = 0
    while parts:
        there = normal_path(f"{here}/{parts.pop()}")
        if there not in index or links > _MAX_LINKS_FOLLOWED:
            return None
        target = index[there].symbolic_target
        if target is None:
            here = there
        else:
            links += 1
            here = "/" if target.startswith("/") else here
            parts += target.split("/")[::-1]
    return here


def _matches(index: Index, source: str) -> list[tuple[str, str]]:
    """Return the last name of each match of `source`, and the member that it leads to."""
    found = [("", "/")]
    has_wildcard = False
    for part in filter(None, normal_path(source).split("/")):
        candidates = [(part, parent) for _, parent in found]
        if set(part) & set("*?["):
            has_wildcard = True
            parents = {parent for _, parent in found}
            candidates = [
                (name, parent)
                for parent, name in map(posixpath.split, index)
                if name
                and parent in parents
                and fnmatch.fnmatchcase(name, part.replace("[^", "[!"))
            ]
        ends = ((name, _follow_links(index, f"{parent}/{name}")) for name, parent in candidates)
        found = [(name, end) for name, end in ends if end]
    if not found and not has_wildcard:
        raise BuildError(f"the stage has no {source[:200]!r}")
    return found


def _place_matches(
    index: Index, sources: Sequence[str], destination: str, into: bool
) -> dict[str, str]:
    """Map each destination path to its member, for the members that `sources` match."""
    tops = [match for source in sources for match in _matches(index, source)]
    places: dict[str, str] = {}
    for name, top in tops:
        if index[top].is_directory:
            below = (each for each in index if f"{each}/".startswith(f"{top.rstrip('/')}/"))
            places |= {normal_path(f"{destination}/{each[len(top) :]}"): each for each in below}
        else:
            places[
                normal_path(f"{destination}/{name}") if into or len(tops) > 1 else destination
            ] = top
    return places


def _place_everything(index: Index, destination: str, into: bool) -> dict[str, str]:
    """Map each destination path to its member, for an archive that holds only the sources.

    A source is a member that lies in no other. Of a directory, the content is copied. A file goes
    into the destination, or can become it if the file is alone.
    """
    if len(index) == 1 and not into:
        return {destination: next(iter(index))}
    places = {}
    for name in index:
        lineage = [name, *map(str, Path(name).parents)]
        top = next(each for each in reversed(lineage) if each in index)
        rest = name[len(top if index[top].is_directory else posixpath.dirname(top)) :]
        places[normal_path(f"{destination}/{rest}")] = name
    return places


def _member(found: tarfile.TarInfo, path: str, mode: int | None) -> Member:
    seconds = max(0, min(int(found.mtime), 1 << 33))
    bits = found.mode & 0o7777 if mode is None else mode
    if found.issym():
        return Member(path, stat.S_IFLNK, seconds, found.linkname)
    if found.isdir() or (found.isreg() and not found.issparse()):
        return Member(path, (stat.S_IFDIR if found.isdir() else stat.S_IFREG) | bits, seconds)
    raise BuildError(f"{found.name[:200]!r} is neither a file, a directory nor a link")


class CopyOptions(NamedTuple):
    """Where a COPY puts its files, and whose they become."""

    # An absolute path.
    destination: str
    # Without an owner or a mode, each file keeps its own.
    owner: str | None
    mode: int | None


def _batches(
    archive: Path, limit: int, places: dict[str, list[str]], how: CopyOptions
) -> Generator[list[tuple[str, Member | bytes]]]:
    """Yield what to send to the guest, each item with its owner. It blocks."""
    with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
        batch: list[tuple[str, Member | bytes]] = []
        # They come last, when their directories have been made.
        hard_links: list[tuple[str, Member | bytes]] = []
        began = 0
        for found in streams.members(stream):
            paths = places.get(normal_path(found.name))
            if not paths:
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
                if stream.tell() > began + _BATCH_BYTES:
                    yield batch
                    batch, began = [], stream.tell()
        yield batch + hard_links


def _places(
    index: Index, sources: Sequence[str] | None, destination: str, into: bool
) -> dict[str, list[str]]:
    """Map each member that has content to the paths that get it."""
    if sources is None:
        chosen = _place_everything(index, destination, into)
    else:
        chosen = _place_matches(index, sources, destination, into)
    places = collections.defaultdict(list)
    for place, name in chosen.items():
        origin = index[name].origin
        places[origin if origin in index else name].append(place)
    return places


async def is_directory(envd: EnvdClient, destination: str) -> bool:
    """Tell whether a destination is a directory, or is written as one."""
    with contextlib.suppress(GuestError):
        if stat.S_ISDIR((await files.stat(envd, "root", destination)).target_mode):
            return True
    return destination.endswith(("/", "/."))


async def copy(
    envd: EnvdClient,
    archive: Path,
    limit: int,
    how: CopyOptions,
    sources: Sequence[str] | None = None,
) -> None:
    """Copy `sources` from an archive into the guest, or with no `sources`, all of it."""
    into = await is_directory(envd, how.destination)
    index = await asyncio.to_thread(_index_of, archive, limit)
    if not index:
        raise BuildError("its archive is empty")
    places = await asyncio.to_thread(_places, index, sources, normal_path(how.destination), into)
    batches = _batches(archive, limit, places, how)
    held: collections.deque[tuple[str, Member | bytes]] = collections.deque()

    async def next_owner() -> str | None:
        if not held:
            held.extend(await asyncio.to_thread(lambda: next(batches, [])))
        return held[0][0] if held else None

    async def chunks_of(owner: str) -> AsyncIterator[Member | bytes]:
        while await next_owner() == owner:
            yield held.popleft()[1]

    while owner := await next_owner():
        await files.unpack(envd, owner, chunks_of(owner))
