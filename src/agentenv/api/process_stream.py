"""Sends a command's output to a client, and tells envd what has arrived."""

import asyncio
import base64
import collections
import contextlib
import os
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.types import Scope

from agentenv.api.call import Call
from agentenv.api.errors import DeadlineExceeded
from agentenv.api.peer import Peer, arrival_of, transport_of
from agentenv.api.streams import ServerStream
from agentenv.catalog.schema import now
from agentenv.guest.commands import CommandStream, Ending, Launch, Output
from agentenv.guest.history import Finish, Stall, Start
from agentenv.guest.protocol import Cause, Frame

T = TypeVar("T")

_QUICKEST_POLL_SECONDS = 0.005
_SLOWEST_POLL_SECONDS = 0.25
_LINGER_SECONDS = 5
# Both are shares of a command's timeout.
_STARVED, _LEAD = 0.1, 0.1
_LONGEST_LEAD_SECONDS = 1
_STARVATION_POLL_SECONDS = 0.1
# Of a command, in its sandbox's history.
_MOST_WORDS, _LONGEST_WORD = 16, 2000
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
        launch: Launch | None,
    ) -> None:
        """`launch` is None if another request started the command."""
        super().__init__(call, {"event": {"keepalive": {}}})
        self._opening = opening
        self._launch = launch
        self._stalled_before = call.link.stall - call.visit.stall
        self._seconds = call.timeout_ms / 1000 if launch else 0
        # The SDKs count the timeout too, and once it is up they listen to nothing more.
        lead = min(_LONGEST_LEAD_SECONDS, _LEAD * self._seconds)
        self._last_call = arrival_of(call.request.scope) + self._seconds - lead

    @property
    def _stall(self) -> Stall:
        return self._call.link.stall - self._stalled_before

    @property
    def _is_starved(self) -> bool:
        return self._stall.seconds >= _STARVED * self._seconds > 0

    @property
    def _is_out_of_time(self) -> bool:
        return bool(self._seconds) and time.monotonic() >= self._last_call

    def _timeout(self) -> DeadlineExceeded:
        error = super()._timeout()
        if self._is_starved:
            stalled = f"the host stalled the sandbox for {self._stall}"
            return DeadlineExceeded(f"{error}, and {stalled} [fault: platform]")
        return error

    async def _unless_starved(self, work: Awaitable[T]) -> T:
        """Times out a little early if the host is to blame, while the client can still be told."""
        if not self._seconds:
            return await work

        async def watch() -> None:
            await asyncio.sleep(self._last_call - time.monotonic())
            while True:
                if self._is_starved:
                    return limit.reschedule(0)
                await asyncio.sleep(_STARVATION_POLL_SECONDS)

        watching = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(None) as limit:
                return await work
        except TimeoutError:
            raise self._timeout() from None
        finally:
            watching.cancel()

    def _note_finish(self, pid: int, ending: Ending | None) -> None:
        """Without an `ending`, it has timed out."""
        seconds = self._stall.seconds
        if not ending or Cause.TIMEOUT in ending.causes:
            finish = Finish(pid, now(), "timed_out", None, seconds, self._is_starved)
        elif os.WIFEXITED(ending.wait_status):
            finish = Finish(pid, now(), "exited", os.WEXITSTATUS(ending.wait_status), seconds)
        else:
            finish = Finish(pid, now(), "signalled", None, seconds)
        self._call.link.note_command(finish)

    async def run(self, scope: Scope) -> None:
        if transport_of(scope).is_closing():
            return
        async with contextlib.AsyncExitStack() as stack:
            peer = stack.enter_context(contextlib.closing(Peer(transport_of(scope))))
            stream = await self._unless_starved(stack.enter_async_context(self._opening))
            receipts, ended = _Receipts(stream, peer), False
            if launch := self._launch:
                words = [word[:_LONGEST_WORD] for word in launch.arguments[:_MOST_WORDS]]
                self._call.link.note_command(Start(stream.pid, now(), words, launch.user[:100]))
            await self.send({"event": {"start": {"pid": stream.pid}}})
            try:
                ended = await self._unless_starved(
                    self.attend(self._pump(stream, receipts), receipts.keep_settling())
                )
            finally:
                receipts.settle()
                if not ended and self._is_out_of_time:
                    self._note_finish(stream.pid, None)
            if ended:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(receipts.settle_all(), _LINGER_SECONDS)

    async def _pump(self, stream: CommandStream, receipts: _Receipts) -> None:
        while isinstance(event := await stream.next(), Output):
            parts = _STREAMS[event.stream], base64.b64encode(event.data)
            await self.send(b'{"event":{"data":{"%s":"%s"}}}' % parts)
            receipts.note_sent()
        self._note_finish(stream.pid, event)
        if self._launch and Cause.TIMEOUT in event.causes:
            raise self._timeout()
        await self.send({"event": {"end": end_event(event)}}, is_last=True)
        receipts.note_sent()
