"""Starts microVMs, from the furthest stage that has been prepared: warm, staged, or a berth."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from agentenv.config import CPUS
from agentenv.errors import AenvError, GuestUnreachable, ShuttingDown
from agentenv.guest import commands
from agentenv.host import pressure
from agentenv.host.tasks import Tasks, gather_all, undone_on_failure, unless
from agentenv.network.policy import Policy
from agentenv.sandboxes.admission import Admission
from agentenv.sandboxes.berth import Berth
from agentenv.sandboxes.host import Host
from agentenv.sandboxes.microvm import MicroVm, choose_origin
from agentenv.sandboxes.options import Options
from agentenv.sandboxes.records import Sandbox
from agentenv.sandboxes.shelves import Shelf
from agentenv.snapshots import records
from agentenv.snapshots.manifest import Manifest, Role

log = logging.getLogger(__name__)

# A template with this many creates in the time that demand is remembered.
BUSY = 3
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
class Stock:
    berths: int
    staged: int
    warm: int
    # How many of all three are yet to be made.
    missing: int


async def _warm_up(machine: MicroVm) -> None:
    context = machine.defaults.environment, machine.defaults.user, machine.defaults.workdir
    launch = commands.Launch(["/bin/bash", "-l", "-c", "true"], *context)
    try:
        async with asyncio.timeout(_WARM_UP_SECONDS):
            for _ in range(_WARM_UPS):
                await commands.run(machine.link, launch)
    except TimeoutError:
        raise GuestUnreachable("the guest did not finish a short command") from None


class Pools:
    def __init__(self, host: Host, admission: Admission) -> None:
        self._host, self._admission, self._settings = host, admission, host.settings.pool
        self._berths = Shelf(self._make_berth, self._settings.demand_secs)
        # Both by the snapshot that they have mapped.
        self._staged: dict[str, Shelf[MicroVm]] = {}
        self._warm: dict[str, Shelf[MicroVm]] = {}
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
            await self._host.store.manifest(sandbox.placement.head),
        )
        self._host.driver_for(head.platform)
        origin = await choose_origin(self._host, head, sandbox.placement.origin, users)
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
            await machine.berth.connect(options)
        machine.link.resume_from(sandbox.received)
        return machine

    def expect(self, sandbox: Sandbox) -> None:
        """For one that has been paused, and will likely be resumed."""
        store, placement = self._host.store, sandbox.placement

        async def work(origin: str) -> None:
            with contextlib.suppress(AenvError):
                manifest = await store.manifest(origin)
                if not (shelf := self._shelf(manifest, is_warm=False)).peak:
                    self._note(shelf, sandbox.spec.options.policy)
                # A view that nobody uses is kept for a while, but not across a drain.
                await store.until_settled(await store.manifest(placement.head))
                (await store.views.open(placement.head, Role.MEMORY)).close()

        if placement.origin and self._is_open:
            self._tasks.start(work(placement.origin), "preparing a resume")

    def _note(self, shelf: Shelf[Any], policy: Policy) -> None:
        shelf.note_demand(policy)
        self._was_used.set()

    def _shelf(self, manifest: Manifest, *, is_warm: bool) -> Shelf[MicroVm]:
        shelves, make = (
            (self._warm, self._make_warm) if is_warm else (self._staged, self._make_staged)
        )
        if manifest.id not in shelves:
            shelves[manifest.id] = Shelf(
                functools.partial(make, manifest), self._settings.demand_secs
            )
        return shelves[manifest.id]

    async def _take_staged(self, origin: Manifest, options: Options, *, is_noted: bool) -> MicroVm:
        if origin.platform:
            machine = (shelf := self._shelf(origin, is_warm=False)).take()
            if not is_noted:
                self._note(shelf, options.policy)
            if machine:
                return machine
        berth = None
        if self._host.driver_for(origin.platform) is self._host.drivers.default:
            berth = self._berths.take()
            self._note(self._berths, options.policy)
        return await self._stage(berth or await Berth.create(self._host), origin, options)

    async def _stage(self, berth: Berth, origin: Manifest, options: Options) -> MicroVm:
        machine = MicroVm(self._host, berth, origin)
        async with undone_on_failure(machine.abandon):
            await gather_all(machine.stage(origin), berth.connect(options))
        return machine

    async def _make_berth(self, policy: Policy) -> Berth:
        return await Berth.prepare(self._host, self._host.drivers.default, policy)

    async def _make_staged(self, origin: Manifest, policy: Policy) -> MicroVm:
        return await self._stage(await Berth.create(self._host), origin, Options(policy=policy))

    async def _make_warm(self, template: Manifest, policy: Policy) -> MicroVm:
        """It runs with no way out, and then waits stopped, so the template's programs go no further
        and use no CPU."""
        machine = await MicroVm.start(self._host, template)
        async with undone_on_failure(machine.abandon):
            await machine.vm.proceed()
            await unless(self._is_emptying, _warm_up(machine))
            await machine.vm.stop()
            await machine.berth.connect(Options(policy=policy))
        # A stopped single-threaded emulator goes on waking for the guest's next timer, which never
        # comes nearer.
        machine.vm.jail.process.set_suspended("pooled", True)
        return machine

    def _plan(self) -> dict[Shelf[Any], int]:
        """How many each shelf is to have. The busiest are served first, and then all in turn."""
        asked = [(s, s.peak * (s.requests >= BUSY)) for s in self._warm.values()]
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

    def _lacking(self) -> list[Shelf[Any]]:
        """Each as often as it lacks one, and none if there is no memory to spare."""
        plan = self._plan() if self._admission.has_spare_memory else {}
        return [shelf for shelf, count in plan.items() for _ in range(count - len(shelf.ready))]

    @property
    def stock(self) -> Stock:
        staged, warm = (
            sum(len(s.ready) for s in each.values()) for each in (self._staged, self._warm)
        )
        return Stock(len(self._berths.ready), staged, warm, len(self._lacking()))

    async def _trim(self) -> None:
        self._berths.forget_demand()
        if ids := [*self._staged, *self._warm]:
            # Or a pool would keep a deleted template's layers.
            gone = await self._host.store.database.run(records.unreferenced_among, ids)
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

        async def add(shelf: Shelf[Any]) -> None:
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
