"""Tracks how much of a command's output a client has really received.

Output counts as received once the client's TCP has acknowledged it. What was still on the way when
a connection broke is therefore kept for the next connection.
"""

import asyncio
import collections
from collections.abc import Callable
from typing import Protocol

from starlette.types import Message, Receive

_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.25
LINGER_SECONDS = 5
ACK_BYTES = 8


class ClientProgress(Protocol):
    """How far a response has got on its way to a client."""

    def written(self) -> int | None:
        """Count the bytes written, or return None if the last write may have gone nowhere."""

    def acknowledged(self) -> int:
        """Count the bytes that have certainly arrived."""


class AckTracker:
    """A translator from bytes that a client has acknowledged to positions in a stream."""

    def __init__(self, client: ClientProgress, acknowledge: Callable[[int], None]) -> None:
        self._client = client
        self._acknowledge = acknowledge
        # A position in the connection, and the position in the stream that it completes.
        self._pending: collections.deque[tuple[int, int]] = collections.deque()
        self._has_pending = asyncio.Event()

    def note_sent(self, position: int) -> None:
        """Note that the stream has been written up to this position."""
        written = self._client.written()
        if written is not None:
            self._pending.append((written, position))
            self._has_pending.set()
        self.poll()

    def poll(self) -> bool:
        """Acknowledge what has arrived since the last poll, and tell whether anything has."""
        acknowledged = self._client.acknowledged()
        position = None
        while self._pending and self._pending[0][0] <= acknowledged:
            _, position = self._pending.popleft()
        if position is not None:
            self._acknowledge(position)
        return position is not None

    async def wait_for_all(self) -> None:
        """Poll until all that was sent has arrived."""
        delay = _MIN_POLL_SECONDS
        while self._pending:
            await asyncio.sleep(delay)
            slower = min(2 * delay, _MAX_POLL_SECONDS)
            delay = _MIN_POLL_SECONDS if self.poll() else slower

    async def poll_forever(self) -> None:
        """Poll whenever anything is on the way, until cancelled."""
        while True:
            await self._has_pending.wait()
            await self.wait_for_all()
            self._has_pending.clear()


class RelayedClient:
    """The progress of a client behind a gateway.

    After the request's own body, the gateway keeps sending how many bytes of the response the
    client has. It ends the body when it has no more to say.
    """

    def __init__(self, receive: Receive, written: Callable[[], int]) -> None:
        self.written = written
        self._receive = receive
        self._acknowledged = 0
        self._partial = b""

    def acknowledged(self) -> int:
        """Return the gateway's latest count."""
        return self._acknowledged

    async def receive(self) -> Message:
        """Read the gateway's next counts, and report the end of its body as a disconnect."""
        message = await self._receive()
        held = self._partial + message.get("body", b"")
        if whole := len(held) - len(held) % ACK_BYTES:
            self._acknowledged = int.from_bytes(held[whole - ACK_BYTES : whole])
        self._partial = held[whole:]
        return message if message.get("more_body") else {"type": "http.disconnect"}
