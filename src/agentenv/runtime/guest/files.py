"""Files in a guest. The user decides where `~` is, and who owns what is made."""

import asyncio
import contextlib
import errno
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from agentenv import wire
from agentenv.errors import AenvError, GuestError, GuestUnreachable, TooLarge
from agentenv.runtime.guest.client import SILENCE_TIMEOUT_SECONDS, Channel, EnvdClient
from agentenv.runtime.guest.protocol import Frame, Request
from agentenv.tasks import cancel

LARGEST_LISTING = 32 << 20
_SMALL = 16 << 20
_UPLOAD_PIECE = 256 * 1024


@dataclass(frozen=True)
class Entry:
    path: str
    mode: int
    # The same as `mode`, but for a symbolic link. 0 if that dangles.
    target_mode: int
    size: int
    modified_ns: int
    owner: str
    group: str
    link_target: str
    metadata: dict[str, str]


class Member(NamedTuple):
    path: str
    mode: int
    modified: int
    # Of a symbolic link, or with a regular file's mode, of a hard one.
    target: str = ""


def _pairs(fields: wire.Fields) -> dict[str, str]:
    pairs = {}
    while fields:
        key, pairs[key] = fields.text(), fields.text()
    return pairs


def take_entry(fields: wire.Fields) -> Entry:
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


async def _pieces(channel: Channel) -> AsyncGenerator[bytes]:
    while True:
        kind, payload = await channel.receive()
        if kind == wire.OK:
            return
        if kind != Frame.DATA:
            raise GuestUnreachable(f"envd sent a frame of kind {kind} as a file's content")
        yield payload


async def stat(envd: EnvdClient, user: str, path: str) -> Entry:
    return await _call_for_entry(envd, Request.STAT, user, path)


async def make_directory(envd: EnvdClient, user: str, path: str) -> Entry:
    return await _call_for_entry(envd, Request.MAKE_DIRECTORY, user, path)


async def move(envd: EnvdClient, user: str, source: str, destination: str) -> Entry:
    return await _call_for_entry(envd, Request.MOVE, user, source, destination)


async def remove(envd: EnvdClient, user: str, path: str) -> None:
    await envd.call(Request.REMOVE, user, path)


async def list_directory(
    envd: EnvdClient, user: str, path: str, depth: int
) -> AsyncGenerator[Entry]:
    size = 0
    async with envd.open(Request.LIST_DIRECTORY, user, path, depth) as channel:
        async for piece in _pieces(channel):
            if (size := size + len(piece) + 1) > LARGEST_LISTING:
                raise TooLarge(f"the listing is over {LARGEST_LISTING} bytes; lower the depth")
            fields = wire.Fields(piece)
            while fields:
                yield take_entry(fields)


async def read(
    envd: EnvdClient, user: str, path: str, offset: int = 0, length: int = 2**63 - 1
) -> AsyncGenerator[bytes]:
    async with envd.open(Request.READ_FILE, user, path, offset, length) as channel:
        async for piece in _pieces(channel):
            yield piece


async def read_small(envd: EnvdClient, path: str) -> bytes | None:
    """None if there is no such file."""
    content = b""
    try:
        async with contextlib.aclosing(read(envd, "root", path, 0, _SMALL + 1)) as pieces:
            async for piece in pieces:
                if len(content := content + piece) > _SMALL:
                    raise TooLarge(f"{path} is over {_SMALL} bytes")
    except GuestError as error:
        if error.code != errno.ENOENT:
            raise
        return None
    return content


async def home_of(envd: EnvdClient, user: str) -> str:
    """It is made if it is missing."""
    with contextlib.suppress(GuestError):
        return (await make_directory(envd, user, "~")).path
    return (await stat(envd, user, "~")).path


async def _upload(
    envd: EnvdClient, channel: Channel, content: AsyncIterable[bytes | Member]
) -> bytes:
    await channel.answer()
    # Heard early if the guest's disk fills, so that the rest is not sent.
    verdict = asyncio.create_task(channel.receive(seconds=None))
    try:
        async for data in content:
            if isinstance(data, Member):
                await channel.send(Frame.MEMBER, wire.pack(*data))
                continue
            for start in range(0, len(data), _UPLOAD_PIECE):
                await channel.send(Frame.DATA, data[start : start + _UPLOAD_PIECE])
            if verdict.done():
                break
        await channel.send(wire.OK)
        with envd.translating():
            return (await asyncio.wait_for(verdict, SILENCE_TIMEOUT_SECONDS))[1]
    finally:
        await cancel(verdict)
        with contextlib.suppress(asyncio.CancelledError, AenvError):
            verdict.result()


async def write(
    envd: EnvdClient,
    user: str,
    path: str,
    content: AsyncIterable[bytes],
    metadata: Iterable[tuple[str, str]] = (),
) -> Entry:
    async with envd.open(Request.WRITE_FILE, user, path, list(metadata)) as channel:
        return take_entry(wire.Fields(await _upload(envd, channel, content)))


async def unpack(envd: EnvdClient, owner: str, content: AsyncIterable[bytes | Member]) -> None:
    """Each file's content follows it. A directory that exists is left as it is."""
    async with envd.open(Request.UNPACK, owner) as channel:
        await _upload(envd, channel, content)
