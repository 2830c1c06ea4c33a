"""Create, pause, resume, snapshot, fork and kill."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from agentenv.catalog.paging import Page, PageRequest
from agentenv.catalog.schema import now
from agentenv.errors import AenvError, Conflict, NotRunning, ShuttingDown, SnapshotLost, VmmError
from agentenv.host.tasks import Tasks, gather_all
from agentenv.sandboxes import records
from agentenv.sandboxes.booting import reboot
from agentenv.sandboxes.microvm import Host, MicroVm, Placement, Stranded
from agentenv.sandboxes.operations import Operations
from agentenv.sandboxes.records import Filter, Sandbox, Spec, State
from agentenv.snapshots import names
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.records import is_durable
from agentenv.vmm.interface import MachineSize, Trouble, Vm

log = logging.getLogger(__name__)

_MICROSECONDS = 10**6
_RETRY_SECONDS = 2
_PAUSED = "it is paused"
_ENDINGS = {
    Trouble.VMM_EXITED: "it was lost: its VMM ended",
    Trouble.GUEST_SHUT_DOWN: "its guest shut down or rebooted",
    Trouble.GUEST_PANICKED: "its guest's kernel panicked",
    Trouble.STORAGE_FAILED: "it was lost: the server's storage failed",
}


@dataclass
class Running:
    sandbox: Sandbox
    machine: MicroVm
    deadline: asyncio.Task[None] | None = None
    watcher: asyncio.Task[None] | None = None


def _deadline(seconds: int) -> int:
    return now() + seconds * _MICROSECONDS


class Sandboxes:
    """A private method that changes a sandbox expects to be inside an operation on it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._database = host.store.database
        self._running: dict[str, Running] = {}
        self._operations = Operations(is_open=False)
        self._tasks = Tasks()
        # More at once would only make each slower.
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    async def get(self, sandbox_id: str) -> Sandbox:
        return await self._database.run(records.get, sandbox_id)

    async def search(self, wanted: Filter, request: PageRequest) -> Page[Sandbox]:
        return await self._database.run(records.search, wanted, request)

    async def running(self, sandbox_id: str) -> Running:
        if sandbox_id not in self._running:
            # It may be resuming.
            async with self._operations.lock(sandbox_id):
                return await self._require_running(sandbox_id)
        return self._running[sandbox_id]

    async def _require_running(self, sandbox_id: str) -> Running:
        if sandbox_id not in self._running:
            await self.get(sandbox_id)
            raise NotRunning(sandbox_id, _PAUSED)
        return self._running[sandbox_id]

    async def create(
        self, snapshot_id: str, spec: Spec, seconds: int, idempotency_key: str | None = None
    ) -> Sandbox:
        async def work() -> Sandbox:
            if idempotency_key and (
                earlier := await self._database.run(records.with_key, idempotency_key)
            ):
                if earlier.spec != spec:
                    raise Conflict("this Idempotency-Key was used for a different sandbox")
                return earlier
            return await self._create(snapshot_id, spec, seconds, idempotency_key)

        return await self._operations.run(f"key {idempotency_key or names.new_id()}", work)

    async def _create(
        self, snapshot_id: str, spec: Spec, seconds: int, idempotency_key: str | None = None
    ) -> Sandbox:
        placement = Placement(snapshot_id)
        sandbox = Sandbox(names.new_id(), spec, State.PAUSED, now(), 0, placement, idempotency_key)
        async with self._operations.lock(sandbox.id):
            return await self._start(sandbox, seconds, records.add)

    async def _start(
        self, sandbox: Sandbox, seconds: int | None, write: Callable[[Connection, Sandbox], None]
    ) -> Sandbox:
        """The catalog learns of the VMM before it runs, so a crash never repeats a guest's past."""
        async with self._starts:
            head = sandbox.placement.head
            machine = await MicroVm.start(self._host, sandbox.id, head, sandbox.received)
        ends_at = sandbox.ends_at if seconds is None else _deadline(seconds)
        sandbox = replace(
            sandbox, state=State.RUNNING, placement=machine.placement, ends_at=ends_at, received={}
        )

        def commit(db: Connection) -> bool:
            write(db, sandbox)
            return write is not records.add and is_durable(db, head)

        try:
            could_go_back = await self._database.run(commit)
        except AenvError as error:
            await machine.close(error)
            raise
        # Were this commit lost in a crash of the host, a resumed sandbox would come back paused,
        # silently without its later work. So no request reaches the guest until it is synced. A
        # snapshot that is not durable yet becomes so in a later commit, and would be lost too.
        return await self._run(sandbox, machine, sync_first=could_go_back)

    async def _run(self, sandbox: Sandbox, machine: MicroVm, *, sync_first: bool) -> Sandbox:
        running = Running(sandbox, machine)
        try:
            await machine.vm.proceed()
        except VmmError as error:
            await self._end(running, f"it was lost: {error}")
            raise
        machine.link.greet(self._database.sync if sync_first else None)
        self._running[sandbox.id] = running
        self._watch(running)
        self._set_alarm(running)
        return sandbox

    async def connect(self, sandbox_id: str, seconds: int, *, memory: bool) -> tuple[Sandbox, bool]:
        """Resumes it if need be, without `memory` from its disk alone, and says whether it did. Its
        deadline only grows."""

        async def work() -> tuple[Sandbox, bool]:
            if running := self._running.get(sandbox_id):
                await self._set_deadline(running, max(running.sandbox.ends_at, _deadline(seconds)))
                return running.sandbox, False
            try:
                if not memory:
                    await self._reboot(await self.get(sandbox_id))
                return await self._start(await self.get(sandbox_id), seconds, records.save), True
            except SnapshotLost as error:
                await self._forget(sandbox_id, str(error))
                raise NotRunning(sandbox_id, str(error)) from error

        return await self._operations.run(sandbox_id, work)

    async def _reboot(self, paused: Sandbox) -> None:
        def record(db: Connection, snapshot_id: str) -> None:
            records.save(db, replace(paused, placement=Placement(snapshot_id), received={}))

        size = MachineSize(vcpus=paused.spec.vcpus, memory_mib=paused.spec.memory_mib)
        (await reboot(self._host, paused.placement.head, size, record, is_template=False)).release()

    async def set_timeout(self, sandbox_id: str, seconds: int) -> None:
        async def work() -> None:
            await self._set_deadline(await self._require_running(sandbox_id), _deadline(seconds))

        await self._operations.run(sandbox_id, work)

    async def _set_deadline(self, running: Running, ends_at: int) -> None:
        await self._save(running, replace(running.sandbox, ends_at=ends_at))
        self._set_alarm(running)

    async def _save(self, running: Running, sandbox: Sandbox) -> None:
        await self._database.run(records.save, sandbox)
        running.sandbox = sandbox

    async def pause(self, sandbox_id: str) -> None:
        async def work() -> Hold:
            if sandbox_id not in self._running:
                await self.get(sandbox_id)
                raise Conflict(f"sandbox {sandbox_id} is already paused")
            return await self._pause(self._running[sandbox_id])

        with await self._operations.run(sandbox_id, work) as snapshot:
            await self._wait_as_configured(snapshot.id)

    async def _pause(self, running: Running) -> Hold:
        sandbox = replace(running.sandbox, state=State.PAUSED, ends_at=now())

        def record(db: Connection, placement: Placement, received: dict[int, int]) -> None:
            records.save(db, replace(sandbox, placement=placement, received=received))

        snapshot = await running.machine.pause(record, NotRunning(sandbox.id, _PAUSED))
        self._let_go(running)
        return snapshot

    async def _wait_as_configured(self, snapshot_id: str) -> None:
        if self._store.settings.wait_for == "durable":
            await self._store.wait_until_durable(snapshot_id)

    async def snapshot(self, sandbox_id: str, name: str | None) -> names.Tagged:
        tagged: list[names.Tagged] = []

        def bind(db: Connection, snapshot_id: str) -> None:
            tagged.append(names.bind(db, name, snapshot_id, sandbox_id=sandbox_id))

        async def work() -> Hold:
            if name:
                await self._database.run(names.check_usable, name)
            return await self._snapshot(sandbox_id, bind)

        with await self._operations.run(sandbox_id, work) as snapshot:
            await self._wait_as_configured(snapshot.id)
        return tagged[0]

    async def _snapshot(self, sandbox_id: str, also: Callable[[Connection, str], None]) -> Hold:
        running = self._running.get(sandbox_id)
        if running is None:
            # A paused sandbox already is one.
            with contextlib.ExitStack() as undo:
                head = (await self.get(sandbox_id)).placement.head
                snapshot = undo.enter_context(self._store.holds.take(head))
                await self._database.run(also, head)
                undo.pop_all()
            return snapshot

        def record(db: Connection, placement: Placement, _: dict[int, int]) -> None:
            records.save(db, replace(running.sandbox, placement=placement))
            also(db, placement.head)

        async def moved(placement: Placement) -> None:
            await self._save(running, replace(running.sandbox, placement=placement))
            self._watch(running)

        try:
            snapshot = await running.machine.snapshot(record, moved)
        except Stranded as error:
            self._let_go(running)
            await running.machine.close(NotRunning(sandbox_id, _PAUSED))
            await self._mark_paused(await self.get(sandbox_id))
            raise VmmError(
                f"sandbox {sandbox_id} could not go on, and is paused with nothing lost: {error}"
            ) from error
        running.sandbox = replace(running.sandbox, placement=running.machine.placement)
        return snapshot

    async def _mark_paused(self, sandbox: Sandbox) -> None:
        placement = Placement(sandbox.placement.head)
        paused = replace(sandbox, state=State.PAUSED, ends_at=now(), placement=placement)
        await self._database.run(records.save, paused)

    async def fork(self, sandbox_id: str, count: int, seconds: int) -> list[Sandbox | AenvError]:
        async def child(snapshot_id: str, spec: Spec) -> Sandbox | AenvError:
            try:
                return await self._create(snapshot_id, spec, seconds)
            except AenvError as error:
                return error

        async def work() -> list[Sandbox | AenvError]:
            async with self._operations.lock(sandbox_id):
                spec = (await self._require_running(sandbox_id)).sandbox.spec
                snapshot = await self._snapshot(sandbox_id, lambda *_: None)
            with snapshot:
                return await gather_all(*(child(snapshot.id, spec) for _ in range(count)))

        return await self._operations.run(f"fork {names.new_id()}", work)

    async def kill(self, sandbox_id: str) -> None:
        async def work() -> None:
            if running := self._running.get(sandbox_id):
                await self._end(running, "it was killed")
            else:
                await self.get(sandbox_id)
                await self._forget(sandbox_id, "it was killed")

        await self._operations.run(sandbox_id, work)

    async def _forget(self, sandbox_id: str, reason: str) -> None:
        await self._database.run(records.end, sandbox_id, reason)
        self._store.collect_soon()

    async def _end(self, running: Running, reason: str) -> None:
        """The VMM goes first: on a full disk, that is what makes room for the catalog."""
        self._let_go(running)
        await running.machine.close(NotRunning(running.sandbox.id, reason))
        await self._forget(running.sandbox.id, reason)

    def _let_go(self, running: Running) -> None:
        self._running.pop(running.sandbox.id, None)
        for task in filter(None, (running.deadline, running.watcher)):
            task.cancel()

    def _is_current(self, running: Running) -> bool:
        return self._running.get(running.sandbox.id) is running

    def _set_alarm(self, running: Running) -> None:
        async def expire() -> None:
            if not self._is_current(running) or running.sandbox.ends_at > now():
                return
            if running.sandbox.spec.on_timeout == "pause":
                (await self._pause(running)).release()
            else:
                await self._end(running, "it reached its timeout")

        async def wait() -> None:
            while self._is_current(running):
                await asyncio.sleep((running.sandbox.ends_at - now()) / _MICROSECONDS)
                try:
                    await self._operations.run(running.sandbox.id, expire)
                except AenvError as error:
                    log.warning("sandbox %s is past its timeout: %s", running.sandbox.id, error)
                    await asyncio.sleep(_RETRY_SECONDS)

        if running.deadline:
            running.deadline.cancel()
        running.deadline = self._tasks.start(wait(), f"deadline of {running.sandbox.id}")

    def _watch(self, running: Running) -> None:
        vm, sandbox_id = running.machine.vm, running.sandbox.id

        async def react(trouble: Trouble) -> None:
            if not self._is_current(running) or running.machine.vm is not vm:
                return
            if trouble is Trouble.STORAGE_FULL:
                with contextlib.suppress(VmmError):
                    await vm.proceed()
                await running.machine.link.catch_up_clock()
                return
            reason = _ENDINGS[trouble]
            if trouble is Trouble.VMM_EXITED:
                reason += f" ({vm.last_words()})"
            log.warning("sandbox %s ended: %s", sandbox_id, reason)
            await self._end(running, reason)

        async def watch() -> None:
            with contextlib.suppress(ShuttingDown):
                while self._is_current(running):
                    trouble = await vm.next_trouble()
                    if trouble is Trouble.STORAGE_FULL:
                        log.warning("sandbox %s waits: the server's disk is full", sandbox_id)
                        await asyncio.sleep(_RETRY_SECONDS)
                    await self._operations.run(sandbox_id, functools.partial(react, trouble))

        if running.watcher:
            running.watcher.cancel()
        running.watcher = self._tasks.start(watch(), f"watcher of {sandbox_id}")

    def on_disks(self, disk_names: Container[str] | None = None) -> list[Running]:
        """Those that are running, or those of them that have these disks."""
        everyone = self._running.values()
        return [r for r in everyone if disk_names is None or r.machine.disk_name in disk_names]

    async def lose(self, running: Running) -> None:
        """For when its disk has failed."""
        async with self._operations.lock(running.sandbox.id):
            if self._is_current(running):
                await self._end(running, _ENDINGS[Trouble.STORAGE_FAILED])

    async def adopt(self, vms: dict[str, Vm]) -> list[MicroVm]:
        """Picks up where an earlier server stopped. Takes from `vms` those that are sandboxes."""
        for sandbox in await self._database.run(records.running):
            try:
                await self._adopt(sandbox, vms)
            except AenvError as error:
                log.warning("sandbox %s was not adopted: %s", sandbox.id, error)
        return [running.machine for running in self._running.values()]

    async def _adopt(self, sandbox: Sandbox, vms: dict[str, Vm]) -> None:
        vm_id = sandbox.placement.vm_id
        if vm_id is None:
            # Paused first, so that nothing is lost if no VMM will start.
            await self._mark_paused(sandbox)
            await self._start(sandbox, None, records.save)
            return
        try:
            if vm_id not in vms:
                raise VmmError("its VMM ended while the server was down, or the host restarted")
            machine = await MicroVm.adopt(self._host, sandbox.id, sandbox.placement, vms.pop(vm_id))
        except AenvError as error:
            await self._forget(sandbox.id, f"it was lost: {error}")
            raise
        await self._run(sandbox, machine, sync_first=True)

    def open(self) -> None:
        """Lets operations begin, those of deadlines that passed while the server was down too."""
        self._operations.is_open.set()

    async def pause_all(self) -> None:
        """For shutting down. Raises if one could not be paused, and leaves that one running."""

        async def pause(running: Running) -> None:
            async with self._starts:
                (await self._pause(running)).release()

        await self._operations.close()
        await self._tasks.cancel()
        await gather_all(*map(pause, list(self._running.values())))

    async def close(self) -> None:
        await self._operations.close()
        await self._tasks.cancel()
