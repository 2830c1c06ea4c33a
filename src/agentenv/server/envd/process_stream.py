"""Sends a command's output to a client, and tells envd what has arrived."""

import asyncio
import base64
import contextlib
import os
import time
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from starlette.types import Scope

from agentenv.runtime.endings import Fault
from agentenv.runtime.guest.commands import (
    CommandSpec,
    CommandStream,
    ExitStatus,
    Output,
)
from agentenv.runtime.guest.protocol import Cause, Frame
from agentenv.runtime.telemetry.command_log import CommandLog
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

T = TypeVar("T")

# Load may have caused a timeout if the host stalled the sandbox for this share of it, or kept it
# frozen for this smaller share. Nobody can know, so its fault is unknown.
_STARVED_SHARE = 0.1
_BRIEFLY_FROZEN_SHARE = 0.02
# The platform is to blame if it kept the sandbox frozen for this share. Sharing CPUs never counts,
# because any workload can make its node busy.
_FROZEN_SHARE = 0.5
# Such timeouts are reported early by this share, while the client still listens.
_LEAD_SHARE = 0.02
_MAX_LEAD_SECONDS = 0.25
# A client's timer began before its request arrived. One that hangs up this early has timed out.
_HANG_UP_SHARE = 0.1
_MAX_HANG_UP_SECONDS = 1
_STARVATION_POLL_SECONDS = 0.1
_STREAMS = {Frame.STDOUT: b"stdout", Frame.STDERR: b"stderr", Frame.TERMINAL: b"pty"}


def end_event(exit_status: ExitStatus) -> dict[str, Any]:
    """Describe a command's end as E2B's protocol does."""
    exited = os.WIFEXITED(exit_status.wait_status)
    code = os.WEXITSTATUS(exit_status.wait_status) if exited else -1
    event = {"exitCode": code, "exited": exited, "status": exit_status.status}
    return event | ({"error": str(exit_status)} if code or exit_status.may_lack_output else {})


class ProcessStream(ServerStream):
    """The stream of one command's output. If it ends early, the command runs on."""

    def __init__(
        self,
        call: Call,
        opening: contextlib.AbstractAsyncContextManager[CommandStream],
        spec: CommandSpec | None,
        variables: Mapping[str, str],
    ) -> None:
        """`spec` is None if another request started the command. `variables` are this request's."""
        super().__init__(call, {"event": {"keepalive": {}}})
        self._opening = opening
        self._spec = spec
        self._variables = {**call.sandbox.spec.environment, **variables}
        self._seconds = call.timeout_ms / 1000 if spec else 0
        self._expires_at = arrival_time(call.request.scope) + self._seconds

    @property
    def _is_starved(self) -> bool:
        stall = self._call.stopwatch.stall
        is_slowed = stall.seconds >= _STARVED_SHARE * self._seconds
        was_stopped = stall.frozen_seconds >= _BRIEFLY_FROZEN_SHARE * self._seconds
        return self._seconds > 0 and (is_slowed or was_stopped)

    @property
    def _is_frozen(self) -> bool:
        return self._call.stopwatch.stall.frozen_seconds >= _FROZEN_SHARE * self._seconds > 0

    @property
    def _is_out_of_time(self) -> bool:
        margin = min(_MAX_HANG_UP_SECONDS, _HANG_UP_SHARE * self._seconds)
        return bool(self._seconds) and time.monotonic() >= self._expires_at - margin

    def _timeout(self) -> DeadlineExceeded:
        error = super()._timeout()
        if not self._is_starved:
            return error
        stalled = f"the host stalled the sandbox for {self._call.stopwatch.stall}"
        fault = "platform" if self._is_frozen else "unknown"
        return DeadlineExceeded(f"{error}, and {stalled} [fault: {fault}]")

    async def _unless_starved(self, work: Awaitable[T]) -> T:
        """Await `work`, but time out a moment early if the host has stalled the sandbox.

        The SDKs count the timeout too, and at its end they no longer listen to the figures.
        """
        if not self._seconds:
            return await work

        async def watch() -> None:
            lead = min(_MAX_LEAD_SECONDS, _LEAD_SHARE * self._seconds)
            await asyncio.sleep(self._expires_at - lead - time.monotonic())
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

    def _note_finish(self, log: CommandLog, exit_status: ExitStatus | None) -> None:
        """Record the command's end in its sandbox's transcript. No status means a timeout."""
        fault = Fault.PLATFORM if self._is_frozen else None if self._is_starved else Fault.WORKLOAD
        log.finish(exit_status, self._call.stopwatch.stall.seconds, fault)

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
            log = CommandLog(self._call.observer, stream.pid, self._spec, self._variables)
            stack.callback(log.close)
            await self.send({"event": {"start": {"pid": stream.pid}}})
            try:
                ended = await self._unless_starved(
                    self.run_while_connected(self._pump(stream, acks, log), acks.poll_forever())
                )
            finally:
                acks.poll()
                if not ended and self._is_out_of_time:
                    self._note_finish(log, None)
            if ended:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        if self._call.is_relayed:
                            await wait_for_disconnect(self._receive)
                        else:
                            await acks.wait_for_all()
                acks.poll()

    async def _pump(self, stream: CommandStream, acks: AckTracker, log: CommandLog) -> None:
        event = await stream.next()
        while isinstance(event, Output):
            log.add(event)
            parts = _STREAMS[event.stream], base64.b64encode(event.data)
            await self.send(b'{"event":{"data":{"%s":"%s"}}}' % parts)
            acks.note_sent(stream.position)
            event = await stream.next()
        self._note_finish(log, event)
        if self._spec and Cause.TIMEOUT in event.causes:
            raise self._timeout()
        await self.send({"event": {"end": end_event(event)}}, is_last=True)
        acks.note_sent(stream.position)
