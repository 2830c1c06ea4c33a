"""Picks up where an earlier server stopped: adopts what it left running, and removes the rest."""

import logging
from collections.abc import Mapping

from agentenv.errors import AenvError, SnapshotLost, VmmError
from agentenv.runtime import records
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending, Reason
from agentenv.runtime.instance import PAUSED, RUNNING, Instance, InstanceState, InstanceTable
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.records import VmBinding
from agentenv.runtime.vmm.interface import Vm
from agentenv.tasks import undone_on_failure

log = logging.getLogger(__name__)


async def recover(runtime: RuntimeContext, instances: InstanceTable, vms: Mapping[str, Vm]) -> None:
    """Give each sandbox that the catalog has as running an instance, or record that it is lost.

    `vms` are all the VMMs that are alive, by their IDs. Those that no record accounts for are
    killed, and blockd's devices and the layer files go the same way.
    """
    store, blockd = runtime.store, runtime.store.layers.blockd
    strays = dict(vms)
    for vm_id in await store.adopt_frozen(vms):
        del strays[vm_id]
    for sandbox in await store.database.run(records.running):
        instance = Instance(runtime, instances, sandbox, InstanceState.of(sandbox))
        try:
            if instance.state is RUNNING:
                await _adopt_running(
                    runtime, instance, strays.pop(sandbox.binding.vm_id or "", None)
                )
            else:
                await _adopt_hibernating(runtime, instance)
        except AenvError as error:
            log.warning("sandbox %s was not adopted: %s", sandbox.id, error)
            await _give_up(runtime, instance, error)

    files = [instance.machine.files for instance in instances.running()]
    in_use = store.views.names | {each.disk_name for each in files}
    for name in await blockd.names() - in_use:
        await blockd.remove(name)
    for vm in strays.values():
        await vm.kill()
    await store.start({each.upper or "" for each in files})


async def _adopt_running(runtime: RuntimeContext, instance: Instance, vm: Vm | None) -> None:
    if not vm:
        raise VmmError("its VMM ended while the server was down, or the host restarted")
    machine = await MicroVm.adopt(runtime, instance.sandbox.binding, vm)
    async with undone_on_failure(machine.abandon):
        await machine.network.apply(instance.sandbox.spec.options)
        # The earlier server may have died in the middle of a checkpoint, or before its sync.
        await runtime.store.database.sync()
        await machine.resume()
    machine.envd.begin_handshake(is_new_guest=True)
    instance.adopt(machine)


async def _adopt_hibernating(runtime: RuntimeContext, instance: Instance) -> None:
    sandbox = instance.sandbox
    head = await runtime.store.manifest(sandbox.binding.head)
    machine = MicroVm(runtime, await runtime.networks.create(), head)
    async with undone_on_failure(machine.abandon):
        await machine.network.apply(sandbox.spec.options)
    machine.envd.resume_from(sandbox.received)
    machine.envd.hold()
    instance.adopt(machine)


async def _give_up(runtime: RuntimeContext, instance: Instance, error: AenvError) -> None:
    """End a sandbox that could not be adopted, or pause it if its snapshot has all of it."""
    sandbox = instance.sandbox
    if instance.state is RUNNING or isinstance(error, SnapshotLost):
        await instance.terminate(Ending.of_loss(error, Reason.NODE_LOST))
    else:
        paused = sandbox.as_paused(VmBinding(sandbox.binding.head), sandbox.received)
        await instance.transition(PAUSED, paused, f"paused, as it could not go on: {error}")
        await runtime.hooks.stop(sandbox)
