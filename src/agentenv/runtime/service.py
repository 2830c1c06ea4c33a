"""Create, pause, resume, snapshot, fork, rewind and kill."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from agentenv import logs, metrics
from agentenv.background import RetryQueue, Tasks
from agentenv.config import Durability
from agentenv.errors import (
    AenvError,
    Conflict,
    GuestError,
    InvalidRequest,
    NotRunning,
    SnapshotLost,
    TooManyRequests,
    Unhealthy,
)
from agentenv.host.jail import Jailer
from agentenv.runtime import endings, guest_setup, records
from agentenv.runtime.booting import reboot
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.capacity.reclaim import MemoryReclaimer
from agentenv.runtime.checkpoint import PAUSED, Checkpoints
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import EndedSandbox, Ending, Fault, Reason
from agentenv.runtime.hibernation import Hibernation
from agentenv.runtime.hooks import Hooks
from agentenv.runtime.instance import Instance, Supervisor
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.ownership import Claims, Sender
from agentenv.runtime.records import Sandbox, SandboxSpec, State, VmBinding
from agentenv.runtime.repository_ownership import RepositoryOwnership
from agentenv.runtime.restore import Launcher
from agentenv.runtime.telemetry import journal, stalls
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import MachineSize, Manifest
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.tasks import ConcurrencyLimiter, KeyedExecutor, gather_all, undone_on_failure

log = logging.getLogger(__name__)

# As the SDKs word it when E2B drops a request that is under way.
_OVER = "the sandbox was killed or reached its end of life"
_SWEEP_SECONDS = 1
# For a paused sandbox that is rewound, as for one that is connected to.
_USUAL_SECONDS = 300


def _new(binding: VmBinding, spec: SandboxSpec) -> Sandbox:
    return Sandbox(names.new_id(), spec, State.PAUSED, now(), 0, binding)


class SandboxService:
    """A private method that changes a sandbox expects to be inside an operation on it."""

    def __init__(self, runtime: RuntimeContext, jailer: Jailer) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._database = runtime.store.database
        self._running: dict[str, Instance] = {}
        self._operations = KeyedExecutor(is_open=False)
        self._tasks = Tasks()
        self._opened_at = 0
        self._hooks = Hooks(runtime.settings.custom_extension)
        self._supervisor = Supervisor(self._operations, self._running, self._expire, self._end)
        self.admission = Admission(runtime.settings.admission, jailer, runtime.load)
        self.pools = Pools(runtime, self.admission)
        self.hibernation = Hibernation(
            runtime, self._operations, self._supervisor, self.admission, self._hooks, self._end
        )
        self._launcher = Launcher(
            runtime, self._supervisor, self.admission, self.pools, self._hooks, self._end
        )
        self._checkpoints = Checkpoints(
            runtime.store, self._supervisor, self.hibernation, self.pools, self._hooks
        )
        self._relief = MemoryReclaimer(runtime, self._running, self.admission, self.hibernation)
        self.ownership = RepositoryOwnership(runtime.repository_sync.transfer, self._operations)
        runtime.repository_sync.chores.append(self.ownership.tidy)

    async def get(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self._running:
            await self.ownership.refresh(sandbox_id)
        return await self._database.run(records.get, sandbox_id)

    async def _take(self, sandbox_id: str) -> Sandbox:
        """To change it."""
        if running := self._running.get(sandbox_id):
            return running.sandbox
        await self.ownership.take(sandbox_id)
        return await self._database.run(records.get, sandbox_id)

    async def ending_of(self, sandbox_id: str) -> EndedSandbox | None:
        """None while it lives. A client can hear of an end before the catalog does."""
        if sandbox_id not in self._running:
            async with self._operations.lock(sandbox_id):
                if ended := await self._database.run(endings.find, sandbox_id):
                    return ended
        await self.get(sandbox_id)
        return None

    def join(self, cluster: Claims) -> None:
        self._launcher.claims = cluster

    @property
    def running_count(self) -> int:
        return len(self._running)

    def find_instance(self, sandbox_id: str) -> Instance | None:
        return self._running.get(sandbox_id)

    async def wake(self, instance: Instance) -> None:
        await self.hibernation.wake(instance)

    async def wait_for_pause(self, sandbox_id: str, snapshot_id: str, goal: Durability) -> None:
        await self._runtime.repository_sync.wait(
            goal, snapshot_id, self.ownership.backlog, sandbox_id
        )

    async def instance(self, sandbox_id: str, *, auto_resume: bool = False) -> Instance:
        """With `wake`, one that asked for it is resumed."""
        if auto_resume and sandbox_id not in self._running:
            paused = await self.get(sandbox_id)
            seconds = paused.spec.options.wake_seconds
            if seconds and (await self._store.manifest(paused.binding.head)).platform:
                await self.connect(sandbox_id, seconds, True, {})
        if sandbox_id not in self._running:
            # It may be resuming.
            async with self._operations.lock(sandbox_id):
                return await self._require_running(sandbox_id)
        return self._running[sandbox_id]

    async def _require_running(self, sandbox_id: str) -> Instance:
        if sandbox_id not in self._running:
            await self.get(sandbox_id)
            raise NotRunning(sandbox_id, PAUSED)
        return self._running[sandbox_id]

    async def create(
        self,
        snapshot_id: str,
        spec: SandboxSpec,
        seconds: int,
        idempotency_key: str | None = None,
        *,
        is_cold: bool = False,
        is_template: bool = False,
    ) -> Sandbox:
        # A hook comes before the guest runs, and a user's snapshot goes on from its instant.
        may_be_warm = is_template and not self._runtime.settings.custom_extension.url

        idempotency_key = owners.scoped(idempotency_key) if idempotency_key else None

        async def work() -> Sandbox:
            if idempotency_key and (
                earlier := await self._database.run(records.with_key, idempotency_key)
            ):
                if earlier.spec != spec:
                    raise Conflict("this Idempotency-Key was used for a different sandbox")
                return earlier
            sandbox = replace(_new(VmBinding(snapshot_id), spec), idempotency_key=idempotency_key)
            logs.sandbox_id.set(sandbox.id)
            async with self._operations.lock(sandbox.id):
                machine = await self._launcher.obtain(sandbox, may_be_warm=may_be_warm)
                running = await self._launcher.start(
                    sandbox, machine, seconds, "created", is_fresh=is_cold
                )
                try:
                    await guest_setup.mount(machine.envd, spec.options.mounts)
                except AenvError as error:
                    # A guest refuses a mount at a path that its client should not have given.
                    fault = Fault.WORKLOAD if isinstance(error, GuestError) else Fault.PLATFORM
                    why = f"it did not start: {error}"
                    await self._end(running, Ending(Reason.START_FAILURE, fault, why))
                    raise
                return running.sandbox

        return await self._operations.run(f"key {idempotency_key or names.new_id()}", work)

    async def connect(
        self, sandbox_id: str, seconds: int, memory: bool, size: Mapping[str, int | None]
    ) -> tuple[Sandbox, bool]:
        """Resumes it if need be, without `memory` from its disk alone, and says whether it did. Its
        deadline only grows. `size` may have `vcpus` and `memory_mib`."""

        async def work() -> tuple[Sandbox, bool]:
            running, sandbox = self._running.get(sandbox_id), await self._take(sandbox_id)
            saved = None if running else await self._store.manifest(sandbox.binding.head)
            reboots = saved is not None and not (memory and saved.platform)
            changes: dict[str, Any] = {name: n for name, n in size.items() if n is not None}
            if (spec := replace(sandbox.spec, **changes)) != sandbox.spec and not reboots:
                raise InvalidRequest("a sandbox changes its size only as it boots again")
            if running:
                await self._set_deadline(running, max(sandbox.ends_at, records.deadline(seconds)))
                return running.sandbox, False
            if reboots:
                sandbox = await self._reboot(replace(sandbox, spec=spec))
            event = "booted again" if reboots else "resumed"
            machine = await self._launcher.obtain(sandbox)
            sandbox = (await self._launcher.start(sandbox, machine, seconds, event)).sandbox
            if reboots:
                await guest_setup.mount(machine.envd, spec.options.mounts)
            return sandbox, True

        async def unless_lost() -> tuple[Sandbox, bool]:
            try:
                return await work()
            except SnapshotLost as error:
                await self._forget(sandbox_id, ending := Ending.of_loss(error))
                raise NotRunning(sandbox_id, str(ending)) from error

        return await self._operations.run(sandbox_id, unless_lost)

    async def rewind(
        self, sandbox_id: str, head: Manifest, name: str, seconds: int | None
    ) -> Sandbox:
        """The caller holds the snapshot. With no `seconds`, a running one keeps its deadline."""

        async def work() -> Sandbox:
            old, sandbox = self._running.get(sandbox_id), await self._take(sandbox_id)
            lifetime = _USUAL_SECONDS if seconds is None and not old else seconds
            new = await self._launcher.rewind(sandbox, old, head, lifetime, f"rewound to {name}")
            await guest_setup.mount(new.machine.envd, sandbox.spec.options.mounts)
            return new.sandbox

        return await self._operations.run(sandbox_id, work)

    async def _reboot(self, paused: Sandbox) -> Sandbox:
        size = MachineSize(vcpus=paused.spec.vcpus, memory_mib=paused.spec.memory_mib)
        head, record = paused.binding.head, functools.partial(records.move_paused, paused)
        with await reboot(self._runtime, head, size, record, is_template=False):
            return await self.get(paused.id)

    async def reconfigure(self, sandbox_id: str, event: str, **changes: object) -> None:
        """Changes its options, whether it runs or not."""

        async def work() -> None:
            running, sandbox = self._running.get(sandbox_id), await self._take(sandbox_id)
            sandbox = sandbox.with_options(**changes)
            # Recorded first: whoever adopts or resumes it applies what the catalog has.
            await self._database.run(records.save, sandbox, event)
            if running:
                running.sandbox = sandbox
                await running.machine.network.apply(sandbox.spec.options)

        await self._operations.run(sandbox_id, work)

    async def patch_extension(self, sandbox_id: str, patch: dict[str, Any]) -> dict[str, Any]:
        params = await self._hooks.patch(await self.get(sandbox_id), patch)
        await self.reconfigure(sandbox_id, "its extension's parameters changed", extension=params)
        return params

    async def set_timeout(self, sandbox_id: str, seconds: int, *, may_shorten: bool = True) -> None:
        async def work() -> None:
            running = await self._require_running(sandbox_id)
            earliest = 0 if may_shorten else running.sandbox.ends_at
            await self._set_deadline(running, max(earliest, records.deadline(seconds)))

        await self._operations.run(sandbox_id, work)

    async def _set_deadline(self, running: Instance, ends_at: int) -> None:
        await self._database.run(records.save, sandbox := replace(running.sandbox, ends_at=ends_at))
        running.sandbox = sandbox
        self._supervisor.set_alarm(running)

    async def pause(self, sandbox_id: str, *, memory: bool = True, checked: bool = False) -> None:
        async def work() -> SnapshotRef:
            if sandbox_id not in self._running:
                await self.get(sandbox_id)
                raise Conflict(f"sandbox {sandbox_id} is already paused")
            if checked or not memory:
                await self._checkpoints.flush(self._running[sandbox_id])
            return await self._checkpoints.pause(self._running[sandbox_id], memory=memory)

        with await self._operations.run(sandbox_id, work) as snapshot:
            await self._wait_as_configured(snapshot.id, self.ownership.backlog, sandbox_id)

    async def _expire(self, running: Instance) -> None:
        if running.sandbox.spec.on_timeout == "kill":
            was_served = running.sandbox.ends_at > self._opened_at
            ending = endings.TIMED_OUT if was_served else endings.TIMED_OUT_UNSERVED
            return await self._end(running, ending)
        memory = running.sandbox.spec.options.pause_keeps_memory
        try:
            if not memory:
                await self._checkpoints.flush(running)
        except (Unhealthy, TooManyRequests):
            memory = True
        return (await self._checkpoints.pause(running, memory=memory)).release()

    async def _wait_as_configured(
        self, snapshot_id: str, backlog: RetryQueue, subject: str
    ) -> None:
        await self._runtime.repository_sync.wait(
            self._store.settings.wait_for, snapshot_id, backlog, subject
        )

    async def snapshot(
        self, sandbox_id: str, name: str | None, *, memory: bool, expires_at: int | None
    ) -> names.NamedSnapshot:
        tagged: list[names.NamedSnapshot] = []

        def bind(db: Connection, snapshot_id: str) -> None:
            made = names.bind(db, name, snapshot_id, sandbox_id=sandbox_id, expires_at=expires_at)
            tagged.append(made)
            journal.note(db, sandbox_id, f"snapshot {tagged[0].reference} taken")

        async def work() -> SnapshotRef:
            if name:
                await self._database.run(names.check_usable, name)
            if memory and sandbox_id not in self._running:
                return await self._checkpoints.snapshot_at_rest(await self.get(sandbox_id), bind)
            running = await self._require_running(sandbox_id)
            if memory:
                return await self._checkpoints.snapshot(running, bind)
            await self._checkpoints.flush(running)
            with await self._checkpoints.snapshot(running, lambda *_: None) as whole:
                return await self._store.derive(whole.id, lambda manifest: manifest, bind)

        with await self._operations.run(sandbox_id, work) as snapshot:
            backlog = self._runtime.repository_sync.names.backlog
            await self._wait_as_configured(snapshot.id, backlog, tagged[0].template_id)
        return tagged[0]

    async def fork(
        self, sandbox_id: str, count: int, seconds: int, more_metadata: Mapping[str, str]
    ) -> list[Sandbox | AenvError]:
        event = f"forked from {sandbox_id}"

        async def start(sandbox: Sandbox, restored: asyncio.Barrier) -> Sandbox:
            try:
                machine = await self._launcher.obtain(sandbox, siblings=restored.parties)
            finally:
                await restored.wait()
            async with self._operations.lock(sandbox.id):
                return (await self._launcher.start(sandbox, machine, seconds, event)).sandbox

        async def child(sandbox: Sandbox, way: asyncio.Barrier | Sender) -> Sandbox | AenvError:
            logs.sandbox_id.set(sandbox.id)
            try:
                if isinstance(way, asyncio.Barrier):
                    return await start(sandbox, way)
                async with undone_on_failure(lambda: self._drop_unsent(sandbox.id)):
                    await self._launcher.send(sandbox, way, seconds, event)
                return sandbox
            except AenvError as error:
                return error

        async def work() -> list[Sandbox | AenvError]:
            with contextlib.ExitStack() as holds:
                async with self._operations.lock(sandbox_id):
                    parent = await self._require_running(sandbox_id)
                    spec = parent.sandbox.spec.with_metadata(more_metadata)
                    taken = await self._checkpoints.snapshot(parent, lambda *_: None)
                    head = holds.enter_context(taken).id
                    place = VmBinding(head, parent.sandbox.binding.origin or head)
                    holds.enter_context(self._store.refs.take(place.origin or head))
                senders = await self._launcher.claims.spill(parent.sandbox, count)
                # A guest that runs takes the CPU from those that are still to be restored.
                restored = asyncio.Barrier(max(1, here := count - len(senders)))
                ways: list[asyncio.Barrier | Sender] = [*[restored] * here, *senders]
                return await gather_all(*(child(_new(place, spec), way) for way in ways))

        return await self._operations.run(f"fork {names.new_id()}", work)

    async def _drop_unsent(self, sandbox_id: str) -> None:
        with contextlib.suppress(AenvError):
            why = "it did not start: no other node took it"
            await self.kill(sandbox_id, Ending(Reason.START_FAILURE, Fault.PLATFORM, why))

    async def kill(self, sandbox_id: str, ending: Ending = endings.KILLED) -> None:
        async def work() -> None:
            if running := self._running.get(sandbox_id):
                await self._end(running, ending)
            else:
                await self._take(sandbox_id)
                await self._forget(sandbox_id, ending)

        await self._operations.run(sandbox_id, work)

    async def give_up(self, sandbox_id: str, ending: Ending) -> None:
        """For one that its cluster has ended. Its VMM may be stopped, with an operation waiting."""
        if (running := self._running.get(sandbox_id)) and running.machine.is_sound:
            running.fate = ending
            await running.machine.vm.jail.process.kill()
        async with self._operations.lock(sandbox_id):
            if running := self._running.get(sandbox_id):
                await self._end(running, ending)
            elif sandbox_id in await self._database.run(records.ids):
                await self._forget(sandbox_id, ending)

    async def _forget(self, sandbox_id: str, ending: Ending) -> None:
        await self._database.run(records.end, sandbox_id, ending)
        metrics.ENDINGS.labels(ending.reason, ending.fault).inc()
        cause = {"sandboxID": sandbox_id, "reason": ending.reason, "fault": ending.fault}
        log.info("a sandbox ended: %s", ending.message, extra={"fields": cause})
        self._store.schedule_collection()

    async def _end(self, running: Instance, ending: Ending) -> None:
        """The VMM goes first: on a full disk, that is what makes room for the catalog."""
        self._supervisor.let_go(running)
        await running.machine.close(NotRunning(running.sandbox.id, f"{ending} ({_OVER})"))
        await self._forget(running.sandbox.id, ending)
        await self._hooks.stop(running.sandbox)

    async def _delete_if_expired(self, sandbox_id: str) -> None:
        if ((await self._take(sandbox_id)).expires_at or math.inf) <= now():
            await self._forget(sandbox_id, endings.NOT_RETAINED)

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with contextlib.suppress(AenvError):
                await self._database.run(journal.prune)
                for each in await self._database.run(records.expired):
                    await self._operations.run(
                        each, functools.partial(self._delete_if_expired, each)
                    )

    def instances_with_vmm(self, disk_names: Container[str] | None = None) -> list[Instance]:
        """Those that have a VMM, or those of them that have these disks."""
        everyone = (each for each in self._running.values() if not each.is_hibernating)
        return [r for r in everyone if disk_names is None or r.machine.disk_name in disk_names]

    async def lose(self, running: Instance) -> None:
        """For when its disk has failed."""
        async with self._operations.lock(running.sandbox.id):
            if self._supervisor.is_current(running) and not running.is_hibernating:
                await self._end(running, running.machine.explain(endings.STORAGE_FAILED))

    async def adopt(self, vms: dict[str, Vm]) -> list[MicroVm]:
        """Picks up where an earlier server stopped. Takes from `vms` those that are sandboxes."""
        await self.admission.measure()
        for sandbox in await self._database.run(records.running):
            try:
                await self._adopt(sandbox, vms)
            except AenvError as error:
                log.warning("sandbox %s was not adopted: %s", sandbox.id, error)
        return [running.machine for running in self.instances_with_vmm()]

    async def _adopt(self, sandbox: Sandbox, vms: dict[str, Vm]) -> None:
        try:
            machine = await self._launcher.recover(sandbox, vms)
        except AenvError as error:
            if sandbox.binding.vm_id or isinstance(error, SnapshotLost):
                await self._forget(sandbox.id, Ending.of_loss(error, Reason.NODE_LOST))
            else:
                await self._checkpoints.mark_paused(sandbox.awake())
            raise
        if (running := await self._launcher.run(sandbox, machine, sync_first=True)).is_hibernating:
            self.hibernation.attend(running)

    def open(self) -> None:
        """Lets operations begin, those of deadlines that passed while the server was down too."""
        self._opened_at = now()
        self._operations.is_open.set()
        self._tasks.start(stalls.measure_forever(self._running), "measuring stalls")
        self._relief.start()
        self._tasks.start(self._sweep_forever(), "retention")
        for backlog in (self.ownership.backlog, self.ownership.clearing):
            self._tasks.start(backlog.run(), "publishing")

    async def pause_all(self) -> None:
        """For shutting down. Raises if one could not be paused, and leaves that one running."""

        async def pause(running: Instance) -> None:
            async with turns.slot():
                (await self._checkpoints.pause(running)).release()

        turns = ConcurrencyLimiter()
        await self.close()
        if self._running:
            log.warning("pausing the sandboxes that run (%d), and storing them", len(self._running))
        await gather_all(*map(pause, list(self._running.values())))

    async def close(self) -> None:
        self.admission.close()
        await self._operations.close()
        await self._launcher.close()
        await self._relief.close()
        await self.pools.close()
        await self._tasks.cancel()
        await self._supervisor.close()
