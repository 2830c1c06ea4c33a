"""Files in a guest, and their changes. The user decides where `~` is, and who owns what is made."""

import asyncio
import contextlib
import errno
import secrets
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
)
from dataclasses import astuple, dataclass
from typing import NamedTuple

from agentenv import wire
from agentenv.errors import GuestBroken, GuestError, TooLarge
from agentenv.runtime.guest.client import SILENCE_TIMEOUT_SECONDS, Channel, EnvdClient
from agentenv.runtime.guest.protocol import Frame, Request
from agentenv.tasks import cancel

_MAX_LISTING_BYTES = 32 << 20
_MAX_SMALL_FILE_BYTES = 16 << 20
_UPLOAD_CHUNK_BYTES = 256 * 1024

_EVENT_KINDS = ("UNSPECIFIED", "CREATE", "WRITE", "REMOVE", "RENAME", "CHMOD")


@dataclass(frozen=True)
class Entry:
    """A file's attributes."""

    path: str
    mode: int
    # For a symbolic link, the mode of its target, or 0 if it dangles. Otherwise `mode`.
    target_mode: int
    size: int
    modified_ns: int
    owner: str
    group: str
    link_target: str
    metadata: dict[str, str]


class Member(NamedTuple):
    """The header of one file in an upload of many."""

    path: str
    mode: int
    modified: int
    # The target of a symbolic link, or of a hard link if the mode is a regular file's.
    target: str = ""
    # Its uid and gid. Without them it gets the upload's owner, and a directory keeps its own.
    owner: tuple[int, int] | None = None


def _pairs(fields: wire.Fields) -> dict[str, str]:
    pairs = {}
    while fields:
        key = fields.text()
        pairs[key] = fields.text()
    return pairs


def take_entry(fields: wire.Fields) -> Entry:
    """Read an entry from a reply's fields."""
    return Entry(
        path=fields.text(),
        mode=fields.number() & 0xFFFF,
        target_mode=fields.number() & 0xFFFF,
        size=fields.number(),
        modified_ns=fields.number() * 10**9 + fields.number(),
        owner=fields.text(),
        group=fields.text(),
        link_target=fields.text(),
        metadata=_pairs(wire.Fields(fields.data())),
    )


async def _call_for_entry(envd: EnvdClient, request: Request, *fields: wire.Field) -> Entry:
    async with envd.open(request, *fields) as channel:
        return take_entry(await channel.answer())


async def _chunks(channel: Channel) -> AsyncGenerator[bytes]:
    while True:
        kind, payload = await channel.receive()
        if kind == wire.OK:
            return
        if kind != Frame.DATA:
            raise GuestBroken(f"envd sent a frame of kind {kind} as a file's content")
        yield payload


async def stat(envd: EnvdClient, user: str, path: str) -> Entry:
    """Return a file's attributes."""
    return await _call_for_entry(envd, Request.STAT, user, path)


async def make_directory(envd: EnvdClient, user: str, path: str) -> Entry:
    """Create a directory and its parents."""
    return await _call_for_entry(envd, Request.MAKE_DIRECTORY, user, path)


async def move(envd: EnvdClient, user: str, source: str, destination: str) -> Entry:
    """Rename a file or a directory."""
    return await _call_for_entry(envd, Request.MOVE, user, source, destination)


async def remove(envd: EnvdClient, user: str, path: str) -> None:
    """Remove a file, or a directory with all that is in it."""
    await envd.call(Request.REMOVE, user, path)


async def list_directory(
    envd: EnvdClient, user: str, path: str, depth: int
) -> AsyncGenerator[Entry]:
    """Yield the entries under a directory, down to `depth` levels."""
    size = 0
    async with envd.open(Request.LIST_DIRECTORY, user, path, depth) as channel:
        async for chunk in _chunks(channel):
            size += len(chunk) + 1
            if size > _MAX_LISTING_BYTES:
                raise TooLarge(f"the listing is over {_MAX_LISTING_BYTES} bytes; lower the depth")
            fields = wire.Fields(chunk)
            while fields:
                yield take_entry(fields)


async def read(
    envd: EnvdClient, user: str, path: str, offset: int = 0, length: int = 2**63 - 1
) -> AsyncGenerator[bytes]:
    """Yield a file's content in chunks."""
    async with envd.open(Request.READ_FILE, user, path, offset, length) as channel:
        async for chunk in _chunks(channel):
            yield chunk


async def read_small(envd: EnvdClient, path: str) -> bytes | None:
    """Read a small file as root, or return None if it does not exist."""
    content = b""
    try:
        async with contextlib.aclosing(
            read(envd, "root", path, 0, _MAX_SMALL_FILE_BYTES + 1)
        ) as chunks:
            async for chunk in chunks:
                content += chunk
                if len(content) > _MAX_SMALL_FILE_BYTES:
                    raise TooLarge(f"{path} is over {_MAX_SMALL_FILE_BYTES} bytes")
    except GuestError as error:
        if error.code != errno.ENOENT:
            raise
        return None
    return content


