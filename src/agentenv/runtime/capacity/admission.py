"""Lets sandboxes start while the host really has room. The others queue, and in the end get 429."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator

from agentenv import metrics
from agentenv.config import AdmissionSettings
from agentenv.errors import ShuttingDown, TooManyRequests
from agentenv.host.jail import Jailer
from agentenv.host.pressure import HostLoad, MemoryBudget
from agentenv.tasks import ConcurrencyLimiter

# What a fresh VMM soon takes, and how long it may be before a reading of the memory shows that.
START_BYTES = 40 << 20
_START_SECONDS = 1
_MIN_RESERVE_BYTES = 128 << 20
_POLL_SECONDS = 0.02


class Admission:
    """The queue of sandboxes that are to start, and the reading of the host that lets them.

    Memory has two marks. With less than twice the reserve free, nothing new starts. With less than
    the reserve free, sandboxes are hibernated.
    """

    def __init__(self, settings: AdmissionSettings, jailer: Jailer, load: HostLoad) -> None:
        # How many starts are in the queue, how many of those lack memory, and how many are past it.
        self.waiting = 0
        self.waiting_for_memory = 0
        self.starting = 0
        self.reserve = 0
        # Whether the host's processes are being held up for lack of memory.
        self.is_stalled = False
        self._settings = settings
        self._jailer = jailer
        self._load = load
        self._measured_free_bytes = 0
        self._admission_times: collections.deque[float] = collections.deque()
        # A sandbox that clients see as running must not wait behind new ones.
        self._start_queue = asyncio.Lock()
        self._wake_queue = asyncio.Lock()
        self._limiter = ConcurrencyLimiter()
        self._is_closed = False

    def _reserve_of(self, budget: MemoryBudget) -> int:
        if self._settings.reserve_mib is not None:
            return self._settings.reserve_mib << 20
        return max(_MIN_RESERVE_BYTES, budget.total_bytes // 20)

    async def measure(self) -> None:
        """Read how much memory is free under the tightest limit, the host's or the settings'."""
        limit = (self._settings.memory_limit_mib or 0) << 20
        processes = self._jailer.processes() if limit else []

        def read() -> tuple[list[MemoryBudget], float]:
            budgets = self._load.memory_budgets()
            if limit:
                used = sum(process.private_bytes() for process in processes)
                budgets.append(MemoryBudget(limit, limit - used))
            return budgets, self._load.memory_stall_percent()

        budgets, stall_percent = await asyncio.to_thread(read)
        tightest = min(budgets, key=lambda each: each.free_bytes - 2 * self._reserve_of(each))
        self._measured_free_bytes = tightest.free_bytes
        self.reserve = self._reserve_of(tightest)
        self.is_stalled = stall_percent > self._settings.memory_stall_percent

    @property
    def free_bytes(self) -> int:
        """The free memory, less what the latest starts are about to take."""
        times = self._admission_times
        while times and times[0] < time.monotonic() - _START_SECONDS:
            times.popleft()
        return self._measured_free_bytes - START_BYTES * len(times)

    @property
    def shortfall(self) -> int:
        """How much memory must be freed before another sandbox can start."""
        return 2 * self.reserve + START_BYTES - self.free_bytes

    @property
    def has_spare_memory(self) -> bool:
        """Whether there is so much memory that the pools may take some."""
        return self.shortfall <= -self.reserve and not self.is_stalled

    def _memory_problem(self, is_waking: bool) -> str | None:
        if self.shortfall > (self.reserve if is_waking else 0):
            return f"only {max(0, self.free_bytes) >> 20} MiB of memory are free"
        if self.is_stalled and not is_waking:
            return "it is stalling for memory"
        return None

    async def _wait_for_room(self, is_waking: bool) -> None:
        while not self._is_closed:
            if self._memory_problem(is_waking):
                self.waiting_for_memory += 1
                try:
                    await asyncio.sleep(_POLL_SECONDS)
                finally:
                    self.waiting_for_memory -= 1
            elif not is_waking and self._load.runnable_per_cpu() > self._settings.runnable_per_cpu:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                return
        raise ShuttingDown("the server is shutting down")

    def _refusal(self, is_waking: bool) -> TooManyRequests:
        cause = self._memory_problem(is_waking) or "its CPUs are overloaded"
        return TooManyRequests(
            f"the node has had no room for {self._settings.queue_secs:g} s: {cause};"
            " try again later, or pause or kill some sandboxes"
        )

    @contextlib.asynccontextmanager
    async def slot(self, *, is_waking: bool = False) -> AsyncIterator[None]:
        """Wait, in the order of arrival, until the host has room for the body to start one VMM."""
        if self.waiting >= self._settings.queue_length and not is_waking:
            raise TooManyRequests(f"{self.waiting} sandboxes are waiting to start; try again later")
        queue = self._wake_queue if is_waking else self._start_queue
        async with contextlib.AsyncExitStack() as held:
            self.waiting += 1
            try:
                with metrics.timing("queue"):
                    async with asyncio.timeout(self._settings.queue_secs), queue:
                        await held.enter_async_context(self._limiter.slot())
                        await self._wait_for_room(is_waking)
            except TimeoutError:
                raise self._refusal(is_waking) from None
            finally:
                self.waiting -= 1
            self._admission_times.append(time.monotonic())
            self.starting += 1
            try:
                yield
            finally:
                self.starting -= 1

    def close(self) -> None:
        """Refuse the starts that wait, and all later ones."""
        self._is_closed = True
