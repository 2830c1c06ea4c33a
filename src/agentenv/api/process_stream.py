"""Sends a command's output to a client, and tells envd what has arrived."""

import asyncio
import base64
import collections
import contextlib
import os
from typing import Any

from starlette.types import Scope

from agentenv.api.call import Call
from agentenv.api.peer import Peer, transport_of
from agentenv.api.streams import ServerStream
from agentenv.guest.commands import CommandStream, Ending, Output
from agentenv.guest.protocol import Cause, Frame

_QUICKEST_POLL_SECONDS = 0.005
_SLOWEST_POLL_SECONDS = 0.25
_LINGER_SECONDS = 5
_STREAMS = {Frame.STDOUT: b"stdout", Frame.STDERR: b"stderr", Frame.TERMINAL: b"pty"}


def end_event(ending: Ending) -> dict[str, Any]:
    exited = os.WIFEXITED(ending.wait_status)
    code = os.WEXITSTATUS(ending.wait_status) if exited else -1
    event = {"exitCode": code, "exited": exited, "status": ending.status}
    return event | ({"error": str(ending)} if code else {})


class _Receipts:
    """Output counts as received once the client's TCP has acknowledged it. What was still on the
    way when a connection broke is therefore kept for the next one."""

    def __init__(self, stream: CommandStream, peer: Peer) -> None:
        self._stream, self._peer = stream, peer
        # A position in the connection, and the position in the stream that it completes.
        self._marks: collections.deque[tuple[int, int]] = collections.deque()
        self._has_marks = asyncio.Event()

    def note_sent(self) -> None:
        if (written := self._peer.written()) is not None:
            self._marks.append((written, self._stream.position))
            self._has_marks.set()
        self.settle()

    def settle(self) -> bool:
        acknowledged, position = self._peer.has_reached(), None
        while self._marks and self._marks[0][0] <= acknowledged:
            _, position = self._marks.popleft()
        if position is not None:
            self._stream.acknowledge(position)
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


class ProcessStream(ServerStream):
    """Ending it leaves the command running."""

    def __init__(
        self,
        call: Call,
        opening: contextlib.AbstractAsyncContextManager[CommandStream],
        *,
        started_it: bool,
    ) -> None:
        super().__init__(call, {"event": {"keepalive": {}}})
        self._opening = opening
        self._started_it = started_it

    async def run(self, scope: Scope) -> None:
        if transport_of(scope).is_closing():
            return
        with contextlib.closing(Peer(transport_of(scope))) as peer:
            async with self._opening as stream:
                receipts = _Receipts(stream, peer)
                await self.send({"event": {"start": {"pid": stream.pid}}})
                try:
                    ended = await self.attend(
                        self._pump(stream, receipts), receipts.keep_settling()
                    )
                finally:
                    receipts.settle()
                if ended:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(receipts.settle_all(), _LINGER_SECONDS)

    async def _pump(self, stream: CommandStream, receipts: _Receipts) -> None:
        while isinstance(event := await stream.next(), Output):
            parts = _STREAMS[event.stream], base64.b64encode(event.data)
            await self.send(b'{"event":{"data":{"%s":"%s"}}}' % parts)
            receipts.note_sent()
        if self._started_it and Cause.TIMEOUT in event.causes:
            raise self._timed_out
        await self.send({"event": {"end": end_event(event)}}, is_last=True)
        receipts.note_sent()
