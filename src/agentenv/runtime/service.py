"""What clients can do with sandboxes: create, resume, pause, snapshot, rewind and kill."""

import contextlib
import functools
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentenv import logs
from agentenv.background import Tasks
from agentenv.config.storage import Durability
from agentenv.errors import AenvError, Conflict, InvalidRequest, NotRunning, prefix_errors
from agentenv.runtime import booting, endings, records
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.pools import Pools
from agentenv.runtime.capacity.reclaim import MemoryReclaimer
from agentenv.runtime.checkpoint import Then, checkpoint, pause
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import EndedSandbox, Ending
from agentenv.runtime.group_links import GroupLinks
from agentenv.runtime.instance import IS_PAUSED, PAUSED, RUNNING, STARTING, Instance, InstanceTable
from agentenv.runtime.ownership import Ownership
from agentenv.runtime.records import (
    Membership,
    Sandbox,
    SandboxSpec,
    SnapshotOptions,
    State,
    VmBinding,
)
from agentenv.runtime.recovery import recover
from agentenv.runtime.restore import Purpose, Restorer, RestoreRequest
from agentenv.runtime.supervisor import Supervisor
from agentenv.runtime.telemetry.stalls import StallMeter
from agentenv.runtime.telemetry.starts import StartLog
from agentenv.runtime.telemetry.transcript import Step
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import MachineSize, Manifest
from agentenv.storage.snapshots.names import NamedSnapshot, TaggedSnapshot
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.tasks import ConcurrencyLimiter, gather_all

log = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")

# The lifetime of a paused sandbox that is rewound without a timeout, as for a connect.
_DEFAULT_SECONDS = 300


