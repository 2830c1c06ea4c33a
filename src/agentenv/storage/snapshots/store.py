"""Commits snapshots, and looks after them until nothing refers to them."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Set
from dataclasses import dataclass
from typing import Literal, TypeVar

from sqlalchemy import Connection

from agentenv.background import Tasks
from agentenv.config import SnapshotSettings
from agentenv.errors import AenvError, NotFound, StorageError, VmmError
from agentenv.host.processes import Process
from agentenv.storage.cache.eviction import Evictor
from agentenv.storage.cache.fetching import Fetcher
from agentenv.storage.cache.layer_cache import LayerCache
from agentenv.storage.cache.traces import Traces
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.extents import data_size
from agentenv.storage.layers.store import Layer, LayerStore
from agentenv.storage.snapshots import names, records
from agentenv.storage.snapshots.compaction import compact
from agentenv.storage.snapshots.manifest import (
    Boot,
    GuestDefaults,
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
from agentenv.wire import ENVD_PROTOCOL

log = logging.getLogger(__name__)

# One collection serves a whole burst of changes.
_COLLECTION_DELAY_SECONDS = 0.5
# Its search grows with the number of snapshots, and must still leave the catalog to others.
_REST_PER_SEARCH = 50

T = TypeVar("T")
ManifestChange = Callable[[Manifest], Manifest]
# Runs in the transaction that adds a snapshot, and is told its ID.
Record = Callable[[Connection, str], object]
Durability = Literal["usable", "durable", "lost"]


@dataclass(frozen=True)
class CapturedState:
    """What a VM adds to the snapshot that it last matched."""

    parent: str
    # This and `memory` are None if only the disk is kept.
    platform: Platform | None
    device_state: bytes
    disk: Layer | None
    memory: Layer | None
    # Set if `memory` has no file yet: its VMM, and where in there its pages are.
    frozen: tuple[FrozenVm, FrozenPages] | None
    is_template: bool


@dataclass(frozen=True)
class SnapshotStatus:
    durability: Durability
    # What its layers hold beyond its template's. It may share them with other snapshots.
    stored_bytes: int
    depth: int


class SnapshotStore:
    def __init__(self, database: Database, layers: LayerStore, settings: SnapshotSettings) -> None:
        self.database = database
        self.layers = layers
        self.settings = settings
        self._may_have_garbage = asyncio.Event()
        self.refs = SnapshotRefs(self._may_have_garbage.set)
        self.cache = LayerCache(database, layers, round(settings.cache_max_size_gb * 2**30))
        self.views = Views(database, layers, self.cache, self.refs)
        self.traces = Traces(database, self.cache, self.views)
        self.fetcher = Fetcher(self.cache, settings.fetch_patience_secs)
        self._evictor = Evictor(database, self.cache, self.views)
        self._fetching = Tasks()
        self._settler = Writeback(database, layers, self.views)
        self._collecting = asyncio.Lock()
        self._search_seconds = 0.0
        self._to_compact: asyncio.Queue[str] = asyncio.Queue()
        self._tasks = Tasks()

    async def open(self, *, after_a_stop: bool) -> None:
        """The first step. Guests that an earlier server left running may be waiting for it."""
        await self.cache.open(after_a_stop=after_a_stop)
        self._fetching.start(self._evictor.run(), "eviction")
        await self.fetcher.start(self.layers.blockd.fetcher_socket)

    async def adopt_frozen(self, vms: Mapping[str, StoppedVm]) -> set[str]:
        """Take charge of the VMMs that are layers, and return their IDs."""
        adopted = set()
        for layer_id, vm_id in (await self.database.run(records.unsettled_layers)).items():
            if vm_id is None:
                self._settler.expect(layer_id, None)
            elif vm := vms.get(vm_id):
                adopted.add(vm_id)
                self.views.frozen[layer_id] = FrozenPages(vm)
                size = await self.database.run(records.memory_size_under, layer_id)
                self._settler.expect(layer_id, FrozenVm(vm, size, None))
            else:
                await self.database.run(records.set_layer_state, layer_id, LayerState.LOST)
        return adopted

    async def start(self, uppers: Set[str]) -> None:
        """The last step. Deletes files that are neither layers nor running sandboxes' `uppers`."""
        known = await self.database.run(records.layer_ids)
        await self.layers.remove(self.layers.ids() - known - uppers)
        self._evictor.knows_all_views = True
        for layer_id in self._settler.pending:
            self._settler.begin(layer_id)
        self._tasks.start(self._collect_forever(), "collection")
        self._tasks.start(self._compact_forever(), "compaction")
        self.schedule_collection()

    async def shut_down(self) -> None:
        """Returns once every snapshot is durable, or raises."""
        await self._tasks.cancel()
        await self._collect()
        await self._settler.wait(self._settler.pending)
        await self._collect()

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._settler.close()
        await self.traces.close()
        await self.fetcher.close()
        await self._fetching.cancel()
        await self.cache.close()
        await self._evictor.sync()

    async def manifest(self, snapshot_id: str) -> Manifest:
        return await self.database.run(records.intact_manifest_of, snapshot_id)

    async def device_state(self, snapshot_id: str) -> bytes:
        return await self.database.run(records.device_state_of, snapshot_id)

    def frozen_processes(self) -> list[Process]:
        """Stopped VMMs, whose memory is free once they have been drained."""
        return self._settler.processes

    async def add_disk(
        self, files: Mapping[Role, Layer], size: MachineSize, defaults: GuestDefaults
    ) -> SnapshotRef:
        """A snapshot to be booted, made of layers that are new to the catalog."""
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
        self, source_id: str, change: ManifestChange, record: Record | None = None
    ) -> SnapshotRef:
        """A snapshot to be booted, with none of its source's memory."""

        def add(db: Connection, snapshot_id: str) -> None:
            source = records.intact_manifest_of(db, source_id).without_memory()
            manifest = change(source).changed(id=snapshot_id, parent=source_id)
            records.add_snapshot(db, manifest, b"")
            if record:
                record(db, snapshot_id)

        return await self._add(add)

    async def duplicate(self, source_id: str, record: Record) -> SnapshotRef:
        def add(db: Connection, snapshot_id: str) -> None:
            records.add_twin(db, source_id, snapshot_id)
            record(db, snapshot_id)

        return await self._add(add)

    async def disk_of(
        self, source_id: str, size: MachineSize, change: ManifestChange
    ) -> SnapshotRef:
        """One that is about to be booted, by today's kernel, and so has today's modules. Its memory
        begins as `base`'s, as after a warm reset, so that only the difference is stored."""
        base = (await self.base_manifest()).stacks
        memory = base[Role.MEMORY].model_copy(update={"size": size.memory_bytes})

        def prepare(source: Manifest) -> Manifest:
            disk = change(source)
            stacks = {**disk.stacks, Role.MODULES: base[Role.MODULES], Role.MEMORY: memory}
            disk = disk.changed(size=size, envd_protocol=ENVD_PROTOCOL, stacks=stacks)
            return disk.with_boot(layers=len(stacks[Role.DISK].layers))

        return await self.derive(source_id, prepare)

    async def base_manifest(self) -> Manifest:
        return await self.database.run(
            lambda db: records.manifest_of(db, names.resolve(db, names.BASE).snapshot_id)
        )

    async def add_disk_layer(
        self, source_id: str | None, layer_id: str, record: Record
    ) -> SnapshotRef:
        """Puts a finished file on top of a disk, or begins a disk with it."""
        index = await asyncio.to_thread(self.layers.index, layer_id)
        source = await (self.manifest(source_id) if source_id else self.base_manifest())
        lower = source.stacks[Role.DISK] if source_id else Stack(size=0)
        disk = lower.with_layer(layer_id, share=True).model_copy(update={"size": index.size})

        def add(db: Connection, snapshot_id: str) -> None:
            records.add_layer(db, Layer(layer_id, data_size(index.extents)), LayerState.WRITTEN)
            manifest = source.changed(id=snapshot_id, parent=source_id, stacks={Role.DISK: disk})
            records.add_snapshot(db, manifest.without_memory(), b"")
            record(db, snapshot_id)

        hold = await self._add(add)
        self._settler.expect(layer_id, None)
        self._settler.begin(layer_id)
        return hold

    async def _add(self, add: Callable[[Connection, str], None]) -> SnapshotRef:
        hold = self.refs.take(str(uuid.uuid4()))
        try:
            await self.database.run(add, hold.id)
        except BaseException:
            hold.release()
            raise
        return hold

    @contextlib.asynccontextmanager
    async def committed(
        self, checkpoint: CapturedState, record: Callable[[Connection, str], None]
    ) -> AsyncIterator[SnapshotRef]:
        """Adds a snapshot, and runs `record` in the same transaction. The layers' files and a
        frozen VMM are left alone until the body ends. The hold is the caller's to release."""
        memory, disk = checkpoint.memory, checkpoint.disk
        frozen = checkpoint.frozen[0] if checkpoint.frozen else None

        def add(db: Connection, snapshot_id: str) -> None:
            if memory and frozen:
                records.add_layer(db, memory, LayerState.FROZEN, frozen.vm.jail.directory.name)
            elif memory:
                records.add_layer(db, memory, LayerState.WRITTEN)
            if disk:
                records.add_layer(db, disk, LayerState.WRITTEN)
            # Read here, since compaction may have rewritten it a moment ago.
            parent = records.intact_manifest_of(db, checkpoint.parent)
            new = {Role.MEMORY: memory.id if memory else None, Role.DISK: disk.id if disk else None}
            stacks = {
                role: stack.with_layer(new.get(role), share=checkpoint.is_template)
                for role, stack in parent.stacks.items()
            }
            changes = {"id": snapshot_id, "parent": parent.id, "platform": checkpoint.platform}
            manifest = parent.model_copy(update={**changes, "stacks": stacks})
            manifest = manifest if memory else manifest.without_memory()
            records.add_snapshot(db, manifest, checkpoint.device_state)
            record(db, snapshot_id)

        # Before the commit: from then on, others can find the snapshot by its name.
        if memory and checkpoint.frozen:
            self.views.frozen[memory.id] = checkpoint.frozen[1]
        try:
            hold = await self._add(add)
        except BaseException:
            self.views.frozen.pop(memory.id if memory else "", None)
            raise
        jobs = ({memory.id: frozen} if memory else {}) | ({disk.id: None} if disk else {})
        for layer_id, source in jobs.items():
            self._settler.expect(layer_id, source)
        try:
            yield hold
        except BaseException:
            hold.release()
            raise
        finally:
            for layer_id in jobs:
                self._settler.begin(layer_id)
            self._to_compact.put_nowait(hold.id)

    async def status(self, snapshot_id: str) -> SnapshotStatus:
        def read(db: Connection) -> tuple[Manifest, dict[str, tuple[LayerState, int]]]:
            return records.manifest_of(db, snapshot_id), records.layers_of(db, snapshot_id)

        manifest, layers = await self.database.run(read)
        states = {state for state, _ in layers.values()}
        durability: Durability = "usable"
        if LayerState.LOST in states:
            durability = "lost"
        elif states == {LayerState.DURABLE} and layers.keys().isdisjoint(self._settler.pending):
            durability = "durable"
        depth = max(len(stack.layers) for stack in manifest.stacks.values())
        own = [layer for stack in manifest.stacks.values() for layer in stack.own_layers]
        return SnapshotStatus(durability, sum(layers[layer][1] for layer in own), depth)

    async def wait_until_durable(self, snapshot_id: str) -> None:
        with self.refs.take(snapshot_id):
            await self._settler.wait((await self.manifest(snapshot_id)).layers)
            await self.manifest(snapshot_id)  # Raises if it was lost meanwhile.

    async def restoring(self, snapshot_id: str, restore: Callable[[], Awaitable[T]]) -> T:
        """The VMM that holds its memory may die meanwhile. Then it is lost, or had been copied out
        already and is restored from the copy."""
        frozen = set(self.views.frozen)
        try:
            return await restore()
        except (VmmError, StorageError):
            manifest = await self.manifest(snapshot_id)
            with contextlib.suppress(StorageError):
                await self.wait_for_writeback(manifest)
            await self.manifest(snapshot_id)
            if frozen.isdisjoint(manifest.layers):
                raise
        return await restore()

    async def wait_for_writeback(self, manifest: Manifest) -> None:
        """Unlike `wait_until_durable`, it does not keep the snapshot from being deleted."""
        await self._settler.wait(manifest.layers)

    def schedule_collection(self) -> None:
        self._may_have_garbage.set()

    async def _collect(self) -> None:
        def search(db: Connection) -> tuple[set[str], set[str]]:
            began, found = time.thread_time(), records.delete_unreferenced(db, self.refs)
            self._search_seconds = time.thread_time() - began
            return found

        async with self._collecting:
            snapshots, layers = await self.database.run(search)
            await self._settler.abandon(layers)
            await self.views.trim(snapshots)
            if layers:
                # Or a crash could bring back a catalog that names deleted files.
                await self.database.sync()
                await self.cache.remove(layers)

    async def _collect_forever(self) -> None:
        while True:
            await self._may_have_garbage.wait()
            await asyncio.sleep(
                max(_COLLECTION_DELAY_SECONDS, _REST_PER_SEARCH * self._search_seconds)
            )
            self._may_have_garbage.clear()
            try:
                # Shielded: stopping between the catalog and the files would leave a frozen VMM.
                await asyncio.shield(self._collect())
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
                        await compact(
                            self.database,
                            self.layers,
                            self.cache,
                            self.views,
                            snapshot_id,
                            self.settings.max_depth,
                        )
                    self.schedule_collection()
            except NotFound:
                continue
            except AenvError as error:
                log.warning("cannot compact snapshot %s: %s", snapshot_id, error)
