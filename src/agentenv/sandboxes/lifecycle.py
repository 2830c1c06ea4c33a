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
from agentenv.catalog import owners
from agentenv.catalog.schema import now
from agentenv.errors import (
    AenvError,
    Conflict,
    GuestRefusal,
    InvalidRequest,
    NotRunning,
    SnapshotLost,
    TooMany,
    Unhealthy,
)
from agentenv.host.backlog import Backlog
from agentenv.host.jail import Jailer
from agentenv.host.tasks import Tasks, gather_all, undone_on_failure
from agentenv.sandboxes import endings, journal, outfitting, records, stalls
from agentenv.sandboxes.admission import Admission
from agentenv.sandboxes.booting import reboot
from agentenv.sandboxes.checkpoints import PAUSED, Checkpoints
from agentenv.sandboxes.claims import Claims, Sender
from agentenv.sandboxes.endings import Ended, Ending, Fault, Reason
from agentenv.sandboxes.hibernation import Hibernation
from agentenv.sandboxes.hooks import Hooks
from agentenv.sandboxes.host import Host, Placement
from agentenv.sandboxes.launching import Launcher
from agentenv.sandboxes.microvm import MicroVm
from agentenv.sandboxes.offers import Offers
from agentenv.sandboxes.operations import Operations, Turns
from agentenv.sandboxes.pools import Pools
from agentenv.sandboxes.records import Sandbox, Spec, State
from agentenv.sandboxes.relief import Relief
from agentenv.sandboxes.supervisor import Running, Supervisor
from agentenv.snapshots import names
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.manifest import Manifest
from agentenv.vmm.interface import MachineSize, Vm

log = logging.getLogger(__name__)

# As the SDKs word it when E2B drops a request that is under way.
_OVER = "the sandbox was killed or reached its end of life"
_SWEEP_SECONDS = 1
# For a paused sandbox that is rewound, as for one that is connected to.
_USUAL_SECONDS = 300


def _new(placement: Placement, spec: Spec) -> Sandbox:
    return Sandbox(names.new_id(), spec, State.PAUSED, now(), 0, placement)


