"""Sends a command's output to a client, and tells envd what has arrived."""

import asyncio
import base64
import collections
import contextlib
import os
import time
from typing import Any

from starlette.types import Receive, Scope, Send

from agentenv.api.call import END_OF_STREAM, envelope
from agentenv.api.errors import DeadlineExceeded, connect_error
from agentenv.api.peer import Peer, disconnection, transport_of
from agentenv.guest.commands import CommandStream, Ending, Output
from agentenv.guest.protocol import Cause, Frame
from agentenv.host.tasks import cancel

_QUICKEST_POLL_SECONDS = 0.005
_SLOWEST_POLL_SECONDS = 0.25
_LINGER_SECONDS = 5
_STREAMS = {Frame.STDOUT: b"stdout", Frame.STDERR: b"stderr", Frame.TERMINAL: b"pty"}
_HEADERS = [(b"content-type", b"application/connect+json")]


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
        acknowledged, position = self._peer.acknowledged(), None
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


class ProcessStream:
    """An ASGI response. Ending it, however, leaves the command running."""

    def __init__(
        self,
        opening: contextlib.AbstractAsyncContextManager[CommandStream],
        *,
        timeout_ms: int,
        keepalive_seconds: int,
        started_it: bool,
    ) -> None:
        self._opening = opening
        self._deadline = time.monotonic() + timeout_ms / 1000 if timeout_ms else None
        self._timed_out = DeadlineExceeded(f"the timeout of {timeout_ms / 1000:g} s has passed")
        self._keepalive_seconds = max(1, keepalive_seconds)
        self._started_it = started_it
        self._last_sent = time.monotonic()
        self._is_complete = False
        self._send: Send

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        if transport_of(scope).is_closing():
            return
        with contextlib.closing(Peer(transport_of(scope))) as peer:
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            try:
                async with self._opening as stream:
                    await self._relay(stream, _Receipts(stream, peer), receive)
            except Exception as error:
                if not self._is_complete:
                    await self._write(
                        envelope({"error": connect_error(error)}, END_OF_STREAM), True
                    )

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._last_sent, self._is_complete = time.monotonic(), is_last

    async def _relay(self, stream: CommandStream, receipts: _Receipts, receive: Receive) -> None:
        await self._write(envelope({"event": {"start": {"pid": stream.pid}}}))
        pump = asyncio.create_task(self._pump(stream, receipts))
        chores = (disconnection(receive), self._keep_alive(), receipts.keep_settling())
        tasks = [pump, *map(asyncio.create_task, chores)]
        left = None if self._deadline is None else self._deadline - time.monotonic()
        try:
            done, _ = await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            receipts.settle()
            await cancel(*tasks)
        if not pump.cancelled():
            pump.result()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(receipts.settle_all(), _LINGER_SECONDS)
        elif not done:
            raise self._timed_out

    async def _pump(self, stream: CommandStream, receipts: _Receipts) -> None:
        while isinstance(event := await stream.next(), Output):
            name = _STREAMS[event.stream]
            data = b'{"event":{"data":{"%s":"%s"}}}' % (name, base64.b64encode(event.data))
            await self._write(envelope(data))
            receipts.note_sent()
        if self._started_it and Cause.TIMEOUT in event.causes:
            raise self._timed_out
        end = envelope({"event": {"end": end_event(event)}})
        await self._write(end + envelope({}, END_OF_STREAM), True)
        receipts.note_sent()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._last_sent + self._keepalive_seconds - time.monotonic())
            if time.monotonic() >= self._last_sent + self._keepalive_seconds:
                await self._write(envelope({"event": {"keepalive": {}}}))
