"""What the node does to sandboxes unasked: at their deadlines, and when something fails."""

import asyncio
import contextlib
import logging
import re
import signal
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

from agentenv import logs
from agentenv.background import RetryQueue, Tasks
from agentenv.errors import NotRunning, StorageFull, TooManyRequests, Unhealthy, VmmError
from agentenv.runtime import endings, records
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.checkpoint import Then, pause
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending
from agentenv.runtime.instance import RESTORING, RUNNING, Instance, InstanceTable
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.ownership import Ownership
from agentenv.runtime.restore import Restorer
from agentenv.runtime.telemetry import journal
from agentenv.runtime.vmm.interface import StopReason, Vm
from agentenv.storage.catalog.schema import now
from agentenv.tasks import cancel, gather_all, log_failure

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = re.compile(r"Kernel panic[^\n]*(Out of memory|deadlocked on memory)")
# A VMM's statuses after a signal from outside, or a failed read of its memory's file. QEMU exits
# with 0 on SIGTERM. Firecracker has statuses of its own for SIGBUS and SIGHUP.
_ENDED_BY_THE_HOST = {0, 149, 156} | {
    -number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGBUS)
}
_PANIC_CHARACTERS = 6000
_DISK_CHECK_SECONDS = 2
_PRUNE_SECONDS = 10
_MAX_SAMPLES_PER_SECOND = 50
_MIN_POSTPONEMENT_SECONDS = 0.5
_MAX_OVERTIME_SECONDS = 3600


