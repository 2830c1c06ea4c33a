"""Changes in a guest's directories."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import astuple, dataclass

from agentenv import wire
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.files import Entry, take_entry
from agentenv.runtime.guest.protocol import Request

_KINDS = ("UNSPECIFIED", "CREATE", "WRITE", "REMOVE", "RENAME", "CHMOD")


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
        found.append(Event(_KINDS[kind % len(_KINDS)], name, take_entry(entry) if entry else None))
    return found


@contextlib.asynccontextmanager
async def follow(
    envd: EnvdClient, watch: Watch
) -> AsyncIterator[Callable[[], Awaitable[list[Event]]]]:
    """Start watching, and then yield a function that waits for the next events."""
    async with envd.open(Request.WATCH, astuple(watch), "") as channel:

        async def next_events() -> list[Event]:
            return _events(wire.Fields((await channel.receive(seconds=None))[1]))

        await channel.answer()
        yield next_events


async def create(envd: EnvdClient, watch: Watch) -> str:
    """Start a watcher whose events wait in the guest, also across a pause, and return its ID."""
    watcher_id = secrets.token_hex(8)
    await envd.call(Request.WATCH, astuple(watch), watcher_id)
    return watcher_id


async def fetch(envd: EnvdClient, watcher_id: str, *, remove: bool = False) -> list[Event]:
    """Take the events that a watcher has gathered, and end the watcher if `remove` is set."""
    async with envd.open(Request.FETCH_EVENTS, watcher_id, remove) as channel:
        return _events(await channel.answer())
