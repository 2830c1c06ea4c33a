"""Commits snapshots, and looks after them until nothing refers to them."""

import asyncio
import collections
import contextlib
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sqlalchemy import Connection

from agentenv.background import Tasks
from agentenv.config.storage import SnapshotSettings
from agentenv.errors import AenvError, NotFound, StorageError, prefix_errors
from agentenv.host.processes import Process
from agentenv.storage.cache.eviction import Evictor
from agentenv.storage.cache.layer_cache import Fetcher, LayerCache, SourceFactory
from agentenv.storage.cache.traces import Traces
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.extents import data_size
from agentenv.storage.layers.store import Layer, LayerStore, new_layer_id
from agentenv.storage.snapshots import names, records
from agentenv.storage.snapshots.manifest import (
    Boot,
    GuestDefaults,
    Inheritance,
    MachineSize,
    Manifest,
    Platform,
    Role,
    Stack,
)
from agentenv.storage.snapshots.records import LayerState
from agentenv.storage.snapshots.refs import SnapshotRef, SnapshotRefs
from agentenv.storage.snapshots.views import FrozenPages, StoppedVm, Views
from agentenv.storage.snapshots.writeback import FrozenVm, Writeback
from agentenv.tasks import log_failure
from agentenv.wire import ENVD_PROTOCOL

log = logging.getLogger(__name__)

# One collection serves a whole burst of changes.
_COLLECTION_DELAY_SECONDS = 0.5
# Its search grows with the number of snapshots, and must still leave the catalog to others.
_REST_PER_SEARCH = 50

ManifestChange = Callable[[Manifest], Manifest]
# Runs in the transaction that adds a snapshot, and is told its ID.
Record = Callable[[Connection, str], object]
Durability = Literal["usable", "durable", "lost"]


@dataclass(frozen=True)
class CapturedState:
    """What a guest adds to the snapshot that it last matched."""

    parent: str
    # It is None if nothing was written.
    disk: Layer | None
    # A template's layers stay shared: compaction leaves them alone.
    is_template: bool = False
    # It is None for a guest that is no sandbox, and then the parent's stays.
    inheritance: Inheritance | None = None
    # These three are left out if only the disk is kept.
    platform: Platform | None = None
    device_state: bytes = b""
    memory: Layer | None = None
    # If `memory` has no file yet: the stopped VMM that holds it, and where in there its pages are.
    frozen: tuple[FrozenVm, FrozenPages] | None = None


class PendingSnapshot:
    """A snapshot that is ready to be added to the catalog, in a transaction of the caller's.

    The caller runs `insert` in that transaction, and then either `committed` or `discard`.
    """

    def __init__(self, store: "SnapshotStore", state: CapturedState) -> None:
        self.state = state
        self._store = store
        self._ref = store.refs.take(str(uuid.uuid4()))
        self.id = self._ref.id
        # From the commit on, others can find the snapshot, and must be able to read its memory.
        if state.memory and state.frozen:
            store.views.frozen[state.memory.id] = state.frozen[1]

    def insert(self, db: Connection) -> None:
        """Add the snapshot and its new layers to the catalog."""
        state = self.state
        if state.memory and state.frozen:
            vm_id = state.frozen[0].vm.jail.directory.name
            records.add_layer(db, state.memory, LayerState.FROZEN, vm_id)
        elif state.memory:
            records.add_layer(db, state.memory, LayerState.WRITTEN)
        if state.disk:
            records.add_layer(db, state.disk, LayerState.WRITTEN)
        # The parent is read here, since compaction may have rewritten it a moment ago.
        parent = records.intact_manifest_of(db, state.parent)
        new_layers = {Role.MEMORY: state.memory, Role.DISK: state.disk}
        stacks = {}
        for role, stack in parent.stacks.items():
            layer = new_layers.get(role)
            stacks[role] = stack.with_layer(layer.id if layer else None, share=state.is_template)
        manifest = parent.changed(
            id=self.id, parent=parent.id, platform=state.platform, stacks=stacks
        )
        if state.inheritance:
            manifest = manifest.changed(inheritance=state.inheritance)
        if not state.memory:
            manifest = manifest.without_memory()
        records.add_snapshot(db, manifest, state.device_state)

    @contextlib.contextmanager
    def committed(self) -> Iterator[SnapshotRef]:
        """Take charge of the new layers. Their files and a frozen VMM are left alone in the body.

        Afterwards they are made durable in the background, and the reference is released.
        """
        state, writeback = self.state, self._store.writeback
        layers = [layer for layer in (state.memory, state.disk) if layer]
        frozen_vm = state.frozen[0] if state.frozen else None
        for layer in layers:
            writeback.expect(layer.id, frozen_vm if layer is state.memory else None)
        try:
            with self._ref:
                yield self._ref
        finally:
            for layer in layers:
                writeback.begin(layer.id)
            self._store.schedule_compaction(self.id)

    def discard(self) -> None:
        """Forget a snapshot whose transaction has failed. Its layers are still the caller's."""
        if self.state.memory:
            self._store.views.frozen.pop(self.state.memory.id, None)
        self._ref.release()