class Sandboxes:
    """A private method that changes a sandbox expects to be inside an operation on it."""

    def __init__(self, host: Host, jailer: Jailer) -> None:
        self._host = host
        self._store = host.store
        self._database = host.store.database
        self._running: dict[str, Running] = {}
        self._operations = Operations(is_open=False)
        self._tasks = Tasks()
        self._opened_at = 0
        self._hooks = Hooks(host.settings.custom_extension)
        self._supervisor = Supervisor(self._operations, self._running, self._expire, self._end)
        self.admission = Admission(host.settings.admission, jailer)
        self.pools = Pools(host, self.admission)
        self.hibernation = Hibernation(
            host, self._operations, self._supervisor, self.admission, self._hooks, self._end
        )
        self._launcher = Launcher(
            host, self._supervisor, self.admission, self.pools, self._hooks, self._end
        )
        self._checkpoints = Checkpoints(
            host.store, self._supervisor, self.hibernation, self.pools, self._hooks
        )
        self._relief = Relief(host, self._running, self.admission, self.hibernation)
        self.offers = Offers(host.sharing.exchange, self._operations)
        host.sharing.chores.append(self.offers.tidy)

    async def get(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self._running:
            await self.offers.refresh(sandbox_id)
        return await self._database.run(records.get, sandbox_id)

    async def _take(self, sandbox_id: str) -> Sandbox:
        """To change it."""
        if running := self._running.get(sandbox_id):
            return running.sandbox
        await self.offers.take(sandbox_id)
        return await self._database.run(records.get, sandbox_id)

    async def ending_of(self, sandbox_id: str) -> Ended | None:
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

    def if_running(self, sandbox_id: str) -> Running | None:
        return self._running.get(sandbox_id)

    async def running(self, sandbox_id: str, *, wake: bool = False) -> Running:
        """With `wake`, one that asked for it is resumed."""
        if wake and sandbox_id not in self._running:
            paused = await self.get(sandbox_id)
            seconds = paused.spec.options.wake_seconds
            if seconds and (await self._store.manifest(paused.placement.head)).platform:
                await self.connect(sandbox_id, seconds, True, {})
        if sandbox_id not in self._running:
            # It may be resuming.
            async with self._operations.lock(sandbox_id):
                return await self._require_running(sandbox_id)
        return self._running[sandbox_id]

    async def _require_running(self, sandbox_id: str) -> Running:
        if sandbox_id not in self._running:
            await self.get(sandbox_id)
            raise NotRunning(sandbox_id, PAUSED)
        return self._running[sandbox_id]

    async def create(
        self,
        snapshot_id: str,
        spec: Spec,
        seconds: int,
        idempotency_key: str | None = None,
        *,
        is_cold: bool = False,
        is_template: bool = False,
    ) -> Sandbox:
        # A hook comes before the guest runs, and a user's snapshot goes on from its instant.
        may_be_warm = is_template and not self._host.settings.custom_extension.url

        idempotency_key = owners.scoped(idempotency_key) if idempotency_key else None

        async def work() -> Sandbox:
            if idempotency_key and (
                earlier := await self._database.run(records.with_key, idempotency_key)
            ):
                if earlier.spec != spec:
                    raise Conflict("this Idempotency-Key was used for a different sandbox")
                return earlier
            sandbox = replace(_new(Placement(snapshot_id), spec), idempotency_key=idempotency_key)
            logs.sandbox_id.set(sandbox.id)
            async with self._operations.lock(sandbox.id):
                machine = await self._launcher.obtain(sandbox, may_be_warm=may_be_warm)
                running = await self._launcher.start(
                    sandbox, machine, seconds, "created", is_fresh=is_cold
                )
                try:
                    await outfitting.mount(machine.link, spec.options.mounts)
                except AenvError as error:
                    # A guest refuses a mount at a path that its client should not have given.
                    fault = Fault.WORKLOAD if isinstance(error, GuestRefusal) else Fault.PLATFORM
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
            saved = None if running else await self._store.manifest(sandbox.placement.head)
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
                await outfitting.mount(machine.link, spec.options.mounts)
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
            await outfitting.mount(new.machine.link, sandbox.spec.options.mounts)
            return new.sandbox

        return await self._operations.run(sandbox_id, work)

    async def _reboot(self, paused: Sandbox) -> Sandbox:
        size = MachineSize(vcpus=paused.spec.vcpus, memory_mib=paused.spec.memory_mib)
        head, record = paused.placement.head, functools.partial(records.move_paused, paused)
        with await reboot(self._host, head, size, record, is_template=False):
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
                await running.machine.berth.connect(sandbox.spec.options)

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

    async def _set_deadline(self, running: Running, ends_at: int) -> None:
        await self._database.run(records.save, sandbox := replace(running.sandbox, ends_at=ends_at))
        running.sandbox = sandbox
        self._supervisor.set_alarm(running)

    async def pause(self, sandbox_id: str, *, memory: bool = True, checked: bool = False) -> None:
        async def work() -> Hold:
            if sandbox_id not in self._running:
                await self.get(sandbox_id)
                raise Conflict(f"sandbox {sandbox_id} is already paused")
            if checked or not memory:
                await self._checkpoints.flush(self._running[sandbox_id])
            return await self._checkpoints.pause(self._running[sandbox_id], memory=memory)

        with await self._operations.run(sandbox_id, work) as snapshot:
            await self._wait_as_configured(snapshot.id, self.offers.backlog, sandbox_id)

    async def _expire(self, running: Running) -> None:
        if running.sandbox.spec.on_timeout == "kill":
            was_served = running.sandbox.ends_at > self._opened_at
            ending = endings.TIMED_OUT if was_served else endings.TIMED_OUT_UNSERVED
            return await self._end(running, ending)
        memory = running.sandbox.spec.options.pause_keeps_memory
        try:
            if not memory:
                await self._checkpoints.flush(running)
        except (Unhealthy, TooMany):
            memory = True
        return (await self._checkpoints.pause(running, memory=memory)).release()

    async def _wait_as_configured(self, snapshot_id: str, backlog: Backlog, subject: str) -> None:
        await self._host.sharing.wait(self._store.settings.wait_for, snapshot_id, backlog, subject)

    async def snapshot(
        self, sandbox_id: str, name: str | None, *, memory: bool, expires_at: int | None
    ) -> names.Tagged:
        tagged: list[names.Tagged] = []

        def bind(db: Connection, snapshot_id: str) -> None:
            made = names.bind(db, name, snapshot_id, sandbox_id=sandbox_id, expires_at=expires_at)
            tagged.append(made)
            journal.note(db, sandbox_id, f"snapshot {tagged[0].reference} taken")

        async def work() -> Hold:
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
            backlog = self._host.sharing.names.backlog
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
                    place = Placement(head, parent.sandbox.placement.origin or head)
                    holds.enter_context(self._store.holds.take(place.origin or head))
                senders = await self._launcher.claims.overflow(parent.sandbox, count)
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
        self._store.collect_soon()

    async def _end(self, running: Running, ending: Ending) -> None:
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

    def on_disks(self, disk_names: Container[str] | None = None) -> list[Running]:
        """Those that have a VMM, or those of them that have these disks."""
        everyone = (each for each in self._running.values() if not each.is_hibernating)
        return [r for r in everyone if disk_names is None or r.machine.disk_name in disk_names]

    async def lose(self, running: Running) -> None:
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
        return [running.machine for running in self.on_disks()]

    async def _adopt(self, sandbox: Sandbox, vms: dict[str, Vm]) -> None:
        try:
            machine = await self._launcher.recover(sandbox, vms)
        except AenvError as error:
            if sandbox.placement.vm_id or isinstance(error, SnapshotLost):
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
        for backlog in (self.offers.backlog, self.offers.clearing):
            self._tasks.start(backlog.run(), "publishing")

    async def pause_all(self) -> None:
        """For shutting down. Raises if one could not be paused, and leaves that one running."""

        async def pause(running: Running) -> None:
            async with turns.one():
                (await self._checkpoints.pause(running)).release()

        turns = Turns()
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
