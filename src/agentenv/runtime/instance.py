"""The owner of one sandbox's state: the only code that changes that state or ends the sandbox."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from enum import Enum, auto

from sqlalchemy import Connection

from agentenv import metrics
from agentenv.background import Tasks
from agentenv.errors import AenvError, NotRunning, SnapshotLost
from agentenv.runtime import endings, records
from agentenv.runtime.capacity.kept import KeptVms
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.records import Sandbox, State
from agentenv.runtime.telemetry import journal, transcript
from agentenv.runtime.telemetry.observer import Observer
from agentenv.runtime.telemetry.transcript import Step
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots.store import PendingSnapshot
from agentenv.tasks import KeyedExecutor, log_failure, logging_failure

log = logging.getLogger(__name__)

IS_PAUSED = "it is paused"
# The SDKs recognize these words, with which E2B drops a request that is under way.
_HAS_ENDED = "the sandbox was killed or reached its end of life"
_VISITS_PER_SECOND = 5000


class InstanceState(Enum):
    """Where a sandbox is in its life. Clients see RUNNING, RESTORING and HIBERNATED as running."""

    # It is new, and the catalog does not have it yet.
    STARTING = auto()
    # A VMM runs its guest.
    RUNNING = auto()
    # A snapshot has taken its VMM over, and it is about to get a fresh one.
    RESTORING = auto()
    # It has given up its VMM to save memory, and gets a fresh one at its next request.
    HIBERNATED = auto()
    # It is only a row of the catalog and a snapshot.
    PAUSED = auto()
    # Its guest is gone, and the catalog has yet to record that.
    TERMINATING = auto()
    TERMINATED = auto()

    @classmethod
    def of(cls, sandbox: Sandbox) -> "InstanceState":
        """Return the state that a record of the catalog stands for."""
        if sandbox.state is State.PAUSED:
            return cls.PAUSED
        if sandbox.hibernated_at is None:
            return cls.RUNNING
        return cls.RESTORING if sandbox.is_restoring else cls.HIBERNATED


STARTING = InstanceState.STARTING
RUNNING = InstanceState.RUNNING
RESTORING = InstanceState.RESTORING
HIBERNATED = InstanceState.HIBERNATED
PAUSED = InstanceState.PAUSED
TERMINATING = InstanceState.TERMINATING
TERMINATED = InstanceState.TERMINATED

# A move to the same state changes only the record, or swaps the guest, as a rewind does.
LEGAL_MOVES: dict[InstanceState, set[InstanceState]] = {
    STARTING: {RUNNING, PAUSED, TERMINATED},
    RUNNING: {RUNNING, RESTORING, HIBERNATED, PAUSED, TERMINATING},
    RESTORING: {RESTORING, RUNNING, PAUSED, TERMINATED},
    HIBERNATED: {HIBERNATED, RUNNING, PAUSED, TERMINATED},
    PAUSED: {PAUSED, RUNNING, TERMINATED},
    TERMINATING: {TERMINATED},
    TERMINATED: set(),
}


class Instance:
    """One sandbox: its record, its state and its microVM.

    `sandbox` always equals the catalog's row, because only `transition` and `terminate` write that
    row, and they change this object only once their transaction has committed. Whoever calls them
    holds the sandbox's lock, which is its key in `InstanceTable.operations`.
    """

    def __init__(
        self,
        runtime: RuntimeContext,
        instances: "InstanceTable",
        sandbox: Sandbox,
        state: InstanceState,
    ) -> None:
        self._runtime = runtime
        self._instances = instances
        self._sandbox = sandbox
        self._state = state
        self._machine: MicroVm | None = None
        self._observer: Observer | None = None
        self._ending: Ending | None = None
        # The loops that watch this sandbox. They are cancelled when it is paused or ends.
        self.tasks = Tasks()
        # This future is resolved, and replaced, at each change of the state or the record.
        self.next_change: asyncio.Future[None] = asyncio.Future()
        # Why the server has killed the VMM, if it had to do so without the lock.
        self.kill_reason: Ending | None = None
        # How many requests of clients to the guest are open, and when the last one ended.
        self.open_requests = 0
        self.idle_since = time.monotonic()
        # When the guest was last asked to give back its file cache.
        self.reclaimed_at = 0.0
        # For how long its deadline has been put off while the platform kept it frozen.
        self.overtime_seconds = 0.0

    @property
    def id(self) -> str:
        """The sandbox's ID."""
        return self._sandbox.id

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox's record, as the catalog has it."""
        return self._sandbox

    @property
    def state(self) -> InstanceState:
        """The sandbox's state."""
        return self._state

    @property
    def ending(self) -> Ending | None:
        """Why the sandbox has ended, once it is TERMINATING or TERMINATED."""
        return self._ending

    @property
    def machine(self) -> MicroVm:
        """The microVM of a live sandbox. Once closed, it tells requests why they fail."""
        assert self._machine
        return self._machine

    @property
    def observer(self) -> Observer:
        """What gathers the telemetry of `machine`."""
        assert self._observer
        return self._observer

    @property
    def is_live(self) -> bool:
        """Whether clients see the sandbox as running."""
        return self._state in (RUNNING, RESTORING, HIBERNATED)

    @property
    def is_hibernating(self) -> bool:
        """Whether the sandbox is live but needs a VMM before it can answer."""
        return self._state in (RESTORING, HIBERNATED)

    @property
    def idle_seconds(self) -> float:
        """How long the guest has had nobody that may be waiting for it."""
        return 0 if self.is_wanted else time.monotonic() - self.idle_since

    @property
    def is_wanted(self) -> bool:
        """Whether a request to the guest is open, or others of its group may be talking to it."""
        return bool(self.open_requests or self._sandbox.membership)

    def runs_on(self, vm: Vm) -> bool:
        """Tell whether this VMM is the one that runs the guest now."""
        return self._state is RUNNING and self.machine.has_vm(vm)

    @contextlib.contextmanager
    def serving_request(self) -> Iterator[None]:
        """Count a client's request as open, so that the sandbox is not taken for idle."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1
            self.idle_since = time.monotonic()

    def adopt(self, machine: MicroVm) -> None:
        """Take charge of the microVM of a sandbox that an earlier server left live."""
        self._attach(machine)
        self._instances.by_id[self.id] = self

    async def transition(
        self,
        state: InstanceState,
        sandbox: Sandbox,
        event: str | None = None,
        *,
        snapshot: PendingSnapshot | None = None,
        machine: MicroVm | None = None,
        step: Step | None = None,
    ) -> None:
        """Move to `state`, in one transaction. If this raises, nothing has changed.

        The transaction saves the record `sandbox`, notes `event` in the journal and `step` in the
        transcript, and adds `snapshot`. A `machine` becomes the sandbox's own, if the owner's
        quotas have room for it.
        """
        self._require_legal(state)
        assert InstanceState.of(sandbox) is state
        is_new = self._state is STARTING
        if not step and not is_new and (state is PAUSED) != (self._state is PAUSED):
            step = Step("paused" if state is PAUSED else "resumed")

        def commit(db: Connection) -> None:
            if machine:
                records.require_quota(db, sandbox, is_new=is_new)
            if snapshot:
                snapshot.insert(db)
            if is_new:
                records.add(db, sandbox)
            else:
                records.save(db, sandbox)
            if event:
                journal.note(db, sandbox.id, event)
            if step:
                transcript.add(db, sandbox.id, sandbox.spec.owner, replace(step, time=now()))

        await self._runtime.store.database.run(commit)
        self._sandbox = sandbox
        if machine:
            self._attach(machine)
        self._move(state)

    async def update(self, sandbox: Sandbox, event: str | None = None) -> None:
        """Save a change of the record that leaves the state as it is."""
        await self.transition(self._state, sandbox, event)

    async def close_paused(self) -> None:
        """Free the microVM of a sandbox that has just moved to PAUSED. This never fails."""
        await self.machine.close(NotRunning(self.id, IS_PAUSED))
        await self._runtime.hooks.stop(self._sandbox)

    async def fall_back(self, sandbox: Sandbox, error: AenvError) -> None:
        """Give up a VMM that would not run, for a record that names the snapshot of all its state.

        No client has reached the guest since that snapshot, so nothing is lost, unless the catalog
        cannot be written: then the sandbox ends.
        """
        state, vm = InstanceState.of(sandbox), self.machine.vm
        try:
            await self.transition(state, replace(sandbox, resumed_at=self.sandbox.resumed_at))
        except AenvError as second_error:
            log_failure("recording that a VMM would not run", second_error)
            await self.terminate(Ending.of_loss(error))
            return
        if state is PAUSED:
            await self.close_paused()
        else:
            await self.machine.hibernate(vm)

    async def terminate(self, ending: Ending, kept: KeptVms | None = None) -> None:
        """End the sandbox for good.

        If `kept` has a use for its VMM, it gets that once no record names the VMM any more.
        Otherwise a running guest is killed first, because on a full disk that is what makes room
        for the catalog. The sandbox is then TERMINATING until the catalog has recorded the end,
        which is tried again until it succeeds, and this method does not fail. A sandbox without a
        VMM is whole in its snapshot, so if the catalog cannot record its end, this raises and
        changes nothing.
        """
        if self._state is RUNNING:
            self._ending = ending
            self._move(TERMINATING)
            error = await self._end_requests(ending)
            if kept and kept.would_reuse(self.machine) and await self._try_to_record(ending):
                await kept.keep_used(await self.machine.pass_on(error), self._sandbox.spec.owner)
            else:
                await self._close_ended(error)
                record = functools.partial(self._record_ending, ending)
                name = f"recording the end of sandbox {self.id}"
                await self._runtime.cleanup.insist(record, name)
            await self._runtime.hooks.stop(self._sandbox)
        elif self.is_hibernating:
            await self._record_ending(ending)
            await self._close_ended(await self._end_requests(ending))
            await self._runtime.hooks.stop(self._sandbox)
        else:
            await self._record_ending(ending)

    @contextlib.asynccontextmanager
    async def terminating_if_lost(self) -> AsyncIterator[None]:
        """End the sandbox if the body finds that part of its snapshot is gone."""
        try:
            yield
        except SnapshotLost as error:
            ending = Ending.of_loss(error)
            await self.terminate(ending)
            raise NotRunning(self.id, str(ending)) from error

    async def _end_requests(self, ending: Ending) -> NotRunning:
        error = NotRunning(self.id, f"{ending} ({_HAS_ENDED})")
        # A sandbox that was lost while the server was down has no microVM.
        if self._machine:
            await self._machine.envd.abort(error)
            await self.observer.record()
        return error

    async def _close_ended(self, error: NotRunning) -> None:
        if self._machine:
            await self._machine.close(error)

    async def _try_to_record(self, ending: Ending) -> bool:
        with logging_failure("recording a sandbox's end"):
            await self._record_ending(ending)
        return self._state is TERMINATED

    async def _record_ending(self, ending: Ending) -> None:
        self._require_legal(TERMINATED)
        store = self._runtime.store
        await store.database.run(records.end, self.id, ending, self._sandbox.spec)
        self._ending = ending
        self._move(TERMINATED)
        store.schedule_collection()
        metrics.ENDINGS.labels(ending.reason, ending.fault).inc()
        fields = {"sandboxID": self.id, "reason": ending.reason, "fault": ending.fault}
        log.info("a sandbox ended: %s", ending.message, extra={"fields": fields})

    def _attach(self, machine: MicroVm) -> None:
        self._machine = machine
        self._observer = Observer(self._runtime, self._sandbox, machine, self.tasks)

    def _require_legal(self, state: InstanceState) -> None:
        if state not in LEGAL_MOVES[self._state]:
            raise AssertionError(f"sandbox {self.id} cannot go from {self._state} to {state}")

    def _move(self, state: InstanceState) -> None:
        self._require_legal(state)
        self._state = state
        if self.is_live or state is TERMINATING:
            self._instances.by_id[self.id] = self
        else:
            self._instances.by_id.pop(self.id, None)
        if not self.is_live:
            self.tasks.cancel_soon()
        self.next_change.set_result(None)
        self.next_change = asyncio.Future()


class InstanceTable:
    """The instances of all sandboxes that the catalog has as running, and every sandbox's lock.

    A paused sandbox takes no memory here: it has an instance only during an operation on it.
    """

    def __init__(self, runtime: RuntimeContext) -> None:
        self._runtime = runtime
        # Each instance enters and leaves this by itself, as its state changes.
        self.by_id: dict[str, Instance] = {}
        # Its keys are sandboxes' IDs. It opens once the node has recovered.
        self.operations = KeyedExecutor(is_open=False)

    @property
    def sweep_seconds(self) -> float:
        """The least time between two visits to every sandbox, so that they cost a fixed share."""
        return len(self.by_id) / _VISITS_PER_SECOND

    def live(self) -> list[Instance]:
        """List the sandboxes that clients see as running."""
        return [instance for instance in self.by_id.values() if instance.is_live]

    def running(self) -> list[Instance]:
        """List the sandboxes that have a VMM."""
        return [instance for instance in self.by_id.values() if instance.state is RUNNING]

    def find(self, sandbox_id: str) -> Instance | None:
        """Return a live sandbox's instance. Raise if it is another owner's, or is TERMINATING."""
        instance = self.by_id.get(sandbox_id)
        if instance and not owners.may_see(instance.sandbox.spec.owner):
            raise endings.unknown(sandbox_id)
        if instance and instance.ending:
            raise NotRunning(sandbox_id, str(instance.ending))
        return instance

    async def load(self, sandbox_id: str) -> Instance:
        """Return the instance of a live or a paused sandbox. The caller holds its lock."""
        if instance := self.find(sandbox_id):
            return instance
        sandbox = await self._runtime.store.database.run(records.get, sandbox_id)
        if sandbox.state is not State.PAUSED:
            # Its head may be older than what its client has seen, and must never be restored.
            raise NotRunning(sandbox_id, str(endings.NODE_LOST))
        return Instance(self._runtime, self, sandbox, PAUSED)

    async def give_up(self, sandbox_id: str, ending: Ending) -> None:
        """End a sandbox that the cluster has already declared lost."""
        instance = self.by_id.get(sandbox_id)
        if instance and instance.machine.is_alive:
            # The VMM may be suspended, with an operation that holds the lock waiting for it.
            instance.kill_reason = ending
            await instance.machine.vm.jail.process.kill()
        async with self.operations.lock(sandbox_id):
            with contextlib.suppress(NotRunning):
                instance = await self.load(sandbox_id)
                await instance.terminate(ending)
