"""Checkpoints: how a running guest becomes a snapshot, for a pause, a hibernation or a fork."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass, replace
from enum import Enum, auto

from agentenv.errors import AenvError, NotRunning
from agentenv.runtime.capacity.kept import KeptVms
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.instance import (
    HIBERNATED,
    IS_PAUSED,
    PAUSED,
    RESTORING,
    RUNNING,
    Instance,
    InstanceState,
)
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.records import Sandbox, VmBinding
from agentenv.storage.layers.extents import ExtentTable, data_size
from agentenv.storage.layers.store import Layer, new_layer_id
from agentenv.storage.snapshots.manifest import Inheritance, Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import CapturedState, PendingSnapshot
from agentenv.storage.snapshots.views import FrozenPages, View
from agentenv.storage.snapshots.writeback import FrozenVm
from agentenv.tasks import gather_all, log_failure, logging_failure


class Then(Enum):
    """What becomes of a sandbox after its checkpoint."""

    CONTINUE = auto()
    # It goes on in a fresh VMM, which has none of the old one's translated code.
    RENEW = auto()
    HIBERNATE = auto()
    PAUSE = auto()
    # Its stopped guest is kept too, for a resume to continue.
    PAUSE_IN_PLACE = auto()
    PAUSE_WITHOUT_MEMORY = auto()
    # It is paused only so that another node can resume it.
    PAUSE_FOR_TRANSIT = auto()


class MemoryMode(Enum):
    """How a checkpoint takes the memory that the guest has changed."""

    # Nothing is copied. The stopped VMM becomes the snapshot's newest layer, and is written to a
    # file in the background. A guest that is to go on needs a fresh VMM.
    HAND_OVER = auto()
    # The pages are written to a layer while the guest is stopped. The same VMM can go on.
    COPY = auto()
    # The snapshot is only a disk.
    DISCARD = auto()


@dataclass(frozen=True)
class _Capture:
    """A stopped guest's state, which the catalog does not have yet."""

    snapshot: PendingSnapshot
    mode: MemoryMode
    # The disk's revision in the snapshot, and the empty layer for the writes that follow it.
    disk_revision: int
    next_upper: str | None


async def checkpoint(
    runtime: RuntimeContext, instance: Instance, then: Then, event: str | None = None
) -> MicroVm | None:
    """Make a new snapshot the head of a RUNNING sandbox, and move the sandbox on as `then` says.

    One transaction adds the snapshot and saves the sandbox's new state. If anything fails before
    it, this raises and the guest runs on. After it, nothing raises. The caller holds the lock.
    After a pause in place it returns the stopped guest, which is then the caller's to close.
    """
    kept = None
    machine, vm, origin = instance.machine, instance.machine.vm, instance.sandbox.binding.origin
    with machine.envd.held():
        async with contextlib.AsyncExitStack() as undo:
            inheritance = instance.sandbox.spec.inheritance
            capture = await _capture(runtime, machine, then, undo, inheritance=inheritance)
            state, sandbox = _outcome(instance, then, capture)
            # The console is in the VMM, so it must be read before that is given up.
            telemetry = asyncio.ensure_future(_flush_telemetry(instance, state))
            undo.push_async_callback(asyncio.wait, [telemetry])
            await instance.transition(state, sandbox, event, snapshot=capture.snapshot)
            undo.pop_all()

        with capture.snapshot.committed():
            await telemetry
            unused_upper = _give_to_snapshot(machine, capture, lends=then is Then.PAUSE_IN_PLACE)
            if then is Then.PAUSE_IN_PLACE:
                kept = await _set_aside(instance, capture)
            if state is PAUSED:
                await instance.close_paused()
            elif state is RUNNING:
                await _continue_in_same_vm(instance, capture)
            else:
                machine.origin_to_keep = origin if then is Then.RENEW else None
                await machine.hibernate(vm)
            if capture.mode is MemoryMode.HAND_OVER and not kept:
                # QEMU would spin on its old taps, and take a whole CPU until it is written out.
                vm.jail.process.set_suspended("handed over", True)
            await _delete_layer(runtime, unused_upper)
    return kept


async def pause(
    runtime: RuntimeContext,
    instance: Instance,
    then: Then = Then.PAUSE,
    kept: KeptVms | None = None,
) -> None:
    """Move a live sandbox to PAUSED, and leave its stopped guest with `kept` if that has room."""
    if instance.state is RUNNING:
        if then is Then.PAUSE and kept and kept.has_room and instance.machine.can_change_vmm:
            then = Then.PAUSE_IN_PLACE
        machine = await checkpoint(runtime, instance, then, "paused")
        if machine and kept:
            kept.keep_paused(instance.sandbox, machine)
        return
    # A sandbox without a VMM is exactly its head already.
    paused = instance.sandbox.as_paused(instance.sandbox.binding, instance.sandbox.received)
    if then is Then.PAUSE_FOR_TRANSIT:
        paused = paused.in_transit()
    await instance.observer.record()
    await instance.transition(PAUSED, paused, "paused")
    await instance.close_paused()


