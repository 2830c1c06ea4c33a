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
from agentenv.host.load import HostLoad
from agentenv.host.pressure import MemoryBudget
from agentenv.tasks import ConcurrencyLimiter

# What a fresh VMM soon takes, and how long it may be before a reading shows that.
START_BYTES = 40 << 20
_START_SECONDS = 1
_LEAST_RESERVE = 128 << 20
_POLL_SECONDS = 0.02


class Admission:
    """Memory has two marks. With less than twice the reserve free nothing starts, and with less
    than the reserve, sandboxes are hibernated."""

    def __init__(self, settings: AdmissionSettings, jailer: Jailer, load: HostLoad) -> None:
        self.waiting = 0
        self.starting = 0
        self.waiting_for_memory = 0
        self.reserve = 0
        self.is_stalled = False
        self._settings, self._jailer = settings, jailer
        self._load = load
        self._free = 0
        self._admitted: collections.deque[float] = collections.deque()
        # A sandbox that is running has its own line, as it must not wait behind new ones.
        self._lines = {False: asyncio.Lock(), True: asyncio.Lock()}
        self._turns = ConcurrencyLimiter()
        self._is_closed = False

    def _reserve_of(self, room: MemoryBudget) -> int:
        if self._settings.reserve_mib is not None:
            return self._settings.reserve_mib << 20
        return max(_LEAST_RESERVE, room.total_bytes // 20)

    async def measure(self) -> None:
        limit = (self._settings.memory_limit_mib or 0) << 20
        processes = self._jailer.processes() if limit else []

        def read() -> tuple[list[MemoryBudget], float]:
            rooms = self._load.memory_budgets()
            if limit:
                rooms.append(
                    MemoryBudget(limit, limit - sum(each.private_bytes() for each in processes))
                )
            return rooms, self._load.memory_stall_percent()

        rooms, stall = await asyncio.to_thread(read)
        room = min(rooms, key=lambda each: each.free_bytes - 2 * self._reserve_of(each))
        self._free, self.reserve = room.free_bytes, self._reserve_of(room)
        self.is_stalled = stall > self._settings.memory_stall_percent

    @property
    def free_bytes(self) -> int:
        while self._admitted and self._admitted[0] < time.monotonic() - _START_SECONDS:
            self._admitted.popleft()
        return self._free - START_BYTES * len(self._admitted)

    @property
    def shortfall(self) -> int:
        """How much memory must be freed before another can start."""
        return 2 * self.reserve + START_BYTES - self.free_bytes

    @property
    def has_spare_memory(self) -> bool:
        return self.shortfall <= -self.reserve and not self.is_stalled

    def _lack_of_memory(self, is_waking: bool) -> str | None:
        if self.shortfall > (self.reserve if is_waking else 0):
            return f"only {max(0, self.free_bytes) >> 20} MiB of memory are free"
        return "it is stalling for memory" if self.is_stalled and not is_waking else None

    async def _wait_for_room(self, is_waking: bool) -> None:
        while not self._is_closed:
            lack = self._lack_of_memory(is_waking)
            is_busy = self._load.runnable_per_cpu() > self._settings.runnable_per_cpu
            if not lack and (is_waking or not is_busy):
                return
            self.waiting_for_memory += bool(lack)
            try:
                await asyncio.sleep(_POLL_SECONDS)
            finally:
                self.waiting_for_memory -= bool(lack)
        raise ShuttingDown("the server is shutting down")

    def _refusal(self, is_waking: bool) -> TooManyRequests:
        cause = self._lack_of_memory(is_waking) or "its CPUs are overloaded"
        return TooManyRequests(
            f"the node has had no room for {self._settings.queue_secs:g} s: {cause};"
            " try again later, or pause or kill some sandboxes"
        )

    @contextlib.asynccontextmanager
    async def one(self, *, is_waking: bool = False) -> AsyncIterator[None]:
        """In the order of arrival. The body starts one VMM."""
        if self.waiting >= self._settings.queue_length and not is_waking:
            raise TooManyRequests(f"{self.waiting} sandboxes are waiting to start; try again later")
        async with contextlib.AsyncExitStack() as turn:
            self.waiting += 1
            try:
                with metrics.timing("queue"):
                    async with asyncio.timeout(self._settings.queue_secs), self._lines[is_waking]:
                        await turn.enter_async_context(self._turns.slot())
                        await self._wait_for_room(is_waking)
            except TimeoutError:
                raise self._refusal(is_waking) from None
            finally:
                self.waiting -= 1
            self._admitted.append(time.monotonic())
            self.starting += 1
            try:
                yield
            finally:
                self.starting -= 1

    def close(self) -> None:
        self._is_closed = True
