"""Sends a command's output to a client, and tells envd what has arrived."""

import asyncio
import base64
import contextlib
import os
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.types import Scope

from agentenv.runtime.guest.commands import CommandSpec, CommandStream, ExitStatus, Output
from agentenv.runtime.guest.history import CommandFinished, CommandStarted, Stall
from agentenv.runtime.guest.protocol import Cause, Frame
from agentenv.server.envd.acks import LINGER_SECONDS, AckTracker, Progress, Relayed
from agentenv.server.envd.call import Call
from agentenv.server.envd.streams import ServerStream
from agentenv.server.http.connection import (
    ClientConnection,
    arrival_of,
    disconnection,
    transport_of,
)
from agentenv.server.http.errors import DeadlineExceeded
from agentenv.storage.catalog.schema import now

T = TypeVar("T")

# Both are shares of a command's timeout.
_STARVED, _LEAD = 0.1, 0.1
_LONGEST_LEAD_SECONDS = 1
_STARVATION_POLL_SECONDS = 0.1
# Of a command, in its sandbox's history.
_MOST_WORDS, _LONGEST_WORD = 16, 2000
_STREAMS = {Frame.STDOUT: b"stdout", Frame.STDERR: b"stderr", Frame.TERMINAL: b"pty"}


def end_event(ending: ExitStatus) -> dict[str, Any]:
    exited = os.WIFEXITED(ending.wait_status)
    code = os.WEXITSTATUS(ending.wait_status) if exited else -1
    event = {"exitCode": code, "exited": exited, "status": ending.status}
    return event | ({"error": str(ending)} if code else {})


class ProcessStream(ServerStream):
    """Ending it leaves the command running."""

    def __init__(
        self,
        call: Call,
        opening: contextlib.AbstractAsyncContextManager[CommandStream],
        launch: CommandSpec | None,
    ) -> None:
        """`launch` is None if another request started the command."""
        super().__init__(call, {"event": {"keepalive": {}}})
        self._opening = opening
        self._launch = launch
        self._stalled_before = call.envd.stall - call.visit.stall
        self._seconds = call.timeout_ms / 1000 if launch else 0
        # The SDKs count the timeout too, and once it is up they listen to nothing more.
        lead = min(_LONGEST_LEAD_SECONDS, _LEAD * self._seconds)
        self._last_call = arrival_of(call.request.scope) + self._seconds - lead

    @property
    def _stall(self) -> Stall:
        return self._call.envd.stall - self._stalled_before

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

    def _note_finish(self, pid: int, ending: ExitStatus | None) -> None:
        """Without an `ending`, it has timed out."""
        seconds = self._stall.seconds
        if not ending or Cause.TIMEOUT in ending.causes:
            finish = CommandFinished(pid, now(), "timed_out", None, seconds, self._is_starved)
        elif os.WIFEXITED(ending.wait_status):
            finish = CommandFinished(
                pid, now(), "exited", os.WEXITSTATUS(ending.wait_status), seconds
            )
        else:
            finish = CommandFinished(pid, now(), "signalled", None, seconds)
        self._call.envd.note_command(finish)

    async def run(self, scope: Scope) -> None:
        if transport_of(scope).is_closing():
            return
        async with contextlib.AsyncExitStack() as stack:
            client: Progress
            if self._call.is_relayed:
                client = relayed = Relayed(self._receive, lambda: self._written)
                self._receive = relayed.receive
            else:
                client = stack.enter_context(
                    contextlib.closing(ClientConnection(transport_of(scope)))
                )
            stream = await self._unless_starved(stack.enter_async_context(self._opening))
            receipts, ended = AckTracker(client, stream.acknowledge), False
            if launch := self._launch:
                words = [word[:_LONGEST_WORD] for word in launch.arguments[:_MOST_WORDS]]
                self._call.envd.note_command(
                    CommandStarted(stream.pid, now(), words, launch.user[:100])
                )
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
                    async with asyncio.timeout(LINGER_SECONDS):
                        if self._call.is_relayed:
                            await disconnection(self._receive)
                        else:
                            await receipts.settle_all()
                receipts.settle()

    async def _pump(self, stream: CommandStream, receipts: AckTracker) -> None:
        while isinstance(event := await stream.next(), Output):
            parts = _STREAMS[event.stream], base64.b64encode(event.data)
            await self.send(b'{"event":{"data":{"%s":"%s"}}}' % parts)
            receipts.note_sent(stream.position)
        self._note_finish(stream.pid, event)
        if self._launch and Cause.TIMEOUT in event.causes:
            raise self._timeout()
        await self.send({"event": {"end": end_event(event)}}, is_last=True)
        receipts.note_sent(stream.position)
