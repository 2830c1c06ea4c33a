"""A guest in which a disk is worked on."""

import contextlib
from collections.abc import AsyncIterator

from agentenv.runtime.booting import running_vm, while_vm_runs
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.snapshots import build_cache
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.storage.snapshots.refs import SnapshotRef


@contextlib.asynccontextmanager
async def build_vm(
    runtime: RuntimeContext, disk_id: str, size: MachineSize, *, online: bool
) -> AsyncIterator[MicroVm]:
    plain = await runtime.store.disk_of(disk_id, size, lambda disk: disk.with_boot(is_plain=True))
    with plain:
        async with running_vm(runtime, plain.id, online=online) as machine:
            yield machine


async def seal(machine: MicroVm) -> SnapshotRef:
    """Ends the guest's processes, as the end of a step does under Docker."""
    await while_vm_runs(machine, machine.envd.call(Request.FLUSH, Flush.KILL_AND_FREEZE), None)
    with await machine.seal_disk() as disk:
        await machine.envd.call(Request.FLUSH, Flush.THAW)
        return disk.clone()


async def clean_disk(runtime: RuntimeContext, tagged: NamedSnapshot) -> SnapshotRef:
    """A snapshot's disk, with the writes that were still in its memory or its journal."""
    store, key = runtime.store, build_cache.key_of("clean", tagged.snapshot_id)
    if found := await build_cache.find(store, key):
        return found
    manifest = await store.manifest(tagged.snapshot_id)
    if manifest.platform and tagged.recipe is None:
        opening = running_vm(runtime, manifest.id)
    else:
        opening = build_vm(runtime, manifest.id, manifest.size, online=False)
    async with opening as machine:
        with await seal(machine) as disk:
            await store.database.run(build_cache.put, key, disk.id)
            return disk.clone()