class Supervisor:
    """Watches a node's sandboxes, and acts on each under its lock, as a client's request does."""

    def __init__(
        self,
        runtime: RuntimeContext,
        instances: InstanceTable,
        ownership: Ownership,
        restorer: Restorer,
        pools: Pools,
    ) -> None:
        self._runtime = runtime
        self._database = runtime.store.database
        self._blockd = runtime.store.layers.blockd
        self._instances = instances
        self._operations = instances.operations
        self._ownership = ownership
        self._restorer = restorer
        self._pools = pools
        self._tasks = Tasks()
        self._started_at = 0

    def start(self) -> None:
        """Start the loops that watch the whole node."""
        self._started_at = now()
        due = partial(self._database.run, records.expired)
        retention = RetryQueue("deleting expired sandbox", due, self._delete_expired)
        self._tasks.supervise(retention.run, "deleting expired sandboxes")
        self._tasks.supervise(self._watch_blockd, "watching blockd")
        self._tasks.every(_DISK_CHECK_SECONDS, self._check_disks, "checking guests' disks")
        prune = partial(self._database.run, journal.prune)
        self._tasks.every(_PRUNE_SECONDS, prune, "pruning the journal")

    def watch(self, instance: Instance) -> None:
        """Start the loops that watch one sandbox. They last for as long as it is live."""

        def context() -> Context:
            # The loops are no part of the request that happens to start them.
            empty = Context()
            empty.run(logs.sandbox_id.set, instance.id)
            return empty

        def interval() -> float:
            wanted = self._runtime.settings.sandbox.metrics_interval_secs
            return max(wanted, len(self._instances.by_id) / _MAX_SAMPLES_PER_SECOND)

        tasks = instance.tasks
        tasks.supervise(partial(self._watch_deadline, instance), "enforcing a timeout", context())
        tasks.supervise(partial(self._watch_vmm, instance), "keeping a guest running", context())
        tasks.every(interval, lambda: instance.observer.observe(), "observing a guest", context())

    async def close(self) -> None:
        """Stop all loops, and leave the sandboxes as they are."""
        await self._tasks.cancel()
        await gather_all(*(instance.tasks.cancel() for instance in self._instances.live()))

    async def _watch_deadline(self, instance: Instance) -> None:
        while instance.is_live:
            seconds_left = (instance.sandbox.ends_at - now()) / 10**6
            if seconds_left > 0:
                await asyncio.wait([instance.next_change], timeout=seconds_left)
            else:
                await self._operations.run(instance.id, partial(self._time_out, instance))

    async def _time_out(self, instance: Instance) -> None:
        sandbox = instance.sandbox
        if not instance.is_live or sandbox.ends_at > now():
            return
        is_held_up = _is_held_up(instance)
        if await _postpone_deadline(instance, is_held_up):
            return
        if sandbox.spec.on_timeout == "kill":
            was_served = sandbox.ends_at > self._started_at
            ending = endings.TIMED_OUT if was_served else endings.TIMED_OUT_UNSERVED
            await instance.terminate(endings.TIMED_OUT_FROZEN if is_held_up else ending)
            return
        then = Then.PAUSE
        if not sandbox.spec.options.pause_keeps_memory:
            try:
                await self._restorer.wake(instance)
                await instance.machine.flush_disk()
                then = Then.PAUSE_WITHOUT_MEMORY
            except (Unhealthy, TooManyRequests) as error:
                # The writes that the guest has not flushed are in its memory, so that is kept.
                log_failure("flushing a guest's disk at its timeout", error)
        await pause(self._runtime, instance, then, self._pools.kept)
        self._pools.expect_resume(instance.sandbox)

    async def _watch_vmm(self, instance: Instance) -> None:
        """React when a guest's VMM stops by itself, and wake a guest that somebody waits for."""
        while instance.is_live:
            if instance.state is RUNNING:
                vm = instance.machine.vm
                if reason := await _wait_for_stop(instance, vm):
                    await self._operations.run(instance.id, partial(_on_stop, instance, vm, reason))
            elif instance.state is RESTORING or instance.is_wanted:
                wake = partial(self._restorer.wake, instance)
                await self._operations.single_flight(instance.id, wake)
            else:
                await asyncio.wait([instance.next_change])

    async def _check_disks(self) -> None:
        """Resume guests that were left stopped, and end those whose disks have failed."""
        # Some VMMs cannot report failed I/O, so blockd holds it back and reports it instead.
        stalled = await self._blockd.stalled()
        steps = []
        for instance in self._instances.running():
            cause = stalled.get(instance.machine.files.disk_name)
            if not instance.machine.is_stopped:
                instance.machine.lacks_disk_space = isinstance(cause, StorageFull)
            if isinstance(cause, StorageFull):
                log.warning("sandbox %s waits: the server's disk is full", instance.id)
            elif cause:
                log.warning("sandbox %s ended: %s", instance.id, cause)
                steps.append(self._lose_disk(instance))
            elif instance.machine.is_stopped:
                steps.append(self._operations.run(instance.id, partial(_try_to_resume, instance)))
        await gather_all(*steps)

    async def _watch_blockd(self) -> None:
        """Start another blockd when its keeper dies, which ends every guest that has a VMM."""
        while True:
            await self._blockd.process.exited.wait()
            log.error("blockd ended: %s", self._blockd.process.exit_summary())
            await gather_all(*map(self._lose_disk, self._instances.running()))
            await self._pools.empty()
            await self._runtime.store.views.restart_blockd()

    async def _lose_disk(self, instance: Instance) -> None:
        """Terminate the sandbox because its disk has failed."""
        vm = instance.machine.vm

        async def terminate() -> None:
            if instance.runs_on(vm):
                await instance.terminate(instance.machine.explain(endings.STORAGE_FAILED))

        await self._operations.run(instance.id, terminate)

    async def _delete_expired(self, sandbox_id: str) -> None:
        """End a sandbox that has been paused for longer than its retention."""

        async def terminate() -> None:
            if self._instances.find(sandbox_id):
                return
            await self._ownership.acquire(sandbox_id)
            instance = await self._instances.load(sandbox_id)
            expires_at = instance.sandbox.expires_at
            if expires_at is not None and expires_at <= now():
                await instance.terminate(endings.NOT_RETAINED)

        # It may have been killed, or taken by another node, since it was listed.
        with contextlib.suppress(NotRunning):
            await self._operations.run(sandbox_id, terminate)