def _operation(
    method: Callable[Concatenate["SandboxService", str, P], Awaitable[T]],
) -> Callable[Concatenate["SandboxService", str, P], Coroutine[Any, Any, T]]:
    """Make a method hold the lock that its first argument names, and outlast a cancelled caller."""

    @functools.wraps(method)
    async def run(self: "SandboxService", key: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._operations.run(key, lambda: method(self, key, *args, **kwargs))

    return run


class SandboxService:
    """A node's sandboxes. A change to one sandbox happens whole or not at all."""

    def __init__(
        self,
        runtime: RuntimeContext,
        instances: InstanceTable,
        admission: Admission,
        ownership: Ownership,
    ) -> None:
        self.admission = admission
        self.ownership = ownership
        self.pools = Pools(runtime, admission)
        self.reclaimer = MemoryReclaimer(runtime, instances, admission, self.pools)
        self.stalls = StallMeter(instances, runtime.load)
        self.starts = StartLog()
        self._runtime = runtime
        self._store = runtime.store
        self._database = runtime.store.database
        self.instances = instances
        self._operations = instances.operations
        self.links = GroupLinks(runtime, instances)
        self._restorer = Restorer(runtime, ownership, admission, self.pools, self.links)
        self._supervisor = Supervisor(runtime, instances, ownership, self._restorer, self.pools)
        self._tasks = Tasks()

    async def open(self, vms: Mapping[str, Vm]) -> None:
        """Adopt the sandboxes that an earlier server left in `vms`, and let operations begin."""
        await self.admission.measure()
        await recover(self._runtime, self.instances, vms)
        self._supervisor.start()
        for instance in self.instances.live():
            self._supervisor.watch(instance)
            await self.links.link(instance)
        self.reclaimer.start()
        self.ownership.start()
        self._runtime.recorder.start()
        self._tasks.every(self.stalls.interval, self.stalls.sample_all, "measuring stalls")
        self._operations.is_open.set()

    # Looking sandboxes up.

    async def get(self, sandbox_id: str) -> Sandbox:
        """Return a sandbox's record, or raise NotRunning with the reason why there is none."""
        if instance := self.instances.find(sandbox_id):
            return instance.sandbox
        await self.ownership.refresh(sandbox_id)
        return await self._database.run(records.get, sandbox_id)

    async def ending_of(self, sandbox_id: str) -> EndedSandbox | None:
        """Return why a sandbox has ended, or None if it is live or paused."""
        if not self.find_instance(sandbox_id):
            # A client can hear of an end before the operation that causes it is over.
            async with self._operations.lock(sandbox_id):
                instance = self.instances.by_id.get(sandbox_id)
                if instance and instance.ending and owners.may_see(instance.sandbox.spec.owner):
                    spec, ending = instance.sandbox.spec, instance.ending
                    return EndedSandbox(sandbox_id, spec.owner, now(), ending, spec.metadata)
                if ended := await self._database.run(endings.find, sandbox_id):
                    return ended
        await self.get(sandbox_id)
        return None

    def find_instance(self, sandbox_id: str) -> Instance | None:
        """Return a sandbox's instance if the sandbox is live."""
        instance = self.instances.by_id.get(sandbox_id)
        return instance if instance and instance.is_live else None

    async def instance(self, sandbox_id: str, *, auto_resume: bool = False) -> Instance:
        """Return a live sandbox's instance. With `auto_resume`, resume one that asked for that."""
        if auto_resume and not self.find_instance(sandbox_id):
            paused = await self.get(sandbox_id)
            seconds = paused.spec.options.wake_seconds
            if seconds and (await self._store.manifest(paused.binding.head)).platform:
                await self.connect(sandbox_id, seconds, True, {})
        if instance := self.find_instance(sandbox_id):
            return instance
        # It may be resuming.
        async with self._operations.lock(sandbox_id):
            return await self._require_live(sandbox_id)

    async def _require_live(self, sandbox_id: str) -> Instance:
        if instance := self.find_instance(sandbox_id):
            return instance
        await self.get(sandbox_id)
        raise NotRunning(sandbox_id, IS_PAUSED)

    async def _acquire(self, sandbox_id: str) -> Instance:
        """Return a sandbox's instance in order to change it, taking it from other nodes."""
        if sandbox_id not in self.instances.by_id:
            await self.ownership.acquire(sandbox_id)
        return await self.instances.load(sandbox_id)

    def _new_instance(self, spec: SandboxSpec, binding: VmBinding, key: str | None) -> Instance:
        sandbox = Sandbox(names.new_id(), spec, State.RUNNING, now(), 0, binding, key)
        logs.sandbox_id.set(sandbox.id)
        return Instance(self._runtime, self.instances, sandbox, STARTING)

    async def _restore(self, instance: Instance, request: RestoreRequest) -> None:
        was_live = instance.is_live
        with self.starts.counting(request.sandbox.spec.owner):
            await self._restorer.restore(instance, request)
        if not was_live:
            self._supervisor.watch(instance)

    # Starting them.

    async def create(
        self,
        named: NamedSnapshot,
        snapshot_id: str,
        spec: SandboxSpec,
        seconds: int,
        idempotency_key: str | None = None,
        *,
        is_cold: bool = False,
    ) -> Sandbox:
        """Start a sandbox from a name's snapshot, or from a variant of it.

        A repeated `idempotency_key` gives the earlier sandbox.
        """
        key = owners.scoped(idempotency_key) if idempotency_key else None
        instance = self._new_instance(spec, VmBinding(snapshot_id), key)
        is_template, step = named.recipe is not None, Step.from_snapshot("created", named)
        request = RestoreRequest(
            Purpose.CREATE, instance.sandbox, "created", seconds, is_template, is_cold, step=step
        )
        return await self._create_once(f"create {key or instance.id}", instance, request)

    @_operation
    async def _create_once(self, _: str, instance: Instance, request: RestoreRequest) -> Sandbox:
        key = instance.sandbox.idempotency_key
        earlier = await self._database.run(records.with_key, key) if key else None
        if earlier:
            if earlier.spec != instance.sandbox.spec:
                raise Conflict(
                    "this Idempotency-Key was used for a different sandbox;"
                    " send a new key with each new request"
                )
            logs.sandbox_id.set(earlier.id)
            return await self.get(earlier.id)
        async with self._operations.lock(instance.id):
            await self._restore(instance, request)
        return instance.sandbox

    @_operation
    async def connect(
        self, sandbox_id: str, seconds: int, memory: bool, size: Mapping[str, int | None]
    ) -> tuple[Sandbox, bool]:
        """Resume a paused sandbox, or extend a live one's deadline. Say whether it was resumed.

        Without `memory`, or if none was kept, the sandbox boots from its disk. Only then may `size`
        change its `vcpus` and `memory_mib`.
        """
        instance = await self._acquire(sandbox_id)
        sandbox = instance.sandbox
        changes: dict[str, Any] = {name: value for name, value in size.items() if value is not None}
        spec = replace(sandbox.spec, **changes)
        async with instance.terminating_if_lost():
            must_boot = False
            if instance.state is PAUSED:
                has_memory = bool((await self._store.manifest(sandbox.binding.head)).platform)
                must_boot = not (memory and has_memory)
            if spec != sandbox.spec and not must_boot:
                raise InvalidRequest(
                    "a sandbox changes its size only as it boots again; pause it,"
                    " and resume it with memory: false"
                )
            if instance.is_live:
                ends_at = max(sandbox.ends_at, records.deadline(seconds))
                await instance.update(replace(sandbox, ends_at=ends_at))
                return instance.sandbox, False
            if must_boot:
                await self._boot_again(instance, spec, seconds)
            else:
                request = RestoreRequest(Purpose.RESUME, sandbox, "resumed", seconds)
                await self._restore(instance, request)
        return instance.sandbox, True

    async def _boot_again(self, instance: Instance, spec: SandboxSpec, seconds: int) -> None:
        """Boot a paused sandbox's disk into a new snapshot, and rewind the sandbox to that."""
        sandbox = replace(instance.sandbox, spec=spec, received={})
        size = MachineSize(vcpus=spec.vcpus, memory_mib=spec.memory_mib)
        await self._restorer.require_room(sandbox, is_new=False)
        async with self.admission.slot():
            booted = await booting.reboot(
                self._runtime, sandbox.binding.head, size, is_template=False
            )
        with booted:
            sandbox = replace(sandbox, binding=VmBinding(booted.id))
            request = RestoreRequest(Purpose.REWIND, sandbox, "booted again", seconds)
            await self._restore(instance, request)

    @_operation
    async def rewind(
        self,
        sandbox_id: str,
        head: Manifest,
        named: NamedSnapshot,
        seconds: int | None,
        membership: Membership | None = None,
    ) -> Sandbox:
        """Swap a sandbox's guest for a snapshot's. Without `seconds`, it keeps its deadline."""
        instance = await self._acquire(sandbox_id)
        if seconds is None and instance.state is PAUSED:
            seconds = _DEFAULT_SECONDS
        options = instance.sandbox.spec.options
        spec = replace(
            instance.sandbox.spec,
            vcpus=head.size.vcpus,
            memory_mib=head.size.memory_mib,
            disk_mib=head.root_size >> 20,
            options=options.in_group(membership) if membership else options,
        )
        binding = VmBinding(head.id, instance.sandbox.binding.origin)
        sandbox = replace(instance.sandbox.awake(), spec=spec, binding=binding, received={})
        event, step = f"rewound to {named.reference}", Step.from_snapshot("rewound", named)
        request = RestoreRequest(Purpose.REWIND, sandbox, event, seconds, step=step)
        await self._restore(instance, request)
        return instance.sandbox

    async def wake(self, instance: Instance) -> None:
        """Make sure that a live sandbox has a VMM, for a request to its guest."""
        if instance.is_hibernating:
            await self._operations.single_flight(instance.id, lambda: self._restorer.wake(instance))

    async def start_new(
        self, spec: SandboxSpec, binding: VmBinding, event: str, **request: Any
    ) -> Sandbox:
        """Start a sandbox whose guest goes on from another's. `request` is of `RestoreRequest`."""
        instance = self._new_instance(spec, binding, None)
        async with self._operations.lock(instance.id):
            await self._restore(
                instance, RestoreRequest(Purpose.FORK, instance.sandbox, event, **request)
            )
        return instance.sandbox

    async def add_paused(
        self, sandbox: Sandbox, event: str, step: Step, needs: dict[Quota, int]
    ) -> None:
        """Add a paused sandbox that has never run, if its owner's quotas have room for `needs`."""
        instance = Instance(self._runtime, self.instances, sandbox, STARTING)
        async with self._operations.lock(sandbox.id), self.ownership.claim(sandbox, needs):
            await instance.transition(PAUSED, sandbox, event, step=step)

    @contextlib.asynccontextmanager
    async def checkpointed(self, sandbox_id: str) -> AsyncIterator[Sandbox]:
        """Make a sandbox's head have all of its state, and yield its record, under its lock."""
        async with self._operations.lock(sandbox_id):
            instance = self.find_instance(sandbox_id)
            if instance and instance.state is RUNNING:
                await checkpoint(self._runtime, instance, Then.CONTINUE)
            yield instance.sandbox if instance else await self.get(sandbox_id)

    # Saving them.

    async def pause(
        self,
        sandbox_id: str,
        *,
        memory: bool = True,
        checked: bool = False,
        goal: Durability | None = None,
    ) -> None:
        """Pause a live sandbox. If `checked`, or without `memory`, its guest must answer first."""
        head = await self._pause(sandbox_id, memory, checked)
        await self.wait_for_pause(sandbox_id, head, goal or self._store.settings.wait_for)

    @_operation
    async def _pause(self, sandbox_id: str, memory: bool, checked: bool) -> str:
        instance = self.find_instance(sandbox_id)
        if not instance:
            await self.get(sandbox_id)
            raise Conflict(f"sandbox {sandbox_id} is already paused")
        if checked or not memory:
            await self._flush_disk(instance)
        then = Then.PAUSE if memory else Then.PAUSE_WITHOUT_MEMORY
        await pause(self._runtime, instance, then, self.pools.kept)
        self.pools.expect_resume(instance.sandbox)
        return instance.sandbox.binding.head

    @_operation
    async def pause_for_transit(self, sandbox_id: str) -> int | None:
        """Pause a sandbox for a move, and return the seconds that it had left if it was live."""
        instance = self.find_instance(sandbox_id)
        if not instance:
            return None
        seconds = max(1, math.ceil((instance.sandbox.ends_at - now()) / 10**6))
        await pause(self._runtime, instance, Then.PAUSE_FOR_TRANSIT)
        return seconds

    async def _flush_disk(self, instance: Instance) -> None:
        await self._restorer.wake(instance)
        await instance.machine.flush_disk()

    async def wait_for_pause(self, sandbox_id: str, snapshot_id: str, goal: Durability) -> None:
        """Wait until a paused sandbox's snapshot is as safe as `goal` says."""
        if goal != "usable":
            await self._store.wait_until_durable(snapshot_id)
        if goal == "published":
            with prefix_errors("the snapshot is durable but not yet published"):
                await self.ownership.publish(sandbox_id)

    async def snapshot(
        self, sandbox_id: str, options: SnapshotOptions, goal: Durability | None = None
    ) -> TaggedSnapshot:
        """Save a sandbox's present state for its user, and wait until that is as safe as `goal`."""
        snapshot = await self._snapshot(sandbox_id, options)
        await self._runtime.repository_sync.wait(snapshot.handle, goal)
        return snapshot

    @_operation
    async def _snapshot(self, sandbox_id: str, options: SnapshotOptions) -> TaggedSnapshot:
        memory = options.memory
        if options.name:
            await self._database.run(names.check_usable, options.name)
        instance = self.find_instance(sandbox_id)
        if not memory:
            instance = await self._require_live(sandbox_id)
            await self._flush_disk(instance)
        is_fresh = bool(instance and instance.state is RUNNING)
        if instance and is_fresh:
            await checkpoint(self._runtime, instance, Then.CONTINUE)

        # Whatever its state, the sandbox's head now has all of it.
        sandbox = instance.sandbox if instance else await self.get(sandbox_id)
        with contextlib.ExitStack() as refs:
            ref = refs.enter_context(self._store.refs.take(sandbox.binding.head))
            if not memory:
                ref = refs.enter_context(await self._store.derive(ref.id))
            elif not is_fresh:
                ref = refs.enter_context(await self.unnamed_head(sandbox))
            return await self._database.run(records.name_snapshot, sandbox, ref.id, options)

    async def unnamed_head(self, sandbox: Sandbox) -> SnapshotRef:
        """Return a locked sandbox's head, or a copy if the head cannot become a new snapshot."""
        inheritance = sandbox.spec.inheritance
        with contextlib.ExitStack() as refs:
            ref = refs.enter_context(self._store.refs.take(sandbox.binding.head))
            is_named = await self._database.run(names.has_tag, ref.id)
            if is_named or (await self._store.manifest(ref.id)).inheritance != inheritance:
                # A snapshot never changes, and has one place in the tree, so this needs a copy.
                ref = refs.enter_context(await self._store.duplicate(ref.id, inheritance))
                if instance := self.find_instance(sandbox.id):
                    binding = replace(sandbox.binding, head=ref.id)
                    await instance.update(replace(sandbox, binding=binding))
            return ref.clone()

    # Changing and ending them.

    @_operation
    async def set_timeout(self, sandbox_id: str, seconds: int, *, may_shorten: bool = True) -> None:
        """Set a live sandbox's deadline to so many seconds from now."""
        instance = await self._require_live(sandbox_id)
        ends_at = records.deadline(seconds)
        if not may_shorten:
            ends_at = max(ends_at, instance.sandbox.ends_at)
        await instance.update(replace(instance.sandbox, ends_at=ends_at))
        if may_shorten:
            instance.machine.envd.stalls.repay(math.inf)

    @_operation
    async def reconfigure(self, sandbox_id: str, /, event: str, **changes: object) -> None:
        """Change a sandbox's options, whether it is live or paused."""
        instance = await self._acquire(sandbox_id)
        changed = instance.sandbox.with_options(**changes)
        if not instance.is_live:
            await instance.update(changed, event)
            return
        # The policy is enforced first, so that the catalog never shows one that is not in force.
        await instance.machine.network.apply(changed.spec.options)
        try:
            await instance.update(changed, event)
        except AenvError as error:
            await self._undo_policy(instance, error)
            raise
        finally:
            if "membership" in changes:
                await self.links.link(instance)

    async def _undo_policy(self, instance: Instance, cause: AenvError) -> None:
        try:
            await instance.machine.network.apply(instance.sandbox.spec.options)
        except AenvError as error:
            log.error("sandbox %s has a network policy that it must not: %s", instance.id, error)
            await instance.terminate(Ending.of_loss(cause))

    async def patch_extension(self, sandbox_id: str, patch: dict[str, Any]) -> dict[str, Any]:
        """Have the operator's extension change a sandbox's parameters, and return the new ones."""
        params = await self._runtime.hooks.patch(await self.get(sandbox_id), patch)
        await self.reconfigure(sandbox_id, "its extension's parameters changed", extension=params)
        return params

    @_operation
    async def kill(self, sandbox_id: str, ending: Ending = endings.KILLED) -> None:
        """End a sandbox, whether it is live or paused."""
        instance = await self._acquire(sandbox_id)
        await instance.terminate(ending, self.pools.kept)
        await self.pools.kept.reuse_paused(instance.sandbox)

    # Stopping the node.

    async def pause_all(self) -> None:
        """Close the service and pause every live sandbox. One that cannot be paused runs on."""
        limiter = ConcurrencyLimiter()

        async def pause_one(instance: Instance) -> None:
            async with limiter.slot(), self._operations.lock(instance.id):
                if instance.is_live:
                    await pause(self._runtime, instance)

        await self.close()
        if live := self.instances.live():
            log.warning("pausing the sandboxes that run (%d), and storing them", len(live))
            await gather_all(*map(pause_one, live))
            await self._runtime.recorder.flush()
            await self._runtime.cleanup.finish()

    async def close(self) -> None:
        """Refuse new operations, finish those under way, and stop all background work."""
        self.admission.close()
        await self._operations.close()
        await self._restorer.close()
        await self.reclaimer.close()
        await self._supervisor.close()
        await self._tasks.cancel()
        await self.pools.close()
        await self.ownership.stop()
        await self._runtime.recorder.close()
        await self._runtime.cleanup.finish()
