"""Starts microVMs, from the furthest stage that has been prepared: warm, staged, or a berth."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from agentenv.background import Tasks
from agentenv.config import CPUS
from agentenv.errors import AenvError, GuestUnreachable, ShuttingDown
from agentenv.host import pressure
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import commands
from agentenv.runtime.microvm import MicroVm, choose_origin
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.records import Sandbox, SandboxOptions
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.tasks import cancel_on, gather_all, undone_on_failure

log = logging.getLogger(__name__)

# A template with this many creates in the time that demand is remembered.
WARM_AFTER_CREATES = 3
# The second runs on what the first has left behind, as later ones will.
_WARM_UPS = 2
_WARM_UP_SECONDS = 120
_TICK_SECONDS = 1
# So that a refill does not compete with the start that it is to replace.
_DELAY_SECONDS = 0.1
# Other programs may keep the host busy for good.
_LONGEST_YIELD_SECONDS = 3
_RETRY_SECONDS = 10


@dataclass(frozen=True)
class PoolStats:
    berths: int
    staged: int
    warm: int
    # How many of all three are yet to be made.
    missing: int


async def _warm_up(machine: MicroVm) -> None:
    context = machine.defaults.environment, machine.defaults.user, machine.defaults.workdir
    launch = commands.CommandSpec(["/bin/bash", "-l", "-c", "true"], *context)
    try:
        async with asyncio.timeout(_WARM_UP_SECONDS):
            for _ in range(_WARM_UPS):
                await commands.run(machine.envd, launch)
    except TimeoutError:
        raise GuestUnreachable("the guest did not finish a short command") from None


class Pools:
    def __init__(self, runtime: RuntimeContext, admission: Admission) -> None:
        self._runtime, self._admission, self._settings = runtime, admission, runtime.settings.pool
        self._berths = Pool(self._make_berth, self._settings.demand_secs)
        # Both by the snapshot that they have mapped.
        self._staged: dict[str, Pool[MicroVm]] = {}
        self._warm: dict[str, Pool[MicroVm]] = {}
        self._was_used = asyncio.Event()
        self._tending = asyncio.Lock()
        self._tasks = Tasks()
        self._is_open = False
        self._is_emptying = asyncio.Event()
        self._failed_at = self._filled_at = -math.inf

    def open(self) -> None:
        self._is_open = True
        self._tasks.start(self._tend_forever(), "pools")

    async def start(self, sandbox: Sandbox, *, may_be_warm: bool, users: int) -> MicroVm:
        """Stopped, and with its way out. `users` are starting from this head together."""
        options, head = (
            sandbox.spec.options,
            await self._runtime.store.manifest(sandbox.binding.head),
        )
        self._runtime.driver_for(head.platform)
        origin = await choose_origin(self._runtime, head, sandbox.binding.origin, users)
        machine = None
        if may_be_warm and head.platform:
            machine = (warm := self._shelf(head, is_warm=True)).take()
            self._note(warm, options.policy)
        if machine:
            machine.vm.jail.process.set_suspended("pooled", False)
        else:
            machine = await self._take_staged(origin, options, is_noted=may_be_warm)
            async with undone_on_failure(machine.abandon):
                await machine.load(head)
        async with undone_on_failure(machine.abandon):
            await machine.network.apply(options)
        machine.envd.resume_from(sandbox.received)
        return machine

    def expect(self, sandbox: Sandbox) -> None:
        """For one that has been paused, and will likely be resumed."""
        store, binding = self._runtime.store, sandbox.binding

        async def work(origin: str) -> None:
            with contextlib.suppress(AenvError):
                manifest = await store.manifest(origin)
                if not (shelf := self._shelf(manifest, is_warm=False)).peak:
                    self._note(shelf, sandbox.spec.options.policy)
                # A view that nobody uses is kept for a while, but not across a drain.
                await store.wait_for_writeback(await store.manifest(binding.head))
                (await store.views.open(binding.head, Role.MEMORY)).close()

        if binding.origin and self._is_open:
            self._tasks.start(work(binding.origin), "preparing a resume")

    def _note(self, shelf: Pool[Any], policy: Policy) -> None:
        shelf.note_demand(policy)
        self._was_used.set()

    def _shelf(self, manifest: Manifest, *, is_warm: bool) -> Pool[MicroVm]:
        shelves, make = (
            (self._warm, self._make_warm) if is_warm else (self._staged, self._make_staged)
        )
        if manifest.id not in shelves:
            shelves[manifest.id] = Pool(
                functools.partial(make, manifest), self._settings.demand_secs
            )
        return shelves[manifest.id]

    async def _take_staged(
        self, origin: Manifest, options: SandboxOptions, *, is_noted: bool
    ) -> MicroVm:
        if origin.platform:
            machine = (shelf := self._shelf(origin, is_warm=False)).take()
            if not is_noted:
                self._note(shelf, options.policy)
            if machine:
                return machine
        berth = None
        if self._runtime.driver_for(origin.platform) is self._runtime.drivers.default:
            berth = self._berths.take()
            self._note(self._berths, options.policy)
        return await self._stage(berth or await self._runtime.networks.create(), origin, options)

    async def _stage(
        self, berth: SandboxNetwork, origin: Manifest, options: SandboxOptions
    ) -> MicroVm:
        machine = MicroVm(self._runtime, berth, origin)
        async with undone_on_failure(machine.abandon):
            await gather_all(machine.stage(origin), berth.apply(options))
        return machine

    async def _make_berth(self, policy: Policy) -> SandboxNetwork:
        network = await self._runtime.networks.create()
        async with undone_on_failure(network.abandon):
            await network.apply(SandboxOptions(policy=policy))
            network.empty = await self._runtime.drivers.default.start_empty(network.slot)
        return network

    async def _make_staged(self, origin: Manifest, policy: Policy) -> MicroVm:
        return await self._stage(
            await self._runtime.networks.create(), origin, SandboxOptions(policy=policy)
        )

    async def _make_warm(self, template: Manifest, policy: Policy) -> MicroVm:
        """It runs with no way out, and then waits stopped, so the template's programs go no further
        and use no CPU."""
        machine = await MicroVm.start(self._runtime, template)
        async with undone_on_failure(machine.abandon):
            await machine.vm.resume()
            await cancel_on(self._is_emptying, _warm_up(machine))
            await machine.vm.stop()
            await machine.network.apply(SandboxOptions(policy=policy))
        # A stopped single-threaded emulator goes on waking for the guest's next timer, which never
        # comes nearer.
        machine.vm.jail.process.set_suspended("pooled", True)
        return machine

    def _plan(self) -> dict[Pool[Any], int]:
        """How many each shelf is to have. The busiest are served first, and then all in turn."""
        asked = [(s, s.peak * (s.requests >= WARM_AFTER_CREATES)) for s in self._warm.values()]
        asked += [(shelf, shelf.peak) for shelf in self._staged.values()]
        asked.sort(key=lambda pair: -pair[0].requests)
        most, plan = self._settings.high_watermark, dict.fromkeys([s for s, _ in asked], 0)
        if not self._is_open or self._admission.shortfall > 0:
            return plan | {self._berths: 0}
        turns = (shelf for turn in range(most) for shelf, count in asked if count > turn)
        for _, shelf in zip(range(most), turns, strict=False):
            plan[shelf] += 1
        return {
            self._berths: max(self._settings.low_watermark, min(most, self._berths.peak)),
            **plan,
        }

    def _lacking(self) -> list[Pool[Any]]:
        """Each as often as it lacks one, and none if there is no memory to spare."""
        plan = self._plan() if self._admission.has_spare_memory else {}
        return [shelf for shelf, count in plan.items() for _ in range(count - len(shelf.ready))]

    @property
    def stats(self) -> PoolStats:
        staged, warm = (
            sum(len(s.ready) for s in each.values()) for each in (self._staged, self._warm)
        )
        return PoolStats(len(self._berths.ready), staged, warm, len(self._lacking()))

    async def _trim(self) -> None:
        self._berths.forget_demand()
        if ids := [*self._staged, *self._warm]:
            # Or a pool would keep a deleted template's layers.
            gone = await self._runtime.store.database.run(records.unreferenced_among, ids)
            for snapshot_id, shelf in (*self._staged.items(), *self._warm.items()):
                shelf.forget_demand(math.inf if snapshot_id in gone else None)
        await self._discard_surplus()

    async def _discard_surplus(self) -> None:
        surplus = [item for s, count in self._plan().items() for item in s.take_surplus(count)]
        for shelves in (self._staged, self._warm):
            for snapshot_id in [key for key, shelf in shelves.items() if not shelf.requests]:
                del shelves[snapshot_id]
        await gather_all(*(item.abandon() for item in surplus))

    async def _refill(self) -> bool:
        """Some of it, with memory and CPUs that nobody else wants. False if that was all."""
        if not (lacking := self._lacking()) or time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return False
        is_overdue = time.monotonic() > self._filled_at + _LONGEST_YIELD_SECONDS
        if self._admission.waiting or (pressure.runnable_per_cpu() > 1 and not is_overdue):
            await asyncio.sleep(_DELAY_SECONDS)
            return True

        async def add(shelf: Pool[Any]) -> None:
            shelf.ready.append(await shelf.make(shelf.policy))
            self._filled_at = time.monotonic()

        lacking.sort(key=lambda shelf: len(shelf.ready))
        shelves = lacking[: max(1, CPUS // 2)]
        try:
            await gather_all(*map(add, shelves))
        except ShuttingDown:
            return False
        except AenvError as error:
            log.warning("cannot prepare a VMM ahead of need: %s", error)
            self._failed_at = time.monotonic()
            for shelf in shelves:
                shelf.forget_demand(math.inf)
            return False
        return True

    async def _tend_forever(self) -> None:
        trimmed_at = -math.inf
        while True:
            if self._was_used.is_set():
                self._was_used.clear()
                await asyncio.sleep(_DELAY_SECONDS)
            async with self._tending:
                if time.monotonic() >= trimmed_at + _TICK_SECONDS:
                    trimmed_at = time.monotonic()
                    with contextlib.suppress(AenvError):
                        await self._trim()
                is_unfinished = await self._refill()
            if not is_unfinished:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._was_used.wait(), _TICK_SECONDS)

    async def empty(self) -> None:
        """Forgets all demand, and leaves only `pool.low_watermark` berths."""
        self._is_emptying.set()
        async with self._tending:
            self._is_emptying.clear()
            for shelf in self._plan():
                shelf.forget_demand(math.inf)
            await self._discard_surplus()

    async def close(self) -> None:
        self._is_open = False
        await self.empty()
        await self._tasks.cancel()


# Requests this close together are one burst.
_BURST_SECONDS = 1


class Item(Protocol):
    @property
    def is_sound(self) -> bool: ...

    async def abandon(self) -> None: ...


T = TypeVar("T", bound=Item)


class Pool(Generic[T]):
    def __init__(self, make: Callable[[Policy], Awaitable[T]], seconds: float) -> None:
        """It remembers demand for that many `seconds`."""
        self.make = make
        self.ready: collections.deque[T] = collections.deque()
        # The latest that was asked for. The next is likely the same.
        self.policy = Policy()
        self._seconds = seconds
        self._asked: collections.deque[float] = collections.deque()
        self._burst: collections.deque[float] = collections.deque()
        # When each burst was, and its size. Sizes fall from the left, where the largest is.
        self._peaks: collections.deque[tuple[float, int]] = collections.deque()

    def note_demand(self, policy: Policy) -> None:
        now, self.policy = time.monotonic(), policy
        self._asked.append(now)
        self._burst.append(now)
        while self._burst[0] < now - _BURST_SECONDS:
            self._burst.popleft()
        while self._peaks and self._peaks[-1][1] <= len(self._burst):
            self._peaks.pop()
        self._peaks.append((now, len(self._burst)))

    def forget_demand(self, before: float | None = None) -> None:
        before = time.monotonic() - self._seconds if before is None else before
        for times in (self._asked, self._burst):
            while times and times[0] <= before:
                times.popleft()
        while self._peaks and self._peaks[0][0] <= before:
            self._peaks.popleft()

    @property
    def requests(self) -> int:
        return len(self._asked)

    @property
    def peak(self) -> int:
        return self._peaks[0][1] if self._peaks else 0

    def take(self) -> T | None:
        item = next((each for each in self.ready if each.is_sound), None)
        if item:
            self.ready.remove(item)
        return item

    def take_surplus(self, wanted: int) -> list[T]:
        kept = [each for each in self.ready if each.is_sound][:wanted]
        surplus = [each for each in self.ready if each not in kept]
        self.ready = collections.deque(kept)
        return surplus
