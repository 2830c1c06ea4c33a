"""Pauses and snapshots, with what they change of a sandbox. Each expects to be in an operation."""

import asyncio
import functools
from dataclasses import replace

from sqlalchemy import Connection

from agentenv.errors import GuestUnreachable, NotRunning, Unhealthy, VmmError
from agentenv.runtime import records
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.hibernation import Hibernation
from agentenv.runtime.hooks import Hooks
from agentenv.runtime.instance import Instance, Supervisor
from agentenv.runtime.microvm import Stranded
from agentenv.runtime.records import Sandbox, State, VmBinding
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import Record, SnapshotStore

PAUSED = "it is paused"
_HEALTH_SECONDS = 30


class Checkpoints:
    def __init__(
        self,
        store: SnapshotStore,
        supervisor: Supervisor,
        hibernation: Hibernation,
        pools: Pools,
        hooks: Hooks,
    ) -> None:
        self._store, self._database, self._supervisor = store, store.database, supervisor
        self._hibernation, self._pools, self._hooks = hibernation, pools, hooks

    async def flush(self, running: Instance) -> None:
        """Has the guest write out what it holds for its disk."""
        await self._hibernation.rouse(running)
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await running.machine.envd.call(Request.FLUSH, Flush.SYNC)
        except (GuestUnreachable, TimeoutError):
            raise Unhealthy(f"sandbox {running.sandbox.id} does not answer, and runs on") from None

    async def pause(self, running: Instance, *, memory: bool = True) -> SnapshotRef:
        sandbox = replace(running.sandbox.awake(), state=State.PAUSED, ends_at=now())

        def record(db: Connection, binding: VmBinding, received: dict[int, int]) -> None:
            records.save(db, replace(sandbox, binding=binding, received=received), "paused")

        if running.is_hibernating:
            await self._database.run(records.save, sandbox, "paused")
            snapshot = self._store.refs.take(sandbox.binding.head)
            await running.machine.close(NotRunning(sandbox.id, PAUSED))
        else:
            snapshot = await running.machine.pause(record, NotRunning(sandbox.id, PAUSED))
        self._supervisor.let_go(running)
        await self._hooks.stop(sandbox)
        if memory:
            self._pools.expect(sandbox)
            return snapshot
        with snapshot:
            move = functools.partial(records.move_paused, sandbox)
            return await self._store.derive(snapshot.id, lambda manifest: manifest, move)

    async def snapshot(self, running: Instance, also: Record) -> SnapshotRef:
        """If it hibernates, that does not wake it."""
        if running.is_hibernating:
            return await self.snapshot_at_rest(running.sandbox, also, running)

        sandbox = running.sandbox

        def record(db: Connection, binding: VmBinding, received: dict[int, int]) -> None:
            nonlocal sandbox
            sandbox = replace(sandbox, binding=binding)
            if not binding.vm_id:
                sandbox = replace(sandbox, hibernated_at=now(), received=received)
            records.save(db, sandbox)
            also(db, binding.head)

        try:
            snapshot = await running.machine.snapshot(record)
        except Stranded as error:
            self._supervisor.let_go(running)
            await running.machine.close(NotRunning(sandbox.id, PAUSED))
            await self.mark_paused(await self._database.run(records.get, sandbox.id))
            raise VmmError(
                f"sandbox {sandbox.id} could not go on, and is paused with nothing lost: {error}"
            ) from error
        running.sandbox = sandbox
        if running.is_hibernating:
            self._hibernation.attend(running)
        return snapshot

    async def snapshot_at_rest(
        self, sandbox: Sandbox, also: Record, running: Instance | None = None
    ) -> SnapshotRef:
        """It already is one. If that has a name, the tree needs a member for the next."""
        with self._store.refs.take(sandbox.binding.head) as head:
            if not await self._database.run(names.has_tag, head.id):
                await self._database.run(also, head.id)
                return head.clone()

            def record(db: Connection, twin_id: str) -> None:
                nonlocal sandbox
                if running:
                    sandbox = replace(sandbox, binding=replace(sandbox.binding, head=twin_id))
                    records.save(db, sandbox)
                also(db, twin_id)

            twin = await self._store.duplicate(head.id, record)
        if running:
            running.sandbox = sandbox
        return twin

    async def mark_paused(self, sandbox: Sandbox) -> None:
        binding = VmBinding(sandbox.binding.head)
        paused = replace(sandbox, state=State.PAUSED, ends_at=now(), binding=binding)
        await self._database.run(records.save, paused)
