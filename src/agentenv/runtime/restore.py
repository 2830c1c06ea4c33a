"""Restores: how a snapshot becomes a running guest, for a create, resume, fork, rewind or wake."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, replace
from enum import Enum, auto

from agentenv import metrics
from agentenv.background import Tasks
from agentenv.errors import AenvError, GuestError, Rewound, StorageError, VmmError
from agentenv.runtime import guest_setup, records
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending, Fault, Reason
from agentenv.runtime.group_links import GroupLinks
from agentenv.runtime.instance import RUNNING, STARTING, Instance
from agentenv.runtime.microvm import MicroVm, choose_origin
from agentenv.runtime.ownership import Ownership
from agentenv.runtime.records import Sandbox
from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.storage.snapshots.records import is_durable
from agentenv.tasks import gather_all, log_failure, logging_failure, undone_on_failure


class Purpose(Enum):
    """Why a snapshot is restored."""

    CREATE = auto()
    FORK = auto()
    RESUME = auto()
    # The sandbox goes on from its own head, in the network that it still has.
    WAKE = auto()
    # The sandbox leaves its own head for another snapshot, which may be a fresh boot of its disk.
    REWIND = auto()


@dataclass(frozen=True)
class RestoreRequest:
    """What to restore, and why."""

    purpose: Purpose
    # The record that the sandbox is to have. Its binding names the snapshot.
    sandbox: Sandbox
    event: str | None
    # How long the sandbox may run from now on. With None, it keeps its deadline.
    seconds: int | None = None
    # A template's guest may have been run ahead of need. A user's snapshot must start exactly.
    is_template: bool = False
    # Whether the extension hears `start-fresh` rather than `start-resume`.
    is_cold: bool = False
    # The forks of one group wait for each other here, since a guest that runs would take the CPU
    # from those that are still being restored. One that has failed arrives too.
    siblings: asyncio.Barrier | None = None
    # What the sandbox's transcript says of it, unless it is only a resume.
    step: Step | None = None

    @property
    def mounts(self) -> tuple[records.Mount, ...]:
        """The volumes to mount. A guest that goes on from its own past has them already."""
        if self.purpose in (Purpose.CREATE, Purpose.REWIND):
            return self.sandbox.spec.options.mounts
        return ()

    @property
    def runs_before_commit(self) -> bool:
        """Whether the guest must prove that it runs, with its volumes, before the commit.

        Otherwise the catalog learns of the VMM first, so that a crash of the server never makes a
        guest repeat its past.
        """
        return self.purpose is Purpose.REWIND or bool(self.mounts)


class Restorer:
    """The one path by which a sandbox gets a running guest."""

    def __init__(
        self,
        runtime: RuntimeContext,
        ownership: Ownership,
        admission: Admission,
        pools: Pools,
        links: GroupLinks,
    ) -> None:
        self._links = links
        self._runtime = runtime
        self._store = runtime.store
        self._ownership = ownership
        self._admission = admission
        self._pools = pools
        self._discards = Tasks()

    async def restore(self, instance: Instance, request: RestoreRequest) -> None:
        """Give a sandbox a running guest, and move it to RUNNING. The caller holds the lock.

        If this raises, a new sandbox has ended or never existed, and any other is as it was.
        """
        is_rewind = request.purpose is Purpose.REWIND and instance.state is RUNNING
        was_warm = is_rewind and instance.machine.has_served and instance.machine.can_reload
        discard = await self._restore(instance, request)
        if discard and was_warm and not instance.machine.has_served and not request.mounts:
            await self._return_to_own_vmm(instance, request, discard)
        # Only now, since a guest whose peers have heard from it must not be set back again.
        if request.purpose is not Purpose.WAKE:
            await self._links.link(instance)

    async def _return_to_own_vmm(
        self, instance: Instance, rewind: RestoreRequest, discard: asyncio.Task[None]
    ) -> None:
        """Repeat a rewind, into the VMM that it has just left, which has the translated code.

        That VMM could not be reloaded first, since a rewind that fails must leave its guest whole.
        """
        with instance.machine.envd.held(), logging_failure("going back to a sandbox's own VMM"):
            await asyncio.wait([discard])
            if await self._pools.kept.has_warm(instance.sandbox.spec.owner, instance.machine.head):
                await self._restore(instance, replace(rewind, event=None, step=None))

    async def _restore(
        self, instance: Instance, request: RestoreRequest
    ) -> asyncio.Task[None] | None:
        """Do the work of `restore`. Return the task that disposes of a guest that was replaced."""
        discard = None
        before, hooks = instance.sandbox, self._runtime.hooks
        is_new, is_wake = instance.state is STARTING, request.purpose is Purpose.WAKE
        old_machine = instance.machine if instance.is_live else None

        async with contextlib.AsyncExitStack() as undo:
            machine = await self._prepare_with_siblings(instance, request)
            undo.push_async_callback(machine.drop_vm if is_wake else machine.abandon)
            sandbox = request.sandbox.as_running(machine.binding)
            must_announce = not machine.is_announced
            if must_announce:
                # The extension tells one run of a sandbox from the next by this time.
                sandbox = replace(sandbox, resumed_at=now())
                undo.push_async_callback(hooks.stop, sandbox)
                await hooks.start(sandbox, machine.vm.jail.process.pid, is_fresh=request.is_cold)
            if request.seconds is not None:
                sandbox = replace(sandbox, ends_at=records.deadline(request.seconds))
            if is_wake:
                await instance.transition(RUNNING, sandbox, _wake_event(before, sandbox))
            else:
                await self._claim_and_commit(instance, request, sandbox, machine)
            undo.pop_all()

        machine.is_announced = True
        instance.idle_since = time.monotonic()
        if old_machine and old_machine is not machine:
            old_machine.likely_next = machine.head
            discarding = self._discard(old_machine, before)
            discard = self._discards.start(discarding, "discarding a rewound guest")
        elif old_machine and must_announce:
            self._discards.start(hooks.stop(before), "telling the extension of a stop")
        if not request.runs_before_commit:
            await self._run_committed(instance, before, is_new=is_new, is_wake=is_wake)
        if is_new:
            machine.envd.release()
        else:
            admit = functools.partial(self._admit_requests, machine, request.purpose)
            instance.tasks.supervise(admit, "syncing a restored sandbox's record")
        return discard

    async def wake(self, instance: Instance) -> None:
        """Give a hibernating sandbox a VMM again. The caller holds the lock.

        If this raises, the sandbox sleeps on, unless its snapshot has been lost.
        """
        if instance.is_hibernating:
            async with instance.terminating_if_lost():
                with metrics.timing("wake"):
                    request = RestoreRequest(Purpose.WAKE, instance.sandbox, None)
                    await self.restore(instance, request)

    async def require_room(self, sandbox: Sandbox, *, is_new: bool) -> None:
        """Refuse a start early, before any work, if its commit would refuse it."""
        self._ownership.require_lease()
        if sandbox.spec.owner:
            await self._store.database.run(records.require_quota, sandbox, is_new=is_new)

    async def close(self) -> None:
        """Wait until the guests that rewinds have left behind are gone."""
        await self._discards.join()

    async def _prepare_with_siblings(self, instance: Instance, request: RestoreRequest) -> MicroVm:
        try:
            return await self._prepare(instance, request)
        finally:
            if request.siblings:
                await request.siblings.wait()

    async def _prepare(self, instance: Instance, request: RestoreRequest) -> MicroVm:
        """Return a stopped microVM that has the snapshot's state."""
        if request.purpose is not Purpose.WAKE:
            await self.require_room(request.sandbox, is_new=instance.state is STARTING)
        if request.purpose is Purpose.REWIND:
            await self._pools.kept.reuse_paused(instance.sandbox)
        # A dead blockd is replaced only after all that ran on it have ended, under their locks.
        if instance.state is not RUNNING:
            await self._store.layers.blockd.wait_for_restart()
        frozen_layers = set(self._store.views.frozen)
        try:
            return await self._load(instance, request)
        except (VmmError, StorageError) as error:
            # A stopped VMM that held the snapshot's memory may have gone in the meantime.
            head = request.sandbox.binding.head
            if not await self._store.wait_for_second_try(head, frozen_layers):
                raise
            log_failure("restoring from a stopped VMM's memory", error)
        return await self._load(instance, request)

    async def _load(self, instance: Instance, request: RestoreRequest) -> MicroVm:
        """Wait for admission, and load the snapshot into the readiest VMM that will do."""
        sandbox, is_wake = request.sandbox, request.purpose is Purpose.WAKE
        async with self._admission.slot(is_waking=is_wake):
            head = await self._store.manifest(sandbox.binding.head)
            self._runtime.driver_for(head.platform)  # It raises if no VMM here can restore it.
            if is_wake:
                # Pooled VMMs are in other networks, and this one has its clients' connections.
                machine = instance.machine
                async with undone_on_failure(machine.drop_vm):
                    await machine.restore(head, sandbox.binding.origin or machine.origin_to_keep)
                return machine

            machine = await self._take_readiest(request, head)
            async with undone_on_failure(machine.abandon):
                await machine.network.apply(sandbox.spec.options)
            machine.network.hosts = functools.partial(self._links.hosts_for, instance)
            machine.envd.resume_from(sandbox.received)
            return machine

    async def _take_readiest(self, request: RestoreRequest, head: Manifest) -> MicroVm:
        """Return a microVM with the state of `head`: a paused, used, warm, staged or new one."""
        pools, sandbox, purpose = self._pools, request.sandbox, request.purpose
        owner, options = sandbox.spec.owner, sandbox.spec.options
        machine, history = None, None
        if purpose is Purpose.RESUME:
            machine = await pools.kept.take_paused(sandbox)
        elif purpose is Purpose.CREATE:
            history = pools.history(owner, head, is_template=request.is_template)
        head = history.start if history else head

        with self._store.refs.take(head.id):
            machine = machine or await pools.kept.take_used(owner, head)
            if not machine and history:
                machine = pools.take_warm(owner, history, options.policy)
            if not machine:
                guests = request.siblings.parties if request.siblings else 1
                origin = await choose_origin(self._runtime, head, sandbox.binding.origin, guests)
                machine = await pools.take_staged(origin, options, refill=not history)
                async with undone_on_failure(machine.abandon):
                    await machine.load(head)
        if history:
            history.follow(machine.envd)
        if purpose is not Purpose.RESUME:
            machine.likely_next = None if purpose is Purpose.FORK else head.id
        return machine

    async def _claim_and_commit(
        self, instance: Instance, request: RestoreRequest, sandbox: Sandbox, machine: MicroVm
    ) -> None:
        needs = records.quota_needs(sandbox, is_new=instance.state is STARTING)
        async with self._ownership.claim(sandbox, needs):
            if request.runs_before_commit:
                await self._run_and_mount(instance, request, machine)
            # Clients can find the guest from the commit on, but must not reach it yet. `restore`
            # releases this hold once the guest runs.
            machine.envd.hold()
            await instance.transition(
                RUNNING, sandbox, request.event, machine=machine, step=request.step
            )

    async def _run_and_mount(
        self, instance: Instance, request: RestoreRequest, machine: MicroVm
    ) -> None:
        steps = [machine.resume()]
        if instance.is_live:
            # This is the last chance to read the console of the guest that is left behind.
            steps.append(instance.observer.record())
        try:
            await gather_all(*steps)
            machine.envd.begin_handshake(is_new_guest=True)
            await guest_setup.mount(machine.envd, request.mounts)
        except AenvError as error:
            if instance.state is STARTING:
                with logging_failure("recording a failed start"):
                    await instance.terminate(_start_failure(error))
            raise

    async def _run_committed(
        self, instance: Instance, before: Sandbox, *, is_new: bool, is_wake: bool
    ) -> None:
        machine = instance.machine
        try:
            await machine.resume()
        except AenvError as error:
            if is_new:
                await instance.terminate(_start_failure(error))
            else:
                # The origin that it had before may have been deleted since the commit.
                origin = before.binding.origin and machine.binding.origin
                binding = replace(before.binding, origin=origin)
                await instance.fall_back(replace(before, binding=binding), error)
                # Where it hibernates again, it has taken a hold of its own on requests.
                machine.envd.release()
            raise
        machine.envd.begin_handshake(is_new_guest=not is_wake)

    async def _admit_requests(self, machine: MicroVm, purpose: Purpose) -> None:
        """Let clients reach a restored guest once its commit would survive a crash of the host.

        Otherwise the sandbox could come back as it was before, silently without its later work. A
        snapshot that is not durable yet needs no sync: after such a crash it is reported as lost.
        """
        database = self._store.database
        if purpose is Purpose.REWIND or await database.run(is_durable, machine.head):
            await database.sync()
        machine.envd.release()

    async def _discard(self, machine: MicroVm, sandbox: Sandbox) -> None:
        error, kept = (
            Rewound(f"sandbox {sandbox.id} was rewound while this was under way"),
            self._pools.kept,
        )
        if kept.would_reuse(machine):
            await kept.keep_used(await machine.pass_on(error), sandbox.spec.owner)
        else:
            await machine.discard(error)
        self._store.schedule_collection()
        await self._runtime.hooks.stop(sandbox)


def _start_failure(error: AenvError) -> Ending:
    # A guest refuses a mount only at a path that its client should not have given.
    fault = Fault.WORKLOAD if isinstance(error, GuestError) else Fault.PLATFORM
    return Ending(Reason.START_FAILURE, fault, f"it did not start: {error}")


def _wake_event(asleep: Sandbox, awake: Sandbox) -> str | None:
    seconds = (awake.hibernated_for - asleep.hibernated_for) / 10**6
    return f"woken after {seconds:.1f} s, in which its programs stood still" if seconds else None
