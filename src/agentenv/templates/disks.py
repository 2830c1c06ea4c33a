"""Boots a snapshot's disk to change or clean it, and caches the results."""

import contextlib
from collections.abc import AsyncIterator

from agentenv.runtime.booting import running_vm, while_vm_runs
from agentenv.runtime.checkpoint import checkpoint_disk
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.snapshots import build_cache
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import ManifestChange, SnapshotStore


@contextlib.asynccontextmanager
async def build_vm(
    runtime: RuntimeContext, disk_id: str, size: MachineSize, *, online: bool
) -> AsyncIterator[MicroVm]:
    """Boot a disk with envd as its first process, and yield the running guest."""
    plain = await runtime.store.disk_of(disk_id, size, lambda disk: disk.with_boot(is_plain=True))
    with plain:
        async with running_vm(runtime, plain.id, online=online) as machine:
            yield machine


async def seal(runtime: RuntimeContext, machine: MicroVm) -> SnapshotRef:
    """End the guest's processes, as Docker does after a step, and snapshot its clean disk."""
    await while_vm_runs(machine, machine.envd.call(Request.FLUSH, Flush.KILL_AND_FREEZE), None)
    with await checkpoint_disk(runtime, machine) as disk:
        await machine.envd.call(Request.FLUSH, Flush.THAW)
        return disk.clone()


async def derive_cached(
    store: SnapshotStore, key: str, disk_id: str, change: ManifestChange
) -> SnapshotRef:
    """Return the snapshot that is cached under `key`, or derive it from a disk and cache it."""
    return await build_cache.find(store, key) or await store.derive(
        disk_id, change, lambda db, snapshot_id: build_cache.put(db, key, snapshot_id)
    )


async def clean_disk(
    runtime: RuntimeContext, snapshot_id: str, *, is_template: bool
) -> SnapshotRef:
    """Return a snapshot's disk, with the writes that were still in its memory or its journal."""
    store = runtime.store
    key = build_cache.key_of("clean", snapshot_id)
    if found := await build_cache.find(store, key):
        return found
    manifest = await store.manifest(snapshot_id)
    if manifest.platform and not is_template:
        opening = running_vm(runtime, manifest.id)
    else:
        opening = build_vm(runtime, manifest.id, manifest.size, online=False)
    async with opening as machine:
        with await seal(runtime, machine) as disk:
            await store.database.run(build_cache.put, key, disk.id)
            return disk.clone()
