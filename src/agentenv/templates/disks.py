"""Boots a snapshot's disk to change or clean it, caches the results, and compares two disks."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

from agentenv.runtime.booting import running_vm, while_vm_runs
from agentenv.runtime.checkpoint import checkpoint_disk
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.layers.extents import LENGTH, OFFSET
from agentenv.storage.snapshots import build_cache
from agentenv.storage.snapshots.manifest import MachineSize, Role
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import ManifestChange, SnapshotStore
from agentenv.storage.snapshots.views import View
from agentenv.tasks import KeyedExecutor, gather_all
from agentenv.templates.ext4.comparing import Difference
from agentenv.templates.oci import workers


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


async def clean_disk(runtime: RuntimeContext, named: NamedSnapshot) -> SnapshotRef:
    """Return a snapshot's disk, with the writes that were still in its memory or its journal."""
    store = runtime.store
    key = build_cache.key_of("clean", named.snapshot_id)
    if found := await build_cache.find(store, key):
        return found
    manifest = await store.manifest(named.snapshot_id)
    if manifest.platform and named.recipe is None:
        opening = running_vm(runtime, manifest.id)
    else:
        opening = build_vm(runtime, manifest.id, manifest.size, online=False)
    async with opening as machine:
        with await seal(runtime, machine) as disk:
            await store.database.run(build_cache.put, key, disk.id)
            return disk.clone()


class SnapshotDiffs:
    """The service that compares snapshots' disks."""

    def __init__(self, runtime: RuntimeContext) -> None:
        self._runtime = runtime
        self._views = runtime.store.views
        # Each comparison may start two guests.
        self._slots = asyncio.Semaphore(runtime.settings.template.max_builds)
        self._cleanings = KeyedExecutor()

    async def _open(self, named: NamedSnapshot, views: contextlib.ExitStack) -> View:
        async with self._cleanings.lock(named.snapshot_id):
            with await clean_disk(self._runtime, named) as disk:
                view = await self._views.open(disk.id, Role.DISK)
                return views.enter_context(contextlib.closing(view))

    async def between(self, old: NamedSnapshot, new: NamedSnapshot, path: str) -> list[Difference]:
        """List the files under `path` that differ. The caller has references to both snapshots."""
        async with self._slots:
            with contextlib.ExitStack() as views:
                before, after = await gather_all(self._open(old, views), self._open(new, views))
                pairs = zip(before.layers, after.layers, strict=False)
                shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
                unlike = await self._views.flatten(before.layers[shared:] + after.layers[shared:])
                ranges = unlike.extents[:, [OFFSET, LENGTH]].tolist()
                return await workers.compare(before.path, after.path, ranges, path)
