"""Gathers what a running sandbox has to tell: its console, refusals, commands and use of itself."""

import asyncio
import collections
import contextlib
from dataclasses import dataclass

from sqlalchemy import Connection

from agentenv.errors import AenvError
from agentenv.runtime.guest.history import CommandFinished, CommandStarted
from agentenv.runtime.guest.usage import Usage, measure
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.scripts import printable
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import now
from agentenv.tasks import gather_all

_MOST_SAMPLES = 720
_FRESH_MICROSECONDS = 10**6
_ANSWER_SECONDS = 10
_FIRST_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class Sample:
    time: int
    # Of all its CPUs, since the sample before.
    cpu_percent: float
    usage: Usage


class Observer:
    def __init__(self, database: Database, sandbox_id: str, machine: MicroVm) -> None:
        self.samples: collections.deque[Sample] = collections.deque(maxlen=_MOST_SAMPLES)
        self._database, self._sandbox_id, self._machine = database, sandbox_id, machine
        self._counted: object = None
        self._sampling = asyncio.Lock()
        self._notes = collections.deque[CommandStarted | CommandFinished](
            maxlen=2 * journal.MAX_COMMANDS
        )
        machine.envd.note_command = self._notes.append

    async def record_commands(self) -> None:
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        with contextlib.suppress(AenvError):
            if notes:
                await self._database.run(journal.add_commands, self._sandbox_id, notes)

    async def _record_console(self) -> None:
        # A VMM whose disk is stalled may not answer.
        with contextlib.suppress(AenvError, TimeoutError):
            news = (await asyncio.wait_for(self._machine.read_console(), 2)).splitlines()
            if lines := list(filter(None, map(printable, news))):
                source = journal.CONSOLE
                await self._database.run(journal.note, self._sandbox_id, *lines, source=source)

    async def _record_refusals(self) -> None:
        def record(db: Connection) -> None:
            journal.count_refusals(db, self._sandbox_id, counted)

        with contextlib.suppress(AenvError):
            counted = await self._machine.network.refusals()
            if any(counted.values()) and counted != self._counted:
                await self._database.run(record)
                self._counted = counted

    async def record(self) -> None:
        """It never fails, and needs nothing of the guest."""
        await gather_all(self._record_console(), self._record_refusals(), self.record_commands())

    async def sample(self) -> None:
        """A guest that hibernates, or does not answer, gets none."""
        async with self._sampling:
            if not self._machine.is_sound:
                return
            if self.samples and now() < self.samples[-1].time + _FRESH_MICROSECONDS:
                return
            with contextlib.suppress(AenvError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    envd, time = self._machine.envd, now()
                    before = self.samples[-1].usage if self.samples else await measure(envd)
                    await asyncio.sleep(0 if self.samples else _FIRST_INTERVAL_SECONDS)
                    usage = await measure(envd)
                busy, ticks = (
                    usage.busy_ticks - before.busy_ticks,
                    usage.all_ticks - before.all_ticks,
                )
                self.samples.append(
                    Sample(time, max(0, min(100, 100 * busy / max(1, ticks))), usage)
                )

    async def keep_observing(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            if self._machine.is_sound:
                await gather_all(self.record(), self.sample())
