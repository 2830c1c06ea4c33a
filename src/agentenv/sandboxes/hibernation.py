"""Pauses that clients do not see: the sandbox stays running, and the next request wakes it."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from sqlalchemy import Connection

from agentenv import metrics
from agentenv.catalog.schema import now
from agentenv.errors import AenvError, ShuttingDown, SnapshotLost
from agentenv.host.tasks import undone_on_failure
from agentenv.sandboxes import records
from agentenv.sandboxes.admission import Admission
from agentenv.sandboxes.endings import Ending
from agentenv.sandboxes.hooks import Hooks
from agentenv.sandboxes.host import Host, Placement
from agentenv.sandboxes.operations import Operations
from agentenv.sandboxes.supervisor import Running, Supervisor
from agentenv.snapshots.records import is_durable

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class Hibernation:
    def __init__(
        self,
        host: Host,
        operations: Operations,
        supervisor: Supervisor,
        admission: Admission,
        hooks: Hooks,
        end: Callable[[Running, Ending], Awaitable[None]],
    ) -> None:
        self._host, self._database = host, host.store.database
        self._operations, self._supervisor, self._admission = operations, supervisor, admission
        self._hooks, self._end = hooks, end

    async def hibernate(self, running: Running, why: str, *, even_if_busy: bool = False) -> None:
        """If it fails, the guest runs on."""
        seen = running.idle_since

        async def work() -> None:
            if not self._supervisor.is_current(running) or running.is_hibernating:
                return
            if not even_if_busy and (running.visits or running.idle_since != seen):
                return
            sandbox = replace(running.sandbox, hibernated_at=now())

            def record(db: Connection, placement: Placement, received: dict[int, int]) -> None:
                nonlocal sandbox
                sandbox = replace(sandbox, placement=placement, received=received)
                records.save(db, sandbox, f"hibernated: {why}")

            with metrics.timing("hibernate"):
                await running.machine.hibernate(record)
            running.sandbox = sandbox
            self.attend(running)

        await self._operations.run(running.sandbox.id, work)

    def attend(self, running: Running) -> None:
        """For one that has just lost its VMM."""
        self._supervisor.end_chore(running, "watcher")
        self._supervisor.begin_chore(running, "waking", self._wake_if_wanted(running))

    async def _wake_if_wanted(self, running: Running) -> None:
        """As by requests that were open already."""
        while (running.visits or running.sandbox.is_moving) and running.is_hibernating:
            try:
                await self.wake(running)
            except ShuttingDown:
                return
            except AenvError as error:
                log.warning("sandbox %s is not awake yet: %s", running.sandbox.id, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def wake(self, running: Running) -> None:
        if running.is_hibernating:
            await self._operations.is_open.wait()
            await self._operations.share(running.sandbox.id, functools.partial(self.rouse, running))

    async def rouse(self, running: Running) -> None:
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
            await machine.vm.proceed()
            if could_go_back:
                # Or a crash of the host could bring it back asleep, without its later work.
                await self._database.sync()
        except AenvError as error:
            return await self._end(running, Ending.of_loss(error))
        running.idle_since = time.monotonic()
        machine.link.greet_again()
        machine.link.release()
        self._supervisor.watch(running)
        return None

    async def _restore(self, running: Running) -> bool:
        machine, asleep = running.machine, running.sandbox
        head = await self._host.store.manifest(asleep.placement.head)
        await machine.restore(head, asleep.placement.origin)
        if not machine.link.is_known:
            await self._hooks.start(asleep, machine.vm.jail.process.pid, is_fresh=False)
        awake = replace(asleep.awake(), placement=machine.placement, received={})
        seconds = (awake.hibernated_for - asleep.hibernated_for) / 10**6
        events = [f"woken after {seconds:.1f} s, in which its programs stood still"] * bool(seconds)

        def commit(db: Connection) -> bool:
            records.save(db, awake, *events)
            return is_durable(db, head.id)

        could_go_back = await self._database.run(commit)
        running.sandbox = awake
        return could_go_back