async def checkpoint_and_close(
    runtime: RuntimeContext, machine: MicroVm, *, is_template: bool = False
) -> SnapshotRef:
    """Turn a microVM that is no sandbox, such as a template's first boot, into a snapshot."""
    with machine.envd.held():
        async with contextlib.AsyncExitStack() as undo:
            capture = await _capture(runtime, machine, Then.PAUSE, undo, is_template=is_template)
            await runtime.store.database.run(capture.snapshot.insert)
            undo.pop_all()

        with capture.snapshot.committed() as ref:
            unused_upper = _give_to_snapshot(machine, capture)
            await machine.close(AenvError("the guest has become a snapshot"))
            await _delete_layer(runtime, unused_upper)
            return ref.clone()


async def checkpoint_disk(runtime: RuntimeContext, machine: MicroVm) -> SnapshotRef:
    """Snapshot the disk of a build's guest, which has frozen its file system.

    The guest goes on, but its memory can never be checkpointed again.
    """
    disk, revision = await machine.files.seal_disk(machine.disk_size)
    state = CapturedState(parent=machine.head, disk=disk, is_template=True)
    next_upper = new_layer_id()
    capture = _Capture(runtime.store.prepare(state), MemoryMode.DISCARD, revision, next_upper)
    with contextlib.ExitStack() as undo:
        undo.callback(capture.snapshot.discard)
        await runtime.store.database.run(capture.snapshot.insert)
        undo.pop_all()

    with capture.snapshot.committed() as ref:
        unused_upper = _give_to_snapshot(machine, capture)
        try:
            await runtime.store.layers.create(next_upper)
            await machine.files.attach_disk(machine.head, revision)
        finally:
            await _delete_layer(runtime, unused_upper)
        return ref.clone()


async def _capture(
    runtime: RuntimeContext,
    machine: MicroVm,
    then: Then,
    undo: contextlib.AsyncExitStack,
    *,
    is_template: bool = False,
    inheritance: Inheritance | None = None,
) -> _Capture:
    """Stop the guest and gather its state. Unwinding `undo` leaves it running as before."""
    store = runtime.store
    # Pages that equal the previous snapshot's need not be stored.
    baseline = await store.views.open(machine.head, Role.MEMORY)
    undo.callback(baseline.close)
    stalled_disks = await store.layers.blockd.stalled()
    if machine.files.disk_name in stalled_disks:
        raise stalled_disks[machine.files.disk_name]
    next_upper = None
    if then in (Then.CONTINUE, Then.PAUSE_IN_PLACE):
        next_upper = new_layer_id()
        undo.push_async_callback(_delete_layer, runtime, next_upper)
        await store.layers.create(next_upper)

    undo.push_async_callback(_resume_after_failure, machine)
    await machine.stop()
    device_state = await machine.vm.save_state()
    # Memory is examined only now, because saving the devices can write to it.
    choosing = asyncio.ensure_future(_choose_mode(runtime, machine, then, baseline))
    sealing = asyncio.ensure_future(machine.files.seal_disk(machine.disk_size))
    await gather_all(choosing, sealing)
    mode, changed = choosing.result()
    disk, disk_revision = sealing.result()

    state = CapturedState(
        parent=machine.head, disk=disk, is_template=is_template, inheritance=inheritance
    )
    if mode is MemoryMode.HAND_OVER:
        state = _hand_over_memory(state, machine, changed, baseline)
    elif mode is MemoryMode.COPY:
        assert changed
        state = replace(state, memory=await _copy_memory(runtime, machine, changed, baseline, undo))
    if mode is not MemoryMode.DISCARD:
        state = replace(state, platform=machine.platform, device_state=device_state)
    if mode is not MemoryMode.HAND_OVER:
        baseline.close()
    snapshot = store.prepare(state)
    undo.callback(snapshot.discard)
    return _Capture(snapshot, mode, disk_revision, next_upper)


async def _choose_mode(
    runtime: RuntimeContext, machine: MicroVm, then: Then, baseline: View
) -> tuple[MemoryMode, ExtentTable | None]:
    """Choose how to take the memory, and return the changed pages if the choice needed them."""
    if then is Then.PAUSE_WITHOUT_MEMORY:
        return MemoryMode.DISCARD, None
    # A VMM that was handed over keeps all its memory, so at most one may be among a head's layers.
    may_hand_over = runtime.store.views.frozen.keys().isdisjoint(baseline.layers)
    if may_hand_over and then is not Then.CONTINUE:
        # Finding the changed pages takes a while, and is left to the background.
        return MemoryMode.HAND_OVER, None
    # These are all that differ from the origin, so they add up over several checkpoints.
    changed = await machine.vm.changed_memory()
    is_slow_to_copy = data_size(changed.extents) > runtime.copy_limit
    if may_hand_over and is_slow_to_copy and machine.can_change_vmm:
        return MemoryMode.HAND_OVER, changed
    return MemoryMode.COPY, changed


