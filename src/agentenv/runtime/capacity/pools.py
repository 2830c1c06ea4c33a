"""Pools of microVMs that are prepared ahead of need, as many as recent bursts have asked for.

There are three kinds, from the least prepared to the most:

- A *spare* is a network, and an empty VMM if the driver can start one. It suits any snapshot.
- A *staged* microVM has a VMM that maps one snapshot's memory. It suits that and its descendants.
- A *warm* microVM has one snapshot's guest, for one key. Where it can, it has run commands.

`kept.py` has the microVMs that sandboxes have left behind, which are better than any of these.
"""

import asyncio
import collections
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from agentenv.background import Tasks
from agentenv.config import CPUS
from agentenv.errors import AenvError, NotFound, ShuttingDown
from agentenv.runtime.booting import while_vm_runs
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.kept import KeptVms
from agentenv.runtime.capacity.rehearsal import IN_DEMAND_AFTER_CREATES, History, rehearse
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest.commands import CommandSpec
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.records import Sandbox, SandboxOptions
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.tasks import cancel_on, gather_all, undone_on_failure

log = logging.getLogger(__name__)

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
    paused: int
    used: int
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
_Key = tuple[str | None, str]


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
        self.kept = KeptVms(runtime, admission)
        # A key is an owner and a snapshot's ID. Staged VMMs have had no guest, and have no owner.
        self._staged: dict[_Key, Pool[MicroVm]] = {}
        self._warm: dict[_Key, Pool[MicroVm]] = {}
        self._histories: dict[_Key, History] = {}
        self._was_used = asyncio.Event()
        self._is_emptying = asyncio.Event()
        self._maintenance = asyncio.Lock()
        self._tasks = Tasks()
        self._is_open = self._is_preloading = False
        self._failed_at = self._filled_at = self._trimmed_at = -math.inf

    def open(self) -> None:
        """Begin to fill the pools."""
        self._is_open = self.kept.is_open = True
        self._tasks.supervise(self._maintain, "filling the pools")
        self._tasks.every(_TRIM_SECONDS, self._trim_kept, "trimming the kept VMMs")

    def history(self, owner: str, source: Manifest, *, is_template: bool) -> History | None:
        """Return an owner's recent use of a snapshot, unless nothing may be run ahead for it."""
        # The extension must hear of a guest before it runs.
        is_allowed = self._settings.high_watermark and not self._runtime.hooks.is_enabled
        if not (is_allowed and source.platform and self._is_open):
            return None
        if (owner, source.id) not in self._histories:
            self._histories[owner, source.id] = History(source, is_template=is_template)
        return self._histories[owner, source.id]

    def take_warm(self, owner: str, history: History, policy: Policy) -> MicroVm | None:
        """Return a stopped guest of the snapshot that this history starts from, if one is ready."""
        key = owner, history.source.id
        if key not in self._warm:
            self._warm[key] = Pool(partial(self._make_warm, history))
        self._note_demand(self._warm[key], policy)
        machine = self._warm[key].take()
        if machine:
            machine.suspend(False)
        return machine

    async def take_staged(
        self, origin: Manifest, options: SandboxOptions, *, refill: bool
    ) -> MicroVm:
        """Return a microVM that is staged on `origin`, staging one now if none is ready.

        Only with `refill` does the request count as demand for more of them.
        """
        if origin.platform:
            pool = self._staged_pool(origin)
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
        if paused.binding.origin and self._is_open and paused.id not in self.kept.paused:
            self._tasks.start(self._prepare_resume(paused), "preparing a resume")

    async def _prepare_resume(self, paused: Sandbox) -> None:
        store, binding = self._runtime.store, paused.binding
        assert binding.origin
        # The sandbox may be killed at any moment, and its snapshots deleted.
        with contextlib.suppress(NotFound):
            pool = self._staged_pool(await store.manifest(binding.origin))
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
            paused=len(self.kept.paused),
            used=len(self.kept.used),
            missing=len(self._vacancies()) + len(self._lessons()) + self._is_preloading,
        )

    async def empty(self) -> None:
        """Forget all demand, and keep only `pool.low_watermark` spares."""
        self._is_emptying.set()
        async with self._maintenance:
            self._is_emptying.clear()
            for pool in self._targets():
                pool.demand.forget()
            while self._histories:
                self._histories.popitem()[1].close()
            await gather_all(self._discard_surplus(), self.kept.empty())

    async def give_way(self) -> bool:
        """Free what the pools hold for lack of memory, and tell whether there was anything."""
        stats = self.stats
        has_vmms = bool(stats.staged or stats.warm or stats.paused or stats.used)
        if has_vmms:
            await self.empty()
        return has_vmms

    async def close(self) -> None:
        """Free all that the pools hold."""
        self._is_open = self.kept.is_open = False
        await self.empty()
        await self._tasks.cancel()
        await self.kept.close()

    def _staged_pool(self, origin: Manifest) -> Pool[MicroVm]:
        if (None, origin.id) not in self._staged:
            self._staged[None, origin.id] = Pool(partial(self._make_staged, origin))
        return self._staged[None, origin.id]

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

    async def _make_warm(self, history: History, policy: Policy) -> MicroVm:
        """Restore a snapshot, let it run with no way out where that does no harm, and stop it."""
        head = history.start
        machine = await MicroVm.start(self._runtime, head, None)
        if machine.can_reload or history.is_template:
            # Only a reload undoes a user's commands. On a busy host they are not worth their time.
            specs = history.commands if machine.can_reload and not self._is_host_busy else []
            async with undone_on_failure(machine.abandon):
                await machine.resume()
                work = while_vm_runs(machine, _warm_up(machine, specs), _WARM_UP_SECONDS)
                await cancel_on(self._is_emptying, work)
                await machine.stop()
        if machine.can_reload:
            machine = await machine.pass_on(AenvError("its rehearsal is over"))
        async with undone_on_failure(machine.abandon):
            if machine.can_reload:
                await machine.end_guest()
                await machine.reload(head)
            await machine.network.apply(SandboxOptions(policy=policy))
        machine.suspend(True)
        return machine

    @property
    def _is_host_busy(self) -> bool:
        return self._runtime.load.runnable_per_cpu() > 1

    def _lessons(self) -> list[tuple[_Key, History]]:
        """List the templates that are due to be preloaded."""
        if not self._admission.has_spare_memory:
            return []
        return [(key, history) for key, history in self._histories.items() if history.has_lesson]

    async def _preload(self) -> bool:
        """Preload one template, and tell whether there was one."""
        lessons = self._lessons()
        if not lessons or self._admission.waiting:
            return False
        key, history = lessons[0]
        earlier = history.start
        self._is_preloading = True
        try:
            await cancel_on(self._is_emptying, history.preload(self._runtime))
        except AenvError as error:
            # Its envd may be too old, or a command may have ended the guest.
            log.info("a template was not preloaded: %s", error)
        finally:
            self._is_preloading = False
        if history.start is not earlier and key in self._warm:
            await gather_all(*(each.abandon() for each in self._warm[key].take_surplus(0)))
        return True

    def _targets(self) -> dict[Pool[Any], int]:
        """Decide how many items each pool is to have."""
        wanted = {pool: pool.demand.peak for pool in (*self._warm.values(), *self._staged.values())}
        for pool in self._warm.values():
            if pool.demand.requests < IN_DEMAND_AFTER_CREATES:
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
                has_more_to_do = await self._preload() or await self._refill()
            if not has_more_to_do:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._was_used.wait(), _TRIM_SECONDS)

    async def _trim_kept(self) -> None:
        await self.kept.trim(self._preloaded_ids())

    def _preloaded_ids(self) -> set[str]:
        return {each.start.id for each in self._histories.values() if each.start is not each.source}

    async def _trim(self) -> None:
        too_old = time.monotonic() - self._settings.demand_secs
        for pool in self._targets():
            pool.demand.forget(too_old)
        # A pool must not keep a deleted template's layers.
        ids = {snapshot_id for _, snapshot_id in (*self._staged, *self._warm, *self._histories)}
        deleted = (
            await self._runtime.store.database.run(records.unreferenced_among, ids) if ids else ids
        )
        for key, history in list(self._histories.items()):
            if key[1] in deleted or history.used_at < too_old:
                self._histories.pop(key).close()
        deleted -= self._preloaded_ids()
        for key, pool in (*self._staged.items(), *self._warm.items()):
            if key[1] in deleted or (key in self._warm and key not in self._histories):
                pool.demand.forget()
        await self._discard_surplus()

    async def _discard_surplus(self) -> None:
        targets = self._targets().items()
        surplus = [item for pool, count in targets for item in pool.take_surplus(count)]
        for pools in (self._staged, self._warm):
            for key in [key for key, pool in pools.items() if not pool.demand.requests]:
                del pools[key]
        cleanup = self._runtime.cleanup
        await gather_all(*(cleanup.insist(item.abandon, "emptying a pool") for item in surplus))

    async def _refill(self) -> bool:
        """Make a few of the missing items, and tell whether to come back at once for more."""
        vacancies = self._vacancies()
        if not vacancies or time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return False
        is_overdue = time.monotonic() > self._filled_at + _MAX_YIELD_SECONDS
        if self._admission.waiting or (self._is_host_busy and not is_overdue):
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


async def _warm_up(machine: MicroVm, specs: Sequence[CommandSpec]) -> None:
    defaults = machine.defaults
    shell = CommandSpec(
        ["/bin/bash", "-l", "-c", "true"], defaults.environment, defaults.user, defaults.workdir
    )
    await rehearse(machine, specs or [shell] * _WARM_UP_COMMANDS)
