"""Takes memory back from sandboxes: first what the idle ones have cached, and then all of it."""

import asyncio
import contextlib
import logging
import time

from agentenv import metrics
from agentenv.background import Tasks
from agentenv.config import CPUS
from agentenv.errors import AenvError, GuestError, GuestUnreachable, NotRunning, Rewound
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.checkpoint import Then, checkpoint
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import usage
from agentenv.runtime.instance import RUNNING, Instance, InstanceTable
from agentenv.runtime.microvm import MicroVm

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.2
# Sooner than this, a sandbox is not idle but between two calls.
_MIN_IDLE_SECONDS = 2
_RETRY_SECONDS = 5
# About this much of a guest's cache is its template's, which is shared and costs nothing.
_KEPT_CACHE_BYTES = 48 << 20
# A fresh emulator translates about half of this for a guest that does nothing.
_KEPT_CODE_BYTES = 12 << 20
# Freed pages that are too scattered for the balloon would move to the fresh VMM, unless zeroed.
_ZEROED_BYTES = 24 << 20
# A guest that has taken this much more since the last look is growing.
_GROWTH_BYTES = 4 << 20


class MemoryReclaimer:
    """Shrinks and hibernates idle sandboxes, and busy ones too when the host is short of memory."""

    def __init__(
        self, runtime: RuntimeContext, instances: InstanceTable, admission: Admission, pools: Pools
    ) -> None:
        self._runtime = runtime
        self._settings = runtime.settings.sandbox
        self._instances = instances
        self._admission = admission
        self._pools = pools
        self._tasks = Tasks()
        # Renewals take CPU time that nobody has asked for.
        self._renewing = asyncio.Semaphore(max(1, CPUS // 4))
        self._swept_at = 0.0
        # The sandboxes that are being hibernated, and those for which that has just failed.
        self._hibernating: set[str] = set()
        self._spared: set[str] = set()
        # Each sandbox's private memory at the last look.
        self._sizes: dict[str, int] = {}

    def start(self) -> None:
        """Begin to watch the host's memory. This also keeps admission's reading of it fresh."""
        self._tasks.every(_INTERVAL_SECONDS, self._look, "measuring and reclaiming memory")

    async def close(self) -> None:
        """Stop reclaiming memory."""
        await self._tasks.cancel()

    async def hibernate(
        self, instance: Instance, why: str, *, is_forced: bool = False, even_if_busy: bool = False
    ) -> None:
        """Take a sandbox's VMM away until its next request. If this raises, the guest runs on.

        If it `is_forced`, the time does not count toward the sandbox's timeout once it wakes.
        """
        idle_since = instance.idle_since

        async def unless_used_meanwhile() -> None:
            was_used = instance.open_requests or instance.idle_since != idle_since
            if instance.state is RUNNING and (even_if_busy or not was_used):
                with metrics.timing("hibernate"):
                    await checkpoint(self._runtime, instance, Then.HIBERNATE, f"hibernated: {why}")
                instance.machine.envd.stalls.freeze("memory", is_owed=is_forced)

        await self._instances.operations.run(instance.id, unless_used_meanwhile)

    async def _look(self) -> None:
        admission = self._admission
        await admission.measure()
        if time.monotonic() >= self._swept_at + self._instances.sweep_seconds:
            self._swept_at = time.monotonic()
            self._reclaim_from_the_idle()
        is_wanted = admission.waiting_for_memory or admission.is_stalled
        is_short = is_wanted or admission.free_bytes < admission.reserve
        if is_short and not await self._pools.give_way():
            await self._make_room()

    def _candidates(self) -> list[Instance]:
        left_alone = self._hibernating | self._spared
        return [each for each in self._instances.running() if each.id not in left_alone]

    def _reclaim_from_the_idle(self) -> None:
        reclaim_after = self._settings.reclaim_after_secs
        if self._admission.shortfall > 0 and reclaim_after:
            reclaim_after = _MIN_IDLE_SECONDS
        for instance in self._candidates():
            hibernate_after = instance.sandbox.spec.options.hibernate_seconds
            if hibernate_after is None:
                hibernate_after = self._settings.hibernate_after_secs
            idle = instance.idle_seconds
            if 0 < hibernate_after <= idle:
                self._begin_hibernation(instance, f"it was idle for {hibernate_after:g} s")
            elif 0 < reclaim_after <= idle and instance.reclaimed_at < instance.idle_since:
                instance.reclaimed_at = time.monotonic()
                self._tasks.start(self._shrink(instance), "reclaiming what a sandbox has cached")

    async def _shrink(self, instance: Instance) -> None:
        """Take back an idle sandbox's file cache, and then its emulator's translated code."""
        idle_since, machine = instance.idle_since, instance.machine

        async def renew_unless_used() -> None:
            is_idle = not instance.open_requests and instance.idle_since == idle_since
            is_same = instance.state is RUNNING and instance.machine is machine
            if is_idle and is_same and not machine.is_stopped and not machine.disk_limit_cause:
                await checkpoint(self._runtime, instance, Then.RENEW)

        def may_renew() -> bool:
            # Under pressure it might get no new VMM, and hibernation is the better way.
            return self._admission.has_spare_memory and machine.can_change_vmm

        has_much_code = await asyncio.to_thread(_translated_bytes, machine) > _KEPT_CODE_BYTES
        await _drop_file_cache(machine, _ZEROED_BYTES if has_much_code and may_renew() else 0)
        if has_much_code:
            async with self._renewing:
                if may_renew():
                    await self._instances.operations.run(instance.id, renew_unless_used)

    async def _make_room(self) -> None:
        """Hibernate sandboxes, the idlest first, until enough memory is on its way back."""
        admission, earlier_sizes = self._admission, self._sizes
        machines = {instance.id: instance.machine for instance in self._instances.live()}
        frozen = self._runtime.store.frozen_processes()

        def measure() -> tuple[dict[str, int], int]:
            sizes = {sandbox_id: machine.private_bytes for sandbox_id, machine in machines.items()}
            return sizes, sum(process.private_bytes() for process in frozen)

        sizes, being_written_out = await asyncio.to_thread(measure)
        self._sizes = sizes
        coming_back = being_written_out + sum(sizes.get(each, 0) for each in self._hibernating)
        # A stall says that memory is short, but not by how much.
        needed = max(admission.shortfall, 1 if admission.is_stalled else 0) - coming_back
        is_urgent = admission.free_bytes < admission.reserve
        is_critical = admission.free_bytes < admission.reserve // 2

        def priority(instance: Instance) -> tuple[float, int]:
            return instance.idle_seconds, sizes.get(instance.id, 0)

        for instance in sorted(self._candidates(), key=priority, reverse=True):
            size = sizes.get(instance.id, 0)
            # What is being written out is not free yet, so meanwhile no guest may take more.
            must_stop = is_critical and size > earlier_sizes.get(instance.id, size) + _GROWTH_BYTES
            may_stop = is_urgent or instance.idle_seconds >= _MIN_IDLE_SECONDS
            if must_stop or (needed > 0 and may_stop):
                why = "the host was short of memory"
                self._begin_hibernation(instance, why, is_forced=True, even_if_busy=is_urgent)
                needed -= size

    def _begin_hibernation(
        self, instance: Instance, why: str, *, is_forced: bool = False, even_if_busy: bool = False
    ) -> None:
        async def hibernate() -> None:
            try:
                await self.hibernate(instance, why, is_forced=is_forced, even_if_busy=even_if_busy)
            except AenvError as error:
                log.warning("sandbox %s was not hibernated: %s", instance.id, error)
                self._spared.add(instance.id)
                loop = asyncio.get_running_loop()
                loop.call_later(_RETRY_SECONDS, self._spared.discard, instance.id)
            finally:
                self._hibernating.remove(instance.id)

        if instance.machine.can_change_vmm:
            self._hibernating.add(instance.id)
            self._tasks.start(hibernate(), f"hibernating sandbox {instance.id}")


def _translated_bytes(machine: MicroVm) -> int:
    is_emulated = machine.platform and machine.platform.accelerator == "tcg"
    return machine.vm.jail.process.generated_code_bytes() if is_emulated and machine.is_alive else 0


async def _drop_file_cache(machine: MicroVm, zeroed_bytes: int) -> None:
    # An old snapshot's envd cannot do it, a guest need not answer, and a sandbox may end.
    with contextlib.suppress(GuestError, GuestUnreachable, NotRunning, Rewound):
        if zeroed_bytes or machine.private_bytes > _KEPT_CACHE_BYTES:
            await usage.reclaim(machine.envd, _KEPT_CACHE_BYTES, zeroed_bytes)
