"""Runs a command to its end, under a timeout that counts only the time that the host has granted.

Whatever the workload does, even to its own guest, there is a result. Only the platform's failures
are raised, so that a trainer can tell a bad rollout from a lost one.
"""

import asyncio
import contextlib
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv.errors import GuestBroken, GuestError, GuestUnreachable, NotRunning
from agentenv.runtime.endings import Ending, Fault, Reason
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.commands import CommandSpec, ExitStatus, Output
from agentenv.runtime.guest.protocol import Frame
from agentenv.runtime.guest.stall_clock import Stopwatch
from agentenv.runtime.instance import Instance
from agentenv.runtime.service import SandboxService
from agentenv.runtime.telemetry.command_log import BoundedOutput, CommandLog
from agentenv.tasks import cancel

# The exit codes of timeout(1), for a command that it ends and for one that it cannot run.
TIMED_OUT, NOT_RUN = 124, 125

# How much of its own time a guest gets to kill a command, and to send the last of its output.
_KILL_SECONDS = 5
_MIN_WAIT_SECONDS = 0.05


@dataclass(frozen=True)
class FairCommand:
    """What to run, for how long, and how much of each stream to keep."""

    arguments: Sequence[str]
    seconds: float
    max_output_bytes: int
    environment: Mapping[str, str]
    user: str | None = None
    directory: str | None = None


@dataclass(frozen=True)
class RunResult:
    """How a command ended, and what it printed."""

    exit_code: int
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    # Whether a part of either stream is left out, or may be.
    truncated: bool = False
    # What the exit code does not say, such as that the guest ran out of memory or shut down.
    error: str | None = None
    seconds: float = 0
    stalled_seconds: float = 0


def is_workloads_doing(ending: Ending) -> bool:
    """Tell whether a sandbox's end is a result of its rollout, and no error."""
    # A client that has killed a sandbox, and runs a command there, has a bug of its own.
    return ending.fault is Fault.WORKLOAD and ending.reason is not Reason.KILLED


async def wait_fairly(
    sandboxes: SandboxService,
    instance: Instance,
    stopwatch: Stopwatch,
    work: asyncio.Task[Any],
    granted_seconds: float,
) -> bool:
    """Wait until a guest has had so much time by a stopwatch. Tell whether the work ended first."""
    while not work.done():
        left = granted_seconds - stopwatch.granted_seconds
        if left <= 0:
            return False
        await asyncio.wait([work], timeout=max(left, _MIN_WAIT_SECONDS))
        await sandboxes.stalls.sample([instance])
    return True


