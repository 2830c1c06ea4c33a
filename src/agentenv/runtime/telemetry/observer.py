"""Gathers what a running guest has to tell: its console, refusals, commands and resource use."""

import asyncio
import collections
import contextlib
from dataclasses import dataclass

from agentenv.errors import GuestError, GuestUnreachable, NotRunning, Rewound, VmmError
from agentenv.runtime.guest.usage import Usage, measure
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.scripts import printable
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import now
from agentenv.tasks import gather_all, logging_failure

_MAX_SAMPLES = 720
_FRESH_MICROSECONDS = 10**6
_CONSOLE_SECONDS = 2
_SAMPLE_SECONDS = 10
_FIRST_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class Sample:
    """A guest's use of its resources at one time."""

    time: int
    # The share of all its CPUs that was busy since the previous sample.
    cpu_percent: float
    usage: Usage


class Observer:
    """Records one microVM's telemetry in the catalog, and keeps its latest samples."""

    def __init__(self, database: Database, sandbox_id: str, machine: MicroVm) -> None:
        self.samples: collections.deque[Sample] = collections.deque(maxlen=_MAX_SAMPLES)
        self._database = database
        self._sandbox_id = sandbox_id
        self._machine = machine
        self._recorded_refusals: object = None
        self._sampling = asyncio.Lock()

    async def observe(self) -> None:
        """Record and sample a guest that has a VMM."""
        if self._machine.is_alive:
            await gather_all(self.record(), self.sample())

    async def record(self) -> None:
        """Save what is new of the console, refusals and commands. A failure is only logged."""
        await gather_all(self._record_console(), self._record_refusals(), self.record_commands())

    async def record_commands(self) -> None:
        """Save the starts and ends of commands since the last call. A failure is only logged."""
        if events := self._machine.envd.take_command_events():
            with logging_failure("recording a sandbox's commands"):
                await self._database.run(journal.add_commands, self._sandbox_id, events)

    async def _record_console(self) -> None:
        # The VMM may have died, and one whose disk is stalled may not answer.
        with logging_failure("recording a console"), contextlib.suppress(VmmError, TimeoutError):
            text = await asyncio.wait_for(self._machine.read_console(), _CONSOLE_SECONDS)
            if lines := [line for line in map(printable, text.splitlines()) if line]:
                await self._database.run(
                    journal.note, self._sandbox_id, *lines, source=journal.CONSOLE
                )

    async def _record_refusals(self) -> None:
        with logging_failure("recording a sandbox's refused connections"):
            refusals = await self._machine.network.refusals()
            if any(refusals.values()) and refusals != self._recorded_refusals:
                await self._database.run(journal.count_refusals, self._sandbox_id, refusals)
                self._recorded_refusals = refusals

    async def sample(self) -> None:
        """Add a sample, unless the latest is fresh, or the guest hibernates or does not answer."""
        async with self._sampling:
            is_fresh = self.samples and now() < self.samples[-1].time + _FRESH_MICROSECONDS
            if is_fresh or not self._machine.is_alive:
                return
            silence = GuestError, GuestUnreachable, NotRunning, Rewound, TimeoutError
            with contextlib.suppress(*silence):
                async with asyncio.timeout(_SAMPLE_SECONDS):
                    self.samples.append(await self._measure())

    async def _measure(self) -> Sample:
        envd, time = self._machine.envd, now()
        if self.samples:
            before = self.samples[-1].usage
        else:
            before = await measure(envd)
            await asyncio.sleep(_FIRST_INTERVAL_SECONDS)
        usage = await measure(envd)
        busy_ticks = usage.busy_ticks - before.busy_ticks
        all_ticks = max(1, usage.all_ticks - before.all_ticks)
        return Sample(time, max(0, min(100, 100 * busy_ticks / all_ticks)), usage)
