"""Gathers what a running guest has to tell: its console, connections, steps and resource use."""

import asyncio
import collections
import contextlib
from dataclasses import dataclass

from agentenv.background import Tasks
from agentenv.errors import GuestError, GuestUnreachable, NotRunning, Rewound, VmmError
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest.usage import Usage, measure
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.records import Sandbox
from agentenv.runtime.scripts import printable
from agentenv.runtime.telemetry import journal
from agentenv.runtime.telemetry.transcript import Kind, Step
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

    def __init__(
        self, runtime: RuntimeContext, sandbox: Sandbox, machine: MicroVm, tasks: Tasks
    ) -> None:
        self.samples: collections.deque[Sample] = collections.deque(maxlen=_MAX_SAMPLES)
        # How much of each stream of a command the transcript keeps.
        self.output_bytes = runtime.settings.transcript.output_kib << 10
        self._database = runtime.store.database
        self._recorder = runtime.recorder
        self._sandbox_id, self._owner = sandbox.id, sandbox.spec.owner
        self._tasks = tasks
        self._machine = machine
        self._recorded_counts: object = None
        self._is_counting = False
        self._sampling = asyncio.Lock()

    async def observe(self) -> None:
        """Record and sample a guest that has a VMM."""
        if self._machine.is_alive:
            await gather_all(self.record(), self.sample())

    def note(self, kind: Kind, **facts: object) -> None:
        """Add a step to the sandbox's transcript."""
        self._recorder.add(self._sandbox_id, self._owner, Step(kind, facts))

    async def record(self) -> None:
        """Save what is new of the console and the connections. A failure is only logged."""
        await gather_all(self._record_console(), self._record_connections())

    def record_connections_soon(self) -> None:
        """Begin to save the connections that did not work, unless that is under way."""
        if not self._is_counting and self._machine.is_alive:
            self._is_counting = True
            counting = self._tasks.start(self._record_connections(), "counting connections")
            counting.add_done_callback(lambda _: setattr(self, "_is_counting", False))

    async def _record_console(self) -> None:
        # The VMM may have died, and one whose disk is stalled may not answer.
        with logging_failure("recording a console"), contextlib.suppress(VmmError, TimeoutError):
            text = await asyncio.wait_for(self._machine.read_console(), _CONSOLE_SECONDS)
            if lines := [line for line in map(printable, text.splitlines()) if line]:
                await self._database.run(
                    journal.note, self._sandbox_id, *lines, source=journal.CONSOLE
                )

    async def _record_connections(self) -> None:
        with logging_failure("recording a sandbox's refused and failed connections"):
            counters = await self._machine.network.counts()
            if any(each.counts for each in counters) and counters != self._recorded_counts:
                sandbox = self._sandbox_id, self._owner
                await self._database.run(journal.count_connections, *sandbox, counters)
                self._recorded_counts = counters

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