def _is_held_up(instance: Instance) -> bool:
    """Tell whether the platform keeps a sandbox from running that has something to do."""
    if instance.is_hibernating:
        return instance.is_wanted
    machine = instance.machine
    return machine.lacks_disk_space or (machine.is_alive and machine.vm.jail.process.is_suspended)


async def _postpone_deadline(instance: Instance, is_held_up: bool) -> bool:
    """Give a sandbox back the time that the platform has taken, and tell whether there was any."""
    stalls, sandbox = instance.machine.envd.stalls, instance.sandbox
    if is_held_up:
        # Frozen sandboxes hold the very disk or memory that is short, so they cannot wait for ever.
        if instance.overtime_seconds >= _MAX_OVERTIME_SECONDS:
            return False
    elif stalls.owed_seconds < _MIN_POSTPONEMENT_SECONDS:
        return False
    seconds = max(stalls.owed_seconds, _MIN_POSTPONEMENT_SECONDS)
    await instance.update(replace(sandbox, ends_at=sandbox.ends_at + round(seconds * 10**6)))
    stalls.repay(seconds)
    instance.overtime_seconds += seconds if is_held_up else 0
    return True


async def _wait_for_stop(instance: Instance, vm: Vm) -> StopReason | None:
    """Wait until the VMM stops by itself. Return None if the sandbox leaves that VMM first."""
    stop = asyncio.ensure_future(vm.wait_for_stop())
    try:
        while instance.runs_on(vm) and not stop.done():
            events: list[asyncio.Future[Any]] = [stop, instance.next_change]
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        return stop.result() if stop.done() else None
    finally:
        await cancel(stop)


async def _on_stop(instance: Instance, vm: Vm, reason: StopReason) -> None:
    if not instance.runs_on(vm):
        return
    machine = instance.machine
    if reason is StopReason.STORAGE_FULL:
        # The next check of the disks resumes the guest, which repeats its write.
        log.warning("sandbox %s waits: the server's disk is full", instance.id)
        machine.is_stopped = machine.lacks_disk_space = True
        return
    ending = instance.kill_reason or await _ending_for(reason, machine)
    log.warning("sandbox %s ended: %s", instance.id, ending)
    await instance.terminate(ending)


async def _try_to_resume(instance: Instance) -> None:
    if instance.state is RUNNING and instance.machine.is_stopped and instance.machine.is_alive:
        await instance.machine.resume()
        instance.machine.envd.catch_up_clock()


async def _ending_for(reason: StopReason, machine: MicroVm) -> Ending:
    vm = machine.vm
    if reason is StopReason.GUEST_SHUT_DOWN:
        return endings.SHUT_DOWN
    if reason is StopReason.GUEST_MISUSED_DEVICE:
        return endings.MISUSED_DEVICE
    if reason is StopReason.GUEST_PANICKED:
        console = (await vm.console())[-_PANIC_CHARACTERS:]
        log.warning("a guest that panicked last printed %r", console)
        return endings.GUEST_OUT_OF_MEMORY if _OUT_OF_MEMORY.search(console) else endings.PANICKED
    if reason is StopReason.STORAGE_FAILED:
        return machine.explain(endings.STORAGE_FAILED)
    if await asyncio.to_thread(vm.jail.was_killed_for_memory):
        return endings.HOST_OUT_OF_MEMORY
    loss = Ending.of_loss(VmmError(f"its VMM ended ({vm.exit_summary()})"))
    if vm.jail.process.status not in _ENDED_BY_THE_HOST:
        # Root in a guest can provoke any bug of its VMM's, and must gain nothing by that.
        loss = replace(loss, fault=None)
    return machine.explain(loss)
