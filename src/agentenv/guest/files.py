"""Files in a guest. The user decides where `~` is, and who owns what is made."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass

from agentenv import wire
from agentenv.errors import AenvError, GuestUnreachable, TooLarge
from agentenv.guest.link import PATIENCE_SECONDS, Channel, Link
from agentenv.guest.protocol import Frame, Request
from agentenv.host.tasks import cancel

LARGEST_LISTING = 32 << 20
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


def _entry(fields: wire.Fields) -> Entry:
    return Entry(
        path=fields.text(),
        mode=fields.number() & 0xFFFF,
        target_mode=fields.number() & 0xFFFF,
        size=fields.number(),
        modified_ns=fields.number() * 10**9 + fields.number(),
        owner=fields.text(),
        group=fields.text(),
        link_target=fields.text(),
    )


async def _call_for_entry(link: Link, request: Request, *fields: wire.Field) -> Entry:
    async with link.open(request, *fields) as channel:
        return _entry(await channel.answer())


async def _pieces(channel: Channel) -> AsyncGenerator[bytes]:
    while True:
        kind, payload = await channel.receive()
        if kind == wire.OK:
            return
        if kind != Frame.DATA:
            raise GuestUnreachable(f"envd sent a frame of kind {kind} as a file's content")
        yield payload


async def stat(link: Link, user: str, path: str) -> Entry:
    return await _call_for_entry(link, Request.STAT, user, path)


async def make_directory(link: Link, user: str, path: str) -> Entry:
    return await _call_for_entry(link, Request.MAKE_DIRECTORY, user, path)


async def move(link: Link, user: str, source: str, destination: str) -> Entry:
    return await _call_for_entry(link, Request.MOVE, user, source, destination)


async def remove(link: Link, user: str, path: str) -> None:
    await link.call(Request.REMOVE, user, path)


async def list_directory(link: Link, user: str, path: str, depth: int) -> AsyncGenerator[Entry]:
    size = 0
    async with link.open(Request.LIST_DIRECTORY, user, path, depth) as channel:
        async for piece in _pieces(channel):
            if (size := size + len(piece) + 1) > LARGEST_LISTING:
                raise TooLarge(f"the listing is over {LARGEST_LISTING} bytes; lower the depth")
            fields = wire.Fields(piece)
            while fields:
                yield _entry(fields)


async def read(link: Link, user: str, path: str) -> AsyncGenerator[bytes]:
    async with link.open(Request.READ_FILE, user, path) as channel:
        async for piece in _pieces(channel):
            yield piece


async def write(link: Link, user: str, path: str, content: AsyncIterable[bytes]) -> Entry:
    async with link.open(Request.WRITE_FILE, user, path) as channel:
        await channel.answer()
        # Heard early if the guest's disk fills, so that the rest is not sent.
        verdict = asyncio.create_task(channel.receive(seconds=None))
        try:
            async for data in content:
                for start in range(0, len(data), _UPLOAD_PIECE):
                    await channel.send(Frame.DATA, data[start : start + _UPLOAD_PIECE])
                if verdict.done():
                    break
            await channel.send(wire.OK)
            with link.translating():
                _, payload = await asyncio.wait_for(verdict, PATIENCE_SECONDS)
            return _entry(wire.Fields(payload))
        finally:
            await cancel(verdict)
            with contextlib.suppress(asyncio.CancelledError, AenvError):
                verdict.result()
