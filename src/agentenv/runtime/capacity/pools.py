"""Pools of microVMs that are prepared ahead of need, as many as recent bursts have asked for.

There are three kinds, from the least prepared to the most:

- A *spare* is a network, and an empty VMM if the driver can start one. It suits any snapshot.
- A *staged* microVM has a VMM that maps one snapshot's memory. It suits that and its descendants.
- A *warm* microVM is a template's guest that has already run a command, and waits stopped.
"""

import asyncio
import collections
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from agentenv.background import Tasks
from agentenv.config import CPUS
from agentenv.errors import AenvError, GuestUnreachable, NotFound, ShuttingDown
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import commands
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.records import Sandbox, SandboxOptions
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.tasks import cancel_on, gather_all, undone_on_failure

log = logging.getLogger(__name__)

# A template gets warm microVMs once it has had this many creates within `pool.demand_secs`.
WARM_AFTER_CREATES = 3
# Requests this close together are one burst.
_BURST_SECONDS = 1
# The second command runs on what the first has left behind, as later ones will.
_WARM_UP_COMMANDS = 2
_WARM_UP_SECONDS = 120
_TRIM_SECONDS = 1
# A refill waits this long, so that it does not compete with the start that it is to replace.
_REFILL_DELAY_SECONDS = 0.1
# Other programs may keep the host busy for good, so a refill gives way to them only this long.
_MAX_YIELD_SECONDS = 3
_RETRY_SECONDS = 10


@dataclass(frozen=True)
class PoolStats:
    """How many of each kind are ready, and how many are yet to be made. `berths` are spares."""

    berths: int
    staged: int
    warm: int
    missing: int


@dataclass
class _Spare:
    """A network, and perhaps a VMM in it that has no guest yet."""

    network: SandboxNetwork
    empty_vm: Vm | None = None

    @property
    def is_alive(self) -> bool:
        """Whether the spare can still be used."""
        return not (self.empty_vm and self.empty_vm.jail.process.exited.is_set())

    async def abandon(self) -> None:
        """Free the network and the VMM."""
        try:
            if self.empty_vm:
                await self.empty_vm.kill()
        finally:
            await self.network.close()


class Demand:
    """Remembers the requests for one pool, and the largest recent burst of them."""

    def __init__(self) -> None:
        self._times: collections.deque[float] = collections.deque()
        self._burst: collections.deque[float] = collections.deque()
        # When each burst was, and its size. Sizes fall from the left, where the largest is.
        self._peaks: collections.deque[tuple[float, int]] = collections.deque()

    def note(self, now: float) -> None:
        """Count one request."""
        self._times.append(now)
        self._burst.append(now)
        while self._burst[0] < now - _BURST_SECONDS:
            self._burst.popleft()
        while self._peaks and self._peaks[-1][1] <= len(self._burst):
            self._peaks.pop()
        self._peaks.append((now, len(self._burst)))

    def forget(self, until: float = math.inf) -> None:
        """Forget the requests up to this time."""
        for times in (self._times, self._burst):
            while times and times[0] <= until:
                times.popleft()
        while self._peaks and self._peaks[0][0] <= until:
            self._peaks.popleft()

    @property
    def requests(self) -> int:
        """How many requests are remembered."""
        return len(self._times)

    @property
    def peak(self) -> int:
        """The size of the largest burst that is remembered."""
        return self._peaks[0][1] if self._peaks else 0


T = TypeVar("T", _Spare, MicroVm)


class Pool(Generic[T]):
    """The ready items of one kind for one snapshot, and the demand for them."""

    def __init__(self, make: Callable[[Policy], Awaitable[T]]) -> None:
        self.ready: list[T] = []
        self.demand = Demand()
        # The network policy of the latest request. The next one likely has the same.
        self.policy = Policy()
        self._make: Callable[[Policy], Awaitable[T]] = make

    async def add(self) -> None:
        """Make one more item."""
        item = await self._make(self.policy)
        self.ready.append(item)

    def take(self) -> T | None:
        """Remove and return the oldest item that is still alive."""
        for item in self.ready:
            if item.is_alive:
                self.ready.remove(item)
                return item
        return None

    def take_surplus(self, wanted: int) -> list[T]:
        """Remove and return the dead items, and those beyond `wanted`."""
        kept = [item for item in self.ready if item.is_alive][:wanted]
        surplus = [item for item in self.ready if item not in kept]
        self.ready = kept
        return surplus