async def home_of(envd: EnvdClient, user: str) -> str:
    """Return a user's home directory, which is created if it is missing."""
    with contextlib.suppress(GuestError):
        return (await make_directory(envd, user, "~")).path
    return (await stat(envd, user, "~")).path


async def _upload(
    envd: EnvdClient, channel: Channel, content: AsyncIterable[bytes | Member]
) -> bytes:
    await channel.answer()
    # The reply comes early if the guest's disk fills, and then the rest is not sent.
    reply = asyncio.create_task(channel.receive(seconds=None))
    try:
        async for data in content:
            if isinstance(data, Member):
                await channel.send(
                    Frame.MEMBER, wire.pack(*data[:4], [data.owner] if data.owner else [])
                )
                continue
            for start in range(0, len(data), _UPLOAD_CHUNK_BYTES):
                await channel.send(Frame.DATA, data[start : start + _UPLOAD_CHUNK_BYTES])
            if reply.done():
                break
        await channel.send(wire.OK)
        with envd.translating():
            return (await asyncio.wait_for(reply, SILENCE_TIMEOUT_SECONDS))[1]
    finally:
        await cancel(reply)
        if not reply.cancelled():
            # If it failed, this function is already raising that error or an earlier one.
            reply.exception()


async def write(
    envd: EnvdClient,
    user: str,
    path: str,
    content: AsyncIterable[bytes],
    metadata: Iterable[tuple[str, str]] = (),
) -> Entry:
    """Create or replace a file."""
    async with envd.open(Request.WRITE_FILE, user, path, list(metadata)) as channel:
        return take_entry(wire.Fields(await _upload(envd, channel, content)))


async def put(envd: EnvdClient, owner: str, member: Member, content: bytes = b"") -> None:
    """Write one small file, or make one directory, with this owner and mode."""

    async def chunks() -> AsyncGenerator[Member | bytes]:
        yield member
        yield content

    await unpack(envd, owner, chunks())


async def unpack(envd: EnvdClient, owner: str, content: AsyncIterable[bytes | Member]) -> None:
    """Write many files, each a `Member` and then its content. Existing directories are kept."""
    async with envd.open(Request.UNPACK, owner) as channel:
        await _upload(envd, channel, content)


async def pack(
    envd: EnvdClient, path: str, *, only_top: bool
) -> AsyncGenerator[tuple[Member, int] | bytes]:
    """Yield each file at or under a path with its size, and then the pieces of its content.

    A member's path is what follows `path`. With `only_top`, there is one member and no content.
    """
    left = 0
    async with envd.open(Request.PACK, path, only_top) as channel:
        while True:
            kind, payload = await channel.receive()
            if kind == Frame.DATA and len(payload) <= left:
                left -= len(payload)
                yield payload
            elif kind == Frame.MEMBER and not left:
                with envd.translating():
                    member, size = _take_member(wire.Fields(payload))
                left = 0 if only_top else size
                yield member, size
            elif kind == wire.OK and not left:
                return
            else:
                raise GuestBroken("envd sent a file that is not of the size that it said")


def _take_member(fields: wire.Fields) -> tuple[Member, int]:
    path, mode, modified = fields.data(), fields.number() & 0xFFFF, fields.number()
    target, owner = fields.data(), (fields.number() & 0xFFFFFFFF, fields.number() & 0xFFFFFFFF)
    names = [name.decode(errors="surrogateescape") for name in (path, target)]
    return Member(names[0], mode, modified, names[1], owner), max(0, fields.number())


@dataclass(frozen=True)
class Watch:
    """The directory to watch, and what to report."""

    user: str
    path: str
    is_recursive: bool
    with_entries: bool


@dataclass(frozen=True)
class Event:
    """One change under a watched directory."""

    kind: str
    # Relative to the watched directory.
    name: str
    entry: Entry | None


def _events(fields: wire.Fields) -> list[Event]:
    found = []
    while fields:
        kind, name, entry = fields.number(), fields.text(), wire.Fields(fields.data())
        found.append(
            Event(
                _EVENT_KINDS[kind % len(_EVENT_KINDS)], name, take_entry(entry) if entry else None
            )
        )
    return found


@contextlib.asynccontextmanager
async def watch_events(
    envd: EnvdClient, watch: Watch
) -> AsyncIterator[Callable[[], Awaitable[list[Event]]]]:
    """Start watching, and then yield a function that waits for the next events."""
    async with envd.open(Request.WATCH, astuple(watch), "") as channel:

        async def next_events() -> list[Event]:
            return _events(wire.Fields((await channel.receive(seconds=None))[1]))

        await channel.answer()
        yield next_events


async def create_watcher(envd: EnvdClient, watch: Watch) -> str:
    """Start a watcher whose events wait in the guest, also across a pause, and return its ID."""
    watcher_id = secrets.token_hex(8)
    await envd.call(Request.WATCH, astuple(watch), watcher_id)
    return watcher_id


async def fetch_events(envd: EnvdClient, watcher_id: str, *, remove: bool = False) -> list[Event]:
    """Take the events that a watcher has gathered, and end the watcher if `remove` is set."""
    async with envd.open(Request.FETCH_EVENTS, watcher_id, remove) as channel:
        return _events(await channel.answer())