@dataclass(frozen=True)
class SnapshotStatus:
    """How safe a snapshot is, and how much it stores."""

    durability: Durability
    # What its layers hold beyond its template's. It may share them with other snapshots.
    stored_bytes: int
    depth: int


def run_length(sizes: Sequence[int], max_depth: int) -> int:
    """Return how many layers to merge, from the top.

    A large layer is rewritten only with others that come to half its size, so each byte is copied a
    logarithmic number of times.
    """
    if len(sizes) <= max_depth:
        return 0
    start = max_depth // 2
    while start > 0 and sizes[start - 1] <= 2 * sum(sizes[start:]):
        start -= 1
    return len(sizes) - start


def _cache_limit(settings: SnapshotSettings, directory: Path) -> int:
    """Return the cache's size in bytes. By default it leaves most of its disk to others."""
    if settings.cache_max_size_gb:
        return round(settings.cache_max_size_gb * 2**30)
    # A smaller one could not hold `base` beside a sandbox's layers, and would fetch it for ever.
    return min(100 << 30, max(2 << 30, shutil.disk_usage(directory.parent).total // 3))


class SnapshotStore:
    """A node's snapshots: their catalog, their layers, and the background work on both."""

    def __init__(self, database: Database, layers: LayerStore, settings: SnapshotSettings) -> None:
        self.database = database
        self.layers = layers
        self.settings = settings
        self._may_have_garbage = asyncio.Event()
        self.refs = SnapshotRefs(self._may_have_garbage.set)
        self.cache = LayerCache(database, layers, _cache_limit(settings, layers.directory))
        self.views = Views(database, layers, self.cache, self.refs)
        self.traces = Traces(database, self.cache, self.views)
        self.fetcher = Fetcher(self.cache, settings.fetch_patience_secs)
        self._evictor = Evictor(database, self.cache, self.views)
        self._fetching = Tasks()
        self.writeback = Writeback(database, layers, self.views)
        self._collecting = asyncio.Lock()
        # The shorter of the last two counts, since one search may meet Python's own collector.
        self._search_seconds = collections.deque([0.0], maxlen=2)
        # These have left the catalog, and may still have views or files.
        self._deleted_snapshots: set[str] = set()
        self._deleted_layers: set[str] = set()
        self._to_compact: asyncio.Queue[str] = asyncio.Queue()
        self._tasks = Tasks()

    async def open(self, source_for: SourceFactory, *, after_a_stop: bool) -> None:
        """Begin to fetch layers. Guests that an earlier server left running may be waiting."""
        await self.cache.open(source_for, after_a_stop=after_a_stop)
        self._fetching.supervise(self._evictor.run, "evicting cached layers")
        await self.fetcher.start(self.layers.blockd.fetcher_socket)

    async def adopt_frozen(self, vms: Mapping[str, StoppedVm]) -> set[str]:
        """Take charge of the VMMs that are layers, and return their IDs."""
        adopted = set()
        for layer_id, vm_id in (await self.database.run(records.unsettled_layers)).items():
            if vm_id is None:
                self.writeback.expect(layer_id, None)
            elif vm := vms.get(vm_id):
                adopted.add(vm_id)
                self.views.frozen[layer_id] = FrozenPages(vm)
                size = await self.database.run(records.memory_size_under, layer_id)
                self.writeback.expect(layer_id, FrozenVm(vm, size, None))
            else:
                await self.database.run(records.set_layer_state, layer_id, LayerState.LOST)
        return adopted

    async def start(self, uppers: Set[str]) -> None:
        """Delete files that are neither layers nor guests' `uppers`, and start background work."""
        known = await self.database.run(records.layer_ids)
        await self.layers.remove(self.layers.ids() - known - uppers)
        self._evictor.knows_all_views = True
        for layer_id in self.writeback.pending:
            self.writeback.begin(layer_id)
        self._tasks.supervise(self._collect_forever, "deleting unused snapshots")
        self._tasks.supervise(self._compact_forever, "compacting snapshots")
        self.schedule_collection()

    async def shut_down(self) -> None:
        """Make every snapshot durable, or raise."""
        await self._tasks.cancel()
        await self.collect()
        await self.writeback.wait(self.writeback.pending)
        await self.collect()

    async def close(self) -> None:
        """Stop all background work."""
        await self._tasks.cancel()
        await self.writeback.close()
        await self.traces.close()
        await self.fetcher.close()
        await self._fetching.cancel()
        await self.cache.close()
        await self._evictor.sync()

    async def manifest(self, snapshot_id: str) -> Manifest:
        """Return a snapshot's manifest, or raise SnapshotLost if a layer of it is gone."""
        return await self.database.run(records.intact_manifest_of, snapshot_id)

    async def device_state(self, snapshot_id: str) -> bytes:
        """Return the state of a snapshot's virtual devices."""
        return await self.database.run(records.device_state_of, snapshot_id)

    def frozen_processes(self) -> list[Process]:
        """List the stopped VMMs whose memory has yet to be written to layers."""
        return self.writeback.processes

    async def add_disk(
        self, files: Mapping[Role, Layer], size: MachineSize, defaults: GuestDefaults
    ) -> SnapshotRef:
        """Add a snapshot without memory, made of layers that are new to the catalog."""
        stacks = {Role.MEMORY: Stack(size=size.memory_bytes)}
        for role, layer in files.items():
            await self.layers.sync(layer.id)
            stacks[role] = Stack(size=self.layers.index(layer.id).size, layers=(layer.id,))

        def add(db: Connection, snapshot_id: str) -> None:
            for layer in files.values():
                records.add_layer(db, layer, LayerState.DURABLE)
            manifest = Manifest(
                id=snapshot_id,
                parent=None,
                size=size,
                platform=None,
                envd_protocol=ENVD_PROTOCOL,
                defaults=defaults,
                stacks=stacks,
                boot=Boot(layers=1),
            )
            records.add_snapshot(db, manifest, b"")

        return await self._add(add)

    async def derive(
        self, source_id: str, change: ManifestChange | None = None, record: Record | None = None
    ) -> SnapshotRef:
        """Add a snapshot that has its source's disk, with `change` applied, and no memory."""

        def add(db: Connection, snapshot_id: str) -> None:
            manifest = records.intact_manifest_of(db, source_id).without_memory()
            if change:
                manifest = change(manifest)
            records.add_snapshot(db, manifest.changed(id=snapshot_id, parent=source_id), b"")
            if record:
                record(db, snapshot_id)

        return await self._add(add)

    async def duplicate(self, source_id: str, inheritance: Inheritance) -> SnapshotRef:
        """Add a child of a snapshot that has the same memory and disk."""
        return await self._add(lambda db, new: records.add_twin(db, source_id, new, inheritance))

    async def disk_of(
        self, source_id: str, size: MachineSize, change: ManifestChange
    ) -> SnapshotRef:
        """Add a snapshot that has its source's disk, and is about to be booted by today's kernel.

        It gets today's modules. Its memory begins as that of `base`, as after a warm reset, so that
        only the difference is stored.
        """
        base = (await self.base_manifest()).stacks
        memory = base[Role.MEMORY].model_copy(update={"size": size.memory_bytes})

        def prepare(source: Manifest) -> Manifest:
            disk = change(source)
            stacks = {**disk.stacks, Role.MODULES: base[Role.MODULES], Role.MEMORY: memory}
            disk = disk.changed(size=size, envd_protocol=ENVD_PROTOCOL, stacks=stacks)
            return disk.with_boot(layers=len(stacks[Role.DISK].layers))

        return await self.derive(source_id, prepare)

    async def base_manifest(self) -> Manifest:
        """Return the manifest of the template `base`."""
        return await self.database.run(
            lambda db: records.manifest_of(db, names.resolve(db, names.BASE).snapshot_id)
        )

    async def add_disk_layer(
        self, source_id: str | None, layer_id: str, record: Record
    ) -> SnapshotRef:
        """Add a snapshot that has a finished file on top of its source's disk, if it has one."""
        index = await asyncio.to_thread(self.layers.index, layer_id)
        source = await (self.manifest(source_id) if source_id else self.base_manifest())
        lower = source.stacks[Role.DISK] if source_id else Stack(size=0)
        disk = lower.with_layer(layer_id, share=True).model_copy(update={"size": index.size})

        def add(db: Connection, snapshot_id: str) -> None:
            records.add_layer(db, Layer(layer_id, data_size(index.extents)), LayerState.WRITTEN)
            manifest = source.changed(id=snapshot_id, parent=source_id, stacks={Role.DISK: disk})
            records.add_snapshot(db, manifest.without_memory(), b"")
            record(db, snapshot_id)

        ref = await self._add(add)
        self.writeback.expect(layer_id, None)
        self.writeback.begin(layer_id)
        return ref

    async def _add(self, add: Callable[[Connection, str], None]) -> SnapshotRef:
        with self.refs.take(str(uuid.uuid4())) as ref:
            await self.database.run(add, ref.id)
            return ref.clone()

    def prepare(self, state: CapturedState) -> PendingSnapshot:
        """Begin a snapshot of a stopped guest."""
        return PendingSnapshot(self, state)

    async def status(self, snapshot_id: str) -> SnapshotStatus:
        """Return a snapshot's durability and size."""

        def read(db: Connection) -> tuple[Manifest, dict[str, tuple[LayerState, int]]]:
            return records.manifest_of(db, snapshot_id), records.layers_of(db, snapshot_id)

        manifest, layers = await self.database.run(read)
        states = {state for state, _ in layers.values()}
        durability: Durability = "usable"
        if LayerState.LOST in states:
            durability = "lost"
        elif states == {LayerState.DURABLE} and layers.keys().isdisjoint(self.writeback.pending):
            durability = "durable"
        depth = max(len(stack.layers) for stack in manifest.stacks.values())
        own = [layer for stack in manifest.stacks.values() for layer in stack.own_layers]
        return SnapshotStatus(durability, sum(layers[layer][1] for layer in own), depth)

    async def wait_until_durable(self, snapshot_id: str) -> None:
        """Wait until a snapshot would survive a loss of power, or raise."""
        with self.refs.take(snapshot_id):
            await self.writeback.wait((await self.manifest(snapshot_id)).layers)
            await self.manifest(snapshot_id)  # Raises if it was lost meanwhile.
        # Its name, or its sandbox's pause, may be newer than its layers.
        with prefix_errors("the snapshot is usable but not yet durable"):
            await self.database.sync()

    async def wait_for_second_try(self, snapshot_id: str, frozen_layers: Set[str]) -> bool:
        """After a failed restore, wait until another could succeed. Return False if none could.

        `frozen_layers` are those that were read from stopped VMMs when the restore began. Such a
        VMM ends once it is written out. If it has died before that, this raises SnapshotLost.
        """
        manifest = await self.manifest(snapshot_id)
        if frozen_layers.isdisjoint(manifest.layers):
            return False
        try:
            await self.wait_for_writeback(manifest)
        except StorageError as error:
            log_failure("waiting for a snapshot's writeback", error)
        await self.manifest(snapshot_id)  # It raises if the snapshot was lost meanwhile.
        return True

    async def wait_for_writeback(self, manifest: Manifest) -> None:
        """Wait until a snapshot's layers are written, without keeping it from being deleted."""
        await self.writeback.wait(manifest.layers)

    def schedule_compaction(self, snapshot_id: str) -> None:
        """Have a new snapshot's layers merged in the background, if they have become too many."""
        self._to_compact.put_nowait(snapshot_id)

    def schedule_collection(self) -> None:
        """Have the snapshots that nothing refers to deleted in the background."""
        self._may_have_garbage.set()

    async def collect(self) -> None:
        """Delete the snapshots and layers that nothing refers to, now."""

        def search(db: Connection) -> tuple[set[str], set[str]]:
            began = time.thread_time()
            found = records.delete_unreferenced(db, self.refs)
            self._search_seconds.append(time.thread_time() - began)
            return found

        async with self._collecting:
            snapshots, layers = await self.database.run(search)
            # If a step fails, the next collection repeats it.
            self._deleted_snapshots |= snapshots
            self._deleted_layers |= layers
            await self.writeback.abandon(self._deleted_layers)
            await self.views.trim(self._deleted_snapshots)
            self._deleted_snapshots = set()
            if self._deleted_layers:
                # Or a crash could bring back a catalog that names deleted files.
                await self.database.sync()
                await self.cache.remove(self._deleted_layers)
                self._deleted_layers = set()

    async def _collect_forever(self) -> None:
        while True:
            await self._may_have_garbage.wait()
            await asyncio.sleep(
                max(_COLLECTION_DELAY_SECONDS, _REST_PER_SEARCH * min(self._search_seconds))
            )
            self._may_have_garbage.clear()
            try:
                # Shielded: stopping between the catalog and the files would leave a frozen VMM.
                await asyncio.shield(self.collect())
            except AenvError as error:
                log.warning("cannot delete unused snapshots: %s", error)
                self.schedule_collection()

    async def _compact_forever(self) -> None:
        while True:
            snapshot_id = await self._to_compact.get()
            try:
                manifest = await self.manifest(snapshot_id)
                depth = max(len(each.own_layers) for each in manifest.stacks.values())
                if depth > self.settings.max_depth:
                    with self.refs.take(snapshot_id):
                        await self.wait_until_durable(snapshot_id)
                        await self._compact(snapshot_id)
                    self.schedule_collection()
            except NotFound:
                continue
            except AenvError as error:
                log.warning("cannot compact snapshot %s: %s", snapshot_id, error)

    async def _compact(self, snapshot_id: str) -> None:
        """Merge the top of deep stacks, so that a long history costs no more than a short one."""
        manifest = await self.database.run(records.manifest_of, snapshot_id)
        known = await self.database.run(records.layers_of, snapshot_id)
        if any(state is not LayerState.DURABLE for state, _ in known.values()):
            return
        for role in Role:
            stack = manifest.stacks[role]
            own = stack.own_layers
            if count := run_length([known[layer][1] for layer in own], self.settings.max_depth):
                run = own[-count:]
                async with self.cache.indexed(run):
                    table = await self.views.flatten(run)
                    merged = await self.layers.pack(
                        new_layer_id(), stack.size, table, background=True
                    )
                try:
                    await self.layers.sync(merged.id)
                    await self.database.run(records.replace_run, role, run, merged)
                except Exception:
                    await self.layers.remove([merged.id])
                    raise
                await self.views.repoint(run[-1])
