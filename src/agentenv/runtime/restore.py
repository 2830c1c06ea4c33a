"""Makes a sandbox run: on a microVM from the pools, or on one that an earlier server left."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from sqlalchemy import Connection

from agentenv.errors import AenvError, Rewound, VmmError
from agentenv.runtime import records
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending
from agentenv.runtime.hooks import Hooks
from agentenv.runtime.instance import Instance, Supervisor
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.ownership import Alone, Claims, Sender
from agentenv.runtime.records import Sandbox, State, VmBinding
from agentenv.runtime.telemetry import journal
from agentenv.runtime.telemetry.observer import Observer
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.storage.snapshots.records import is_durable
from agentenv.tasks import gather_all, undone_on_failure

log = logging.getLogger(__name__)


class Launcher:
    def __init__(
        self,
        runtime: RuntimeContext,
        supervisor: Supervisor,
        admission: Admission,
        pools: Pools,
        hooks: Hooks,
        end: Callable[[Instance, Ending], Awaitable[None]],
    ) -> None:
        self._runtime, self._database, self._supervisor = (
            runtime,
            runtime.store.database,
            supervisor,
        )
        self._admission, self._pools, self._hooks, self._end = admission, pools, hooks, end
        self.claims: Claims = Alone()
        self._discards: set[asyncio.Task[None]] = set()

    async def obtain(
        self, sandbox: Sandbox, *, may_be_warm: bool = False, siblings: int = 1
    ) -> MicroVm:
        async def restore() -> MicroVm:
            async with self._admission.one():
                return await self._pools.start(sandbox, may_be_warm=may_be_warm, users=siblings)

        self.claims.require_lease()
        if sandbox.spec.owner:
            await self._database.run(records.require_quota, sandbox)
        # The next blockd starts only once those that run have been ended, which takes their locks.
        if sandbox.state is not State.RUNNING:
            await self._runtime.store.layers.blockd.wait_for_restart()
        return await self._runtime.store.restoring(sandbox.binding.head, restore)

    async def start(
        self,
        sandbox: Sandbox,
        machine: MicroVm,
        seconds: int,
        event: str,
        *,
        is_fresh: bool = False,
    ) -> Instance:
        sandbox, could_go_back = await self._commit(sandbox, machine, seconds, event, is_fresh)
        # Were that commit lost in a crash of the host, a resumed sandbox would come back paused,
        # silently without its later work. So no request reaches the guest until it is synced. A
        # snapshot that is not durable yet becomes so in a later commit, and would be lost too.
        return await self.run(sandbox, machine, sync_first=could_go_back)

    async def _commit(
        self, before: Sandbox, machine: MicroVm, seconds: int | None, event: str, is_fresh: bool
    ) -> tuple[Sandbox, bool]:
        """The catalog learns of the VMM before it runs, so a crash never repeats a guest's past."""
        is_new = not before.resumed_at

        def commit(db: Connection) -> bool:
            records.require_quota(db, before)
            (records.add if is_new else records.save)(db, sandbox)
            journal.note(db, sandbox.id, event)
            return not is_new and is_durable(db, before.binding.head)

        async with undone_on_failure(machine.abandon):
            sandbox = replace(before, binding=machine.binding, received={}, resumed_at=now())
            await self._hooks.start(sandbox, machine.vm.jail.process.pid, is_fresh=is_fresh)
            ends_at = before.ends_at if seconds is None else records.deadline(seconds)
            sandbox = replace(sandbox, state=State.RUNNING, ends_at=ends_at)
            async with self.claims.claimed(sandbox, records.needs_of(before)):
                return sandbox, await self._database.run(commit)

    async def send(self, sandbox: Sandbox, sender: Sender, seconds: int, event: str) -> None:
        """A new one, which is paused here only for as long as another node needs to take it."""

        def commit(db: Connection) -> None:
            records.add(db, paused)
            journal.note(db, sandbox.id, event)

        paused = replace(sandbox, ends_at=now(), resumed_at=now()).with_options(
            retention_seconds=None
        )
        async with self.claims.claimed(paused, {Quota.SANDBOXES: 1}):
            await self._database.run(commit)
        await sender(sandbox, seconds)

    async def rewind(
        self,
        sandbox: Sandbox,
        old: Instance | None,
        head: Manifest,
        seconds: int | None,
        event: str,
    ) -> Instance:
        """Gives it another guest. Until that is ready to run, the one it has is left as it is."""
        spec = replace(sandbox.spec, vcpus=head.size.vcpus, memory_mib=head.size.memory_mib)
        spec = replace(spec, disk_mib=head.root_size >> 20)
        binding = VmBinding(head.id, sandbox.binding.origin)
        target = replace(sandbox.awake(), spec=spec, binding=binding, received={})
        last_look = asyncio.ensure_future(old.observer.record() if old else asyncio.sleep(0))
        try:
            machine = await self.obtain(target)
            target, _ = await self._commit(target, machine, seconds, event, False)
        finally:
            await last_look
        if old:
            self._supervisor.let_go(old)
            error = Rewound(f"sandbox {sandbox.id} was rewound while this was under way")
            self._discards.add(task := asyncio.create_task(self._discard(old, error)))
            task.add_done_callback(self._discards.discard)
        return await self.run(target, machine, sync_first=True)

    async def _discard(self, old: Instance, error: Rewound) -> None:
        try:
            await old.machine.discard(error)
        except AenvError as failure:
            log.warning("the guest that sandbox %s left is not gone: %s", old.sandbox.id, failure)
        self._runtime.store.schedule_collection()
        await self._hooks.stop(old.sandbox)

    async def close(self) -> None:
        await gather_all(*self._discards)

    async def run(self, sandbox: Sandbox, machine: MicroVm, *, sync_first: bool) -> Instance:
        running = Instance(sandbox, machine, Observer(self._database, sandbox.id, machine))
        machine.last_look = running.observer.record
        if not running.is_hibernating:
            try:
                await machine.vm.resume()
            except VmmError as error:
                await self._end(running, Ending.of_loss(error))
                raise
            machine.envd.handshake(self._database.sync if sync_first else None)
        self._supervisor.add(running, self._runtime.settings.sandbox.metrics_interval_secs)
        return running

    async def recover(self, sandbox: Sandbox, vms: dict[str, Vm]) -> MicroVm:
        """Takes its VMM from `vms`, unless it hibernates."""
        if (vm_id := sandbox.binding.vm_id) is None:
            head = await self._runtime.store.manifest(sandbox.binding.head)
            machine = MicroVm(self._runtime, await self._runtime.networks.create(), head)
            machine.envd.resume_from(sandbox.received)
            await machine.envd.hold()
        elif vm_id in vms:
            machine = await MicroVm.adopt(self._runtime, sandbox.binding, vms.pop(vm_id))
        else:
            raise VmmError("its VMM ended while the server was down, or the host restarted")
        async with undone_on_failure(machine.abandon):
            await machine.network.apply(sandbox.spec.options)
        return machine