def _hand_over_memory(
    state: CapturedState, machine: MicroVm, changed: ExtentTable | None, baseline: View
) -> CapturedState:
    layer = Layer(new_layer_id(), data_size(changed.extents) if changed else 0)
    frozen_vm = FrozenVm(machine.vm, machine.size.memory_bytes, baseline)
    return replace(state, memory=layer, frozen=(frozen_vm, FrozenPages(machine.vm, changed)))


async def _copy_memory(
    runtime: RuntimeContext,
    machine: MicroVm,
    changed: ExtentTable,
    baseline: View,
    undo: contextlib.AsyncExitStack,
) -> Layer:
    layer_id, began = new_layer_id(), time.monotonic()
    undo.push_async_callback(_delete_layer, runtime, layer_id)
    layer = await runtime.store.layers.pack(
        layer_id, machine.size.memory_bytes, changed, baseline=baseline.name
    )
    runtime.copy_cost.note_copy(data_size(changed.extents), time.monotonic() - began)
    return layer


def _outcome(instance: Instance, then: Then, capture: _Capture) -> tuple[InstanceState, Sandbox]:
    """Return the state and the record that the sandbox has once the snapshot is its head."""
    sandbox, head = instance.sandbox, capture.snapshot.id
    origin, received = sandbox.binding.origin, instance.machine.envd.received
    if then is Then.PAUSE_WITHOUT_MEMORY:
        return PAUSED, sandbox.as_paused(VmBinding(head), {})
    if then in (Then.PAUSE, Then.PAUSE_IN_PLACE):
        return PAUSED, sandbox.as_paused(VmBinding(head, origin), received)
    if then is Then.PAUSE_FOR_TRANSIT:
        return PAUSED, sandbox.as_paused(VmBinding(head, origin), received).in_transit()
    if then is Then.HIBERNATE:
        return HIBERNATED, sandbox.as_hibernated(VmBinding(head, origin), received)
    if capture.mode is MemoryMode.HAND_OVER or then is Then.RENEW:
        # The supervisor sees this state, and restores the guest in a fresh VMM straight away.
        return RESTORING, sandbox.as_restoring(head, received)
    binding = replace(sandbox.binding, head=head, upper=capture.next_upper)
    return RUNNING, replace(sandbox, binding=binding)


async def _flush_telemetry(instance: Instance, next_state: InstanceState) -> None:
    if next_state is not RUNNING:
        await instance.observer.record()


def _give_to_snapshot(machine: MicroVm, capture: _Capture, *, lends: bool = False) -> str | None:
    """Make the microVM let go of what the committed snapshot owns. Return a layer that is left."""
    old_upper = machine.files.upper
    machine.head, machine.files.upper = capture.snapshot.id, capture.next_upper
    frozen = capture.snapshot.state.frozen
    if frozen and lends:
        machine.lend_vm(frozen[0])
    elif frozen:
        machine.hand_over_vm()
    return None if capture.snapshot.state.disk else old_upper


async def _set_aside(instance: Instance, capture: _Capture) -> MicroVm | None:
    """Take a paused sandbox's stopped guest from it, with its disk ready to go on."""
    machine = instance.machine
    try:
        await machine.files.attach_disk(machine.head, capture.disk_revision)
    except AenvError as error:
        log_failure("keeping a paused sandbox's VMM", error)
        return None
    return await machine.pass_on(NotRunning(instance.id, IS_PAUSED))


async def _continue_in_same_vm(instance: Instance, capture: _Capture) -> None:
    machine = instance.machine
    try:
        await machine.files.attach_disk(machine.head, capture.disk_revision)
        await machine.resume()
    except AenvError as error:
        # All of the guest is in the snapshot, so a fresh VMM can carry on from there.
        log_failure("continuing in the same VMM after a snapshot", error)
        restoring = instance.sandbox.as_restoring(machine.head, machine.envd.received)
        await instance.fall_back(restoring, error)
    else:
        machine.envd.catch_up_clock()


async def _resume_after_failure(machine: MicroVm) -> None:
    # If this fails too, the supervisor tries again, or finds that the VMM has died.
    with logging_failure("resuming a guest after a failed checkpoint"):
        await machine.resume()


async def _delete_layer(runtime: RuntimeContext, layer_id: str | None) -> None:
    if layer_id:
        delete = functools.partial(runtime.store.layers.remove, [layer_id])
        await runtime.cleanup.insist(delete, "deleting an unused layer")
