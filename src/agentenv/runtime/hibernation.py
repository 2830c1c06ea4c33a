"""Pauses that clients do not see: the sandbox stays running, and the next request wakes it."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from sqlalchemy import Connection

from agentenv import metrics
from agentenv.errors import AenvError, ShuttingDown, SnapshotLost
from agentenv.runtime import records
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending
from agentenv.runtime.hooks import Hooks
from agentenv.runtime.instance import Instance, Supervisor
from agentenv.runtime.records import VmBinding
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots.records import is_durable
from agentenv.tasks import KeyedExecutor, undone_on_failure

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class Hibernation:
    def __init__(
        self,
        runtime: RuntimeContext,
        operations: KeyedExecutor,
        supervisor: Supervisor,
        admission: Admission,
        hooks: Hooks,
        end: Callable[[Instance, Ending], Awaitable[None]],
    ) -> None:
        self._runtime, self._database = runtime, runtime.store.database
        self._operations, self._supervisor, self._admission = operations, supervisor, admission
        self._hooks, self._end = hooks, end

    async def hibernate(self, running: Instance, why: str, *, even_if_busy: bool = False) -> None:
        """If it fails, the guest runs on."""
        seen = running.idle_since

        async def work() -> None:
            if not self._supervisor.is_current(running) or running.is_hibernating:
                return
            if not even_if_busy and (running.open_requests or running.idle_since != seen):
                return
            sandbox = replace(running.sandbox, hibernated_at=now())

            def record(db: Connection, binding: VmBinding, received: dict[int, int]) -> None:
                nonlocal sandbox
                sandbox = replace(sandbox, binding=binding, received=received)
                records.save(db, sandbox, f"hibernated: {why}")

            with metrics.timing("hibernate"):
                await running.machine.hibernate(record)
            running.sandbox = sandbox
            self.attend(running)

        await self._operations.run(running.sandbox.id, work)

    def attend(self, running: Instance) -> None:
        """For one that has just lost its VMM."""
        self._supervisor.end_chore(running, "watcher")
        self._supervisor.begin_chore(running, "waking", self._wake_if_wanted(running))

    async def _wake_if_wanted(self, running: Instance) -> None:
        """As by requests that were open already."""
        while (running.open_requests or running.sandbox.is_restoring) and running.is_hibernating:
            try:
                await self.wake(running)
            except ShuttingDown:
                return
            except AenvError as error:
                log.warning("sandbox %s is not awake yet: %s", running.sandbox.id, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def wake(self, running: Instance) -> None:
        if running.is_hibernating:
            await self._operations.is_open.wait()
            await self._operations.single_flight(
                running.sandbox.id, functools.partial(self.rouse, running)
            )

    async def rouse(self, running: Instance) -> None:
        """Inside an operation. If it fails, the sandbox sleeps on, unless it has been lost."""
        if not self._supervisor.is_current(running) or not running.is_hibernating:
            return None
        machine = running.machine
        try:
            async with self._admission.one(is_waking=True), undone_on_failure(machine.drop_vmm):
                with metrics.timing("wake"):
                    could_go_back = await self._restore(running)
        except SnapshotLost as error:
            return await self._end(running, Ending.of_loss(error))
        try:
            await machine.vm.resume()
            if could_go_back:
                # Or a crash of the host could bring it back asleep, without its later work.
                await self._database.sync()
        except AenvError as error:
            return await self._end(running, Ending.of_loss(error))
        running.idle_since = time.monotonic()
        machine.envd.repeat_handshake()
        machine.envd.release()
        self._supervisor.watch(running)
        return None

    async def _restore(self, running: Instance) -> bool:
        machine, asleep = running.machine, running.sandbox
        head = await self._runtime.store.manifest(asleep.binding.head)
        await machine.restore(head, asleep.binding.origin)
        if not machine.envd.has_shaken_hands:
            await self._hooks.start(asleep, machine.vm.jail.process.pid, is_fresh=False)
        awake = replace(asleep.awake(), binding=machine.binding, received={})
        seconds = (awake.hibernated_for - asleep.hibernated_for) / 10**6
        events = [f"woken after {seconds:.1f} s, in which its programs stood still"] * bool(seconds)

        def commit(db: Connection) -> bool:
            records.save(db, awake, *events)
            return is_durable(db, head.id)

        could_go_back = await self._database.run(commit)
        running.sandbox = awake
        return could_go_back