class _Run:
    """One command in one live sandbox."""

    def __init__(self, sandboxes: SandboxService, instance: Instance, command: FairCommand) -> None:
        self._sandboxes = sandboxes
        self._instance = instance
        self._machine = instance.machine
        self._envd = instance.machine.envd
        self._command = command
        self._stdout = BoundedOutput(command.max_output_bytes)
        self._stderr = BoundedOutput(command.max_output_bytes)
        self._pid: int | None = None
        self._log: CommandLog | None = None
        self._stopwatch = Stopwatch(self._envd.stalls)

    async def _follow(self) -> ExitStatus:
        command, defaults = self._command, self._machine.defaults
        user = command.user or defaults.user
        inherited = await self._machine.environment() | self._instance.sandbox.environment
        spec = CommandSpec(
            command.arguments,
            {**inherited, **command.environment},
            user,
            command.directory or defaults.workdir,
            directory_must_exist=bool(command.directory) or defaults.requires_workdir(user),
        )
        async with commands.start(self._envd, spec) as stream:
            self._pid = stream.pid
            given = {**self._instance.sandbox.spec.environment, **command.environment}
            self._log = CommandLog(self._instance.observer, stream.pid, spec, given)
            event = await stream.next()
            while isinstance(event, Output):
                (self._stdout if event.stream is Frame.STDOUT else self._stderr).add(event.data)
                self._log.add(event)
                stream.acknowledge(stream.position)
                event = await stream.next()
            stream.acknowledge(stream.position)
        return event

    async def _wait(self, work: asyncio.Task[ExitStatus], granted_seconds: float) -> bool:
        return await wait_fairly(
            self._sandboxes, self._instance, self._stopwatch, work, granted_seconds
        )

    async def _send_kill(self) -> None:
        # It may have just ended, and its guest need not answer.
        with contextlib.suppress(GuestError, GuestUnreachable, NotRunning):
            if self._pid is not None:
                await commands.send_signal(self._envd, self._pid, signal.SIGKILL)

    async def _kill(self, following: asyncio.Task[ExitStatus]) -> None:
        killing = asyncio.create_task(self._send_kill())
        try:
            if self._pid is not None:
                await self._wait(following, self._stopwatch.granted_seconds + _KILL_SECONDS)
        finally:
            await cancel(killing, following)

    async def run(self) -> RunResult:
        """Run the command. If the caller is cancelled, the command is killed."""
        try:
            return await self._run()
        finally:
            if self._log:
                self._log.close()

    async def _run(self) -> RunResult:
        await self._sandboxes.wake(self._instance)
        await self._sandboxes.stalls.sample([self._instance])
        self._stopwatch = Stopwatch(self._envd.stalls)
        following = asyncio.create_task(self._follow())
        try:
            is_in_time = await self._wait(following, self._command.seconds)
        finally:
            if not following.done():
                await self._kill(following)
        try:
            status = None if following.cancelled() else following.result()
        except (GuestError, GuestBroken) as error:
            return self._result(None, str(error), timed_out=not is_in_time)
        except NotRunning:
            ending = self._instance.ending
            if not ending or not is_workloads_doing(ending):
                raise
            timed_out = not is_in_time or ending.reason is Reason.EXPIRED
            return self._result(None, f"the sandbox ended: {ending.message}", timed_out=timed_out)
        if status is None:
            return self._result(None, "the guest does not answer", timed_out=True)
        # One that ended by itself while the kill was on its way has its result.
        timed_out = not is_in_time and status.wait_status == signal.SIGKILL
        return self._result(status, str(status) if status.causes else None, timed_out=timed_out)

    def _result(
        self, status: ExitStatus | None, error: str | None, *, timed_out: bool
    ) -> RunResult:
        exit_code = status.shell_code if status else NOT_RUN
        stalled_seconds = self._stopwatch.stall.seconds
        if self._log and (status or timed_out):
            self._log.finish(None if timed_out else status, stalled_seconds)
        if exit_code and not error:
            error = self._machine.disk_limit_cause
        is_cut = bool(status and status.may_lack_output)
        return RunResult(
            exit_code=TIMED_OUT if timed_out else exit_code,
            stdout=self._stdout.text(),
            stderr=self._stderr.text(),
            timed_out=timed_out,
            truncated=is_cut or bool(self._stdout.left_out or self._stderr.left_out),
            error=error,
            seconds=self._stopwatch.seconds,
            stalled_seconds=stalled_seconds,
        )


async def result_after_end(
    sandboxes: SandboxService, sandbox_id: str, error: NotRunning
) -> RunResult:
    """Return the result for a sandbox that its own workload has ended, or else raise `error`."""
    ended = await sandboxes.ending_of(sandbox_id)
    if not ended or not is_workloads_doing(ended.ending):
        raise error
    return RunResult(NOT_RUN, error=f"the sandbox ended: {ended.ending.message}")


async def run(sandboxes: SandboxService, sandbox_id: str, command: FairCommand) -> RunResult:
    """Run a command in a sandbox, and return how it ended."""
    try:
        instance = await sandboxes.instance(sandbox_id, auto_resume=True)
    except NotRunning as error:
        return await result_after_end(sandboxes, sandbox_id, error)
    with instance.serving_request(), instance.machine.envd.stalls.owing_cpu():
        return await _Run(sandboxes, instance, command).run()
