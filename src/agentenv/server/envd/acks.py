"""Output counts as received once the client's TCP has acknowledged it. What was still on the way
when a connection broke is therefore kept for the next one."""

import asyncio
import collections
from collections.abc import Callable
from typing import Protocol

from starlette.types import Message, Receive

_QUICKEST_POLL_SECONDS = 0.005
_SLOWEST_POLL_SECONDS = 0.25
LINGER_SECONDS = 5
RECEIPT_SIZE = 8


class Progress(Protocol):
    def written(self) -> int | None: ...

    def has_reached(self) -> int: ...


class AckTracker:
    def __init__(self, client: Progress, acknowledge: Callable[[int], None]) -> None:
        self._client, self._acknowledge = client, acknowledge
        # A position in the connection, and the position in the stream that it completes.
        self._marks: collections.deque[tuple[int, int]] = collections.deque()
        self._has_marks = asyncio.Event()

    def note_sent(self, position: int) -> None:
        if (written := self._client.written()) is not None:
            self._marks.append((written, position))
            self._has_marks.set()
        self.settle()

    def settle(self) -> bool:
        acknowledged, position = self._client.has_reached(), None
        while self._marks and self._marks[0][0] <= acknowledged:
            _, position = self._marks.popleft()
        if position is not None:
            self._acknowledge(position)
        return position is not None

    async def settle_all(self) -> None:
        delay = _QUICKEST_POLL_SECONDS
        while self._marks:
            await asyncio.sleep(delay)
            slower = min(2 * delay, _SLOWEST_POLL_SECONDS)
            delay = _QUICKEST_POLL_SECONDS if self.settle() else slower

    async def keep_settling(self) -> None:
        while True:
            await self._has_marks.wait()
            await self.settle_all()
            self._has_marks.clear()


class Relayed:
    """A client behind a gateway. After the request's own body, the gateway sends how many bytes of
    the answer the client has, again and again, and ends the body when it has no more to say."""

    def __init__(self, receive: Receive, written: Callable[[], int]) -> None:
        self.written, self._receive = written, receive
        self._reached, self._held = 0, b""

    def has_reached(self) -> int:
        return self._reached

    async def receive(self) -> Message:
        message = await self._receive()
        held = self._held + message.get("body", b"")
        if whole := len(held) - len(held) % RECEIPT_SIZE:
            self._reached = int.from_bytes(held[whole - RECEIPT_SIZE : whole])
        self._held = held[whole:]
        return message if message.get("more_body") else {"type": "http.disconnect"}