class Pools:
    """A node's pools. They are filled only with memory and CPU time that nobody else wants."""

    def __init__(self, runtime: RuntimeContext, admission: Admission) -> None:
        self._runtime = runtime
        self._admission = admission
        self._settings = runtime.settings.pool
        self._spares = Pool(self._make_spare)
        # Both are keyed by the snapshot that their VMMs map.
        self._staged: dict[str, Pool[MicroVm]] = {}
        self._warm: dict[str, Pool[MicroVm]] = {}
        self._was_used = asyncio.Event()
        self._is_emptying = asyncio.Event()
        self._maintenance = asyncio.Lock()
        self._tasks = Tasks()
        self._is_open = False
        self._failed_at = self._filled_at = self._trimmed_at = -math.inf

    def open(self) -> None:
        """Begin to fill the pools."""
        self._is_open = True
        self._tasks.supervise(self._maintain, "filling the pools")

    def take_warm(self, template: Manifest, policy: Policy) -> MicroVm | None:
        """Return a stopped guest of this template, if one is ready."""
        if not template.platform:
            return None
        pool = self._pool(self._warm, self._make_warm, template)
        self._note_demand(pool, policy)
        machine = pool.take()
        if machine:
            machine.vm.jail.process.set_suspended("pooled", False)
        return machine

    async def take_staged(
        self, origin: Manifest, options: SandboxOptions, *, refill: bool
    ) -> MicroVm:
        """Return a microVM that is staged on `origin`, staging one now if none is ready.

        Only with `refill` does the request count as demand for more of them.
        """
        if origin.platform:
            pool = self._pool(self._staged, self._make_staged, origin)
            if refill:
                self._note_demand(pool, options.policy)
            if machine := pool.take():
                return machine
        spare = None
        if self._runtime.driver_for(origin.platform) is self._runtime.drivers.default:
            self._note_demand(self._spares, options.policy)
            spare = self._spares.take()
        spare = spare or _Spare(await self._runtime.networks.create())
        return await self._stage(spare, origin, options)

    def expect_resume(self, paused: Sandbox) -> None:
        """Get ready for the resume of a sandbox that has just been paused."""
        if paused.binding.origin and self._is_open:
            self._tasks.start(self._prepare_resume(paused), "preparing a resume")

    async def _prepare_resume(self, paused: Sandbox) -> None:
        store, binding = self._runtime.store, paused.binding
        assert binding.origin
        # The sandbox may be killed at any moment, and its snapshots deleted.
        with contextlib.suppress(NotFound):
            pool = self._pool(self._staged, self._make_staged, await store.manifest(binding.origin))
            if not pool.demand.peak:
                self._note_demand(pool, paused.spec.options.policy)
            # A view that nobody uses is kept for a while, but not across its layers' writeback.
            await store.wait_for_writeback(await store.manifest(binding.head))
            view = await store.views.open(binding.head, Role.MEMORY)
            view.close()

    @property
    def stats(self) -> PoolStats:
        """What the pools hold."""
        return PoolStats(
            berths=len(self._spares.ready),
            staged=sum(len(pool.ready) for pool in self._staged.values()),
            warm=sum(len(pool.ready) for pool in self._warm.values()),
            missing=len(self._vacancies()),
        )

    async def empty(self) -> None:
        """Forget all demand, and keep only `pool.low_watermark` spares."""
        self._is_emptying.set()
        async with self._maintenance:
            self._is_emptying.clear()
            for pool in self._targets():
                pool.demand.forget()
            await self._discard_surplus()

    async def close(self) -> None:
        """Free all that the pools hold."""
        self._is_open = False
        await self.empty()
        await self._tasks.cancel()

    @staticmethod
    def _pool(
        pools: dict[str, Pool[MicroVm]],
        make: Callable[[Manifest, Policy], Awaitable[MicroVm]],
        manifest: Manifest,
    ) -> Pool[MicroVm]:
        if manifest.id not in pools:
            pools[manifest.id] = Pool(partial(make, manifest))
        return pools[manifest.id]

    def _note_demand(self, pool: Pool[Any], policy: Policy) -> None:
        pool.demand.note(time.monotonic())
        pool.policy = policy
        self._was_used.set()

    async def _stage(self, spare: _Spare, origin: Manifest, options: SandboxOptions) -> MicroVm:
        machine = MicroVm(self._runtime, spare.network, origin)
        async with undone_on_failure(machine.abandon):
            await gather_all(machine.stage(origin, spare.empty_vm), spare.network.apply(options))
        return machine

    async def _make_spare(self, policy: Policy) -> _Spare:
        spare = _Spare(await self._runtime.networks.create())
        async with undone_on_failure(spare.abandon):
            await spare.network.apply(SandboxOptions(policy=policy))
            spare.empty_vm = await self._runtime.drivers.default.start_empty(spare.network.slot)
        return spare

    async def _make_staged(self, origin: Manifest, policy: Policy) -> MicroVm:
        spare = _Spare(await self._runtime.networks.create())
        return await self._stage(spare, origin, SandboxOptions(policy=policy))

    async def _make_warm(self, template: Manifest, policy: Policy) -> MicroVm:
        """Run a template's guest briefly, with no way out, and leave it stopped."""
        machine = await MicroVm.start(self._runtime, template, None)
        async with undone_on_failure(machine.abandon):
            await machine.resume()
            await cancel_on(self._is_emptying, _warm_up(machine))
            await machine.stop()
            await machine.network.apply(SandboxOptions(policy=policy))
        # A stopped single-threaded emulator would go on waking for the guest's next timer.
        machine.vm.jail.process.set_suspended("pooled", True)
        return machine

    def _targets(self) -> dict[Pool[Any], int]:
        """Decide how many items each pool is to have."""
        wanted = {pool: pool.demand.peak for pool in (*self._warm.values(), *self._staged.values())}
        for pool in self._warm.values():
            if pool.demand.requests < WARM_AFTER_CREATES:
                wanted[pool] = 0
        busiest_first = sorted(wanted, key=lambda pool: -pool.demand.requests)
        targets: dict[Pool[Any], int] = dict.fromkeys([self._spares, *busiest_first], 0)
        if not self._is_open or self._admission.shortfall > 0:
            return targets
        limit = self._settings.high_watermark
        targets[self._spares] = max(
            self._settings.low_watermark, min(limit, self._spares.demand.peak)
        )
        # The VMMs are dealt out one at a time, so that every pool gets one before any gets two.
        dealt = (pool for turn in range(limit) for pool in busiest_first if wanted[pool] > turn)
        for pool in itertools.islice(dealt, limit):
            targets[pool] += 1
        return targets

    def _vacancies(self) -> list[Pool[Any]]:
        """List each pool once for each item that it lacks, if there is memory to spare."""
        if not self._admission.has_spare_memory:
            return []
        targets = self._targets().items()
        return [pool for pool, count in targets for _ in range(count - len(pool.ready))]

    async def _maintain(self) -> None:
        while True:
            if self._was_used.is_set():
                self._was_used.clear()
                await asyncio.sleep(_REFILL_DELAY_SECONDS)
            async with self._maintenance:
                if time.monotonic() >= self._trimmed_at + _TRIM_SECONDS:
                    self._trimmed_at = time.monotonic()
                    await self._trim()
                has_more_to_do = await self._refill()
            if not has_more_to_do:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._was_used.wait(), _TRIM_SECONDS)

    async def _trim(self) -> None:
        for pool in self._targets():
            pool.demand.forget(time.monotonic() - self._settings.demand_secs)
        pools = [*self._staged.items(), *self._warm.items()]
        if pools:
            # A pool must not keep a deleted template's layers.
            ids = [snapshot_id for snapshot_id, _ in pools]
            deleted = await self._runtime.store.database.run(records.unreferenced_among, ids)
            for snapshot_id, pool in pools:
                if snapshot_id in deleted:
                    pool.demand.forget()
        await self._discard_surplus()

    async def _discard_surplus(self) -> None:
        targets = self._targets().items()
        surplus = [item for pool, count in targets for item in pool.take_surplus(count)]
        for pools in (self._staged, self._warm):
            for snapshot_id in [key for key, pool in pools.items() if not pool.demand.requests]:
                del pools[snapshot_id]
        cleanup = self._runtime.cleanup
        await gather_all(*(cleanup.insist(item.abandon, "emptying a pool") for item in surplus))

    async def _refill(self) -> bool:
        """Make a few of the missing items, and tell whether to come back at once for more."""
        vacancies = self._vacancies()
        if not vacancies or time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return False
        is_overdue = time.monotonic() > self._filled_at + _MAX_YIELD_SECONDS
        if self._admission.waiting or (
            self._runtime.load.runnable_per_cpu() > 1 and not is_overdue
        ):
            await asyncio.sleep(_REFILL_DELAY_SECONDS)
            return True
        emptiest = sorted(vacancies, key=lambda pool: len(pool.ready))[: max(1, CPUS // 2)]
        try:
            await gather_all(*(pool.add() for pool in emptiest))
        except ShuttingDown:
            return False
        except AenvError as error:
            log.warning("cannot prepare a VMM ahead of need: %s", error)
            self._failed_at = time.monotonic()
            for pool in emptiest:
                pool.demand.forget()
            return False
        self._filled_at = time.monotonic()
        return True


async def _warm_up(machine: MicroVm) -> None:
    defaults = machine.defaults
    command = commands.CommandSpec(
        ["/bin/bash", "-l", "-c", "true"], defaults.environment, defaults.user, defaults.workdir
    )
    try:
        async with asyncio.timeout(_WARM_UP_SECONDS):
            for _ in range(_WARM_UP_COMMANDS):
                await commands.run(machine.envd, command)
    except TimeoutError:
        raise GuestUnreachable("the guest did not finish a short command") from None
