"""Sends a command's output to a client, and tells envd what has arrived."""

import asyncio
import base64
import contextlib
import os
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.types import Scope

from agentenv.runtime.guest.client import CommandFinished, CommandStarted, Stall
from agentenv.runtime.guest.commands import CommandSpec, CommandStream, ExitStatus, Output
from agentenv.runtime.guest.protocol import Cause, Frame
from agentenv.server.envd.acks import LINGER_SECONDS, AckTracker, ClientProgress, RelayedClient
from agentenv.server.envd.call import Call
from agentenv.server.envd.streams import ServerStream
from agentenv.server.http.connection import (
    ClientConnection,
    arrival_time,
    transport_of,
    wait_for_disconnect,
)
from agentenv.server.http.errors import DeadlineExceeded
from agentenv.storage.catalog.schema import now

T = TypeVar("T")

# The host is blamed for a timeout if it stalled the sandbox for this share of it.
_STARVED_SHARE = 0.1
# Such a timeout is reported early by this share, while the client still listens.
_LEAD_SHARE = 0.1
_MAX_LEAD_SECONDS = 1
_STARVATION_POLL_SECONDS = 0.1
# How much of a command line its sandbox's history keeps.
_MAX_WORDS = 16
_MAX_WORD_LENGTH = 2000
_STREAMS = {Frame.STDOUT: b"stdout", Frame.STDERR: b"stderr", Frame.TERMINAL: b"pty"}


def end_event(exit_status: ExitStatus) -> dict[str, Any]:
    """Describe a command's end as E2B's protocol does."""
    exited = os.WIFEXITED(exit_status.wait_status)
    code = os.WEXITSTATUS(exit_status.wait_status) if exited else -1
    event = {"exitCode": code, "exited": exited, "status": exit_status.status}
    return event | ({"error": str(exit_status)} if code else {})


class ProcessStream(ServerStream):
    """The stream of one command's output. If it ends early, the command runs on."""

    def __init__(
        self,
        call: Call,
        opening: contextlib.AbstractAsyncContextManager[CommandStream],
        spec: CommandSpec | None,
    ) -> None:
        """`spec` is None if another request started the command."""
        super().__init__(call, {"event": {"keepalive": {}}})
        self._opening = opening
        self._spec = spec
        self._seconds = call.timeout_ms / 1000 if spec else 0
        # The SDKs count the timeout too, and once it is up they listen to nothing more.
        lead = min(_MAX_LEAD_SECONDS, _LEAD_SHARE * self._seconds)
        self._report_by = arrival_time(call.request.scope) + self._seconds - lead

    @property
    def _stall(self) -> Stall:
        return self._call.envd.stall - self._call.earlier_stall

    @property
    def _is_starved(self) -> bool:
        return self._stall.seconds >= _STARVED_SHARE * self._seconds > 0

    @property
    def _is_out_of_time(self) -> bool:
        return bool(self._seconds) and time.monotonic() >= self._report_by

    def _timeout(self) -> DeadlineExceeded:
        error = super()._timeout()
        if self._is_starved:
            stalled = f"the host stalled the sandbox for {self._stall}"
            return DeadlineExceeded(f"{error}, and {stalled} [fault: platform]")
        return error

    async def _unless_starved(self, work: Awaitable[T]) -> T:
        """Await `work`, but time out a little early if the host is to blame.

        At the real timeout the client would no longer listen to whose fault it was.
        """
        if not self._seconds:
            return await work

        async def watch() -> None:
            await asyncio.sleep(self._report_by - time.monotonic())
            while not self._is_starved:  # noqa: ASYNC110 (stalls are sampled, so there is no event)
                await asyncio.sleep(_STARVATION_POLL_SECONDS)
            limit.reschedule(0)

        watching = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(None) as limit:
                return await work
        except TimeoutError:
            raise self._timeout() from None
        finally:
            watching.cancel()

    def _note_finish(self, pid: int, exit_status: ExitStatus | None) -> None:
        """Record the command's end in its sandbox's history. No status means a timeout."""
        seconds = self._stall.seconds
        if not exit_status or Cause.TIMEOUT in exit_status.causes:
            finish = CommandFinished(pid, now(), "timed_out", None, seconds, self._is_starved)
        elif os.WIFEXITED(exit_status.wait_status):
            code = os.WEXITSTATUS(exit_status.wait_status)
            finish = CommandFinished(pid, now(), "exited", code, seconds)
        else:
            finish = CommandFinished(pid, now(), "signalled", None, seconds)
        self._call.envd.note_command(finish)

    async def run(self, scope: Scope) -> None:
        """Send the command's pid, output and end, and then wait for the client to have them."""
        if transport_of(scope).is_closing():
            return
        async with contextlib.AsyncExitStack() as stack:
            client: ClientProgress
            if self._call.is_relayed:
                client = relayed = RelayedClient(self._receive, lambda: self._written)
                self._receive = relayed.receive
            else:
                client = direct = ClientConnection(transport_of(scope))
                stack.callback(direct.close)
            stream = await self._unless_starved(stack.enter_async_context(self._opening))
            acks = AckTracker(client, stream.acknowledge)
            ended = False
            if spec := self._spec:
                words = [word[:_MAX_WORD_LENGTH] for word in spec.arguments[:_MAX_WORDS]]
                started = CommandStarted(stream.pid, now(), words, spec.user[:100])
                self._call.envd.note_command(started)
            await self.send({"event": {"start": {"pid": stream.pid}}})
            try:
                ended = await self._unless_starved(
                    self.run_while_connected(self._pump(stream, acks), acks.poll_forever())
                )
            finally:
                acks.poll()
                if not ended and self._is_out_of_time:
                    self._note_finish(stream.pid, None)
            if ended:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        if self._call.is_relayed:
                            await wait_for_disconnect(self._receive)
                        else:
                            await acks.wait_for_all()
                acks.poll()

    async def _pump(self, stream: CommandStream, acks: AckTracker) -> None:
        event = await stream.next()
        while isinstance(event, Output):
            parts = _STREAMS[event.stream], base64.b64encode(event.data)
            await self.send(b'{"event":{"data":{"%s":"%s"}}}' % parts)
            acks.note_sent(stream.position)
            event = await stream.next()
        self._note_finish(stream.pid, event)
        if self._spec and Cause.TIMEOUT in event.causes:
            raise self._timeout()
        await self.send({"event": {"end": end_event(event)}}, is_last=True)
        acks.note_sent(stream.position)
