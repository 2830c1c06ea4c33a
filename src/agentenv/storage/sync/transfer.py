"""Turns a snapshot into a commit and a commit into a snapshot, and moves their layers' data."""

import asyncio
import contextlib
import weakref
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from sqlalchemy import Connection, exists, insert, select, update

from agentenv.errors import AenvError, FormatError, NotFound
from agentenv.storage.catalog.schema import layers, remote_layers, snapshots
from agentenv.storage.layers.store import Layer, as_storage_errors, new_layer_id
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, Origin, Packed, StoredLayer, Trace
from agentenv.storage.repository.packs import Outgoing, Pack
from agentenv.storage.repository.store import Repository
from agentenv.storage.snapshots import records, tree
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.storage.snapshots.records import UNPUBLISHED, LayerState
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import Record, SnapshotStore
from agentenv.storage.sync.membership import Membership
from agentenv.tasks import gather_all, logging_failure

if TYPE_CHECKING:
    from agentenv.storage.repository.peers import Peers

_OPEN_PACKS = 512


class Sources:
    """Fetches chunks of published layers for the cache: from any peers, then the repository."""

    def __init__(self, store: SnapshotStore, repository: Repository) -> None:
        self._store = store
        self._repository = repository
        self.peers: Peers | None = None
        # Uncompressed bytes that have been fetched, by where they came from.
        self.fetched: Counter[str] = Counter(repository=0, peers=0)
        # Least recently used first.
        self._packs: OrderedDict[str, Pack] = OrderedDict()
        self._downloading: Counter[tuple[str, int]] = Counter()

    def pack(self, packed: Packed) -> Pack:
        """Return the reader of a layer's object, which is kept for reuse."""
        pack = self._packs.pop(packed.digest, None) or Pack(self._repository.objects, packed)
        self._packs[packed.digest] = pack
        if len(self._packs) > _OPEN_PACKS:
            self._packs.popitem(last=False)
        return pack

    async def open(self, packed: Packed) -> None:
        """Load a layer's table of chunks, or raise NotFound if the repository lacks the layer."""
        self._packs.pop(packed.digest, None)
        loading = asyncio.ensure_future(self.pack(packed).load())
        if self.peers:
            await self.peers.holders(packed.digest)
        await loading

    async def fetch(self, packed: Packed, numbers: Sequence[int]) -> dict[int, bytes]:
        """Fetch chunks of one segment, from peers first. Chunks of zeros are left out."""
        pack = self.pack(packed)
        numbers = await pack.stored(numbers)
        found = await self.peers.fetch(pack, numbers) if self.peers and numbers else {}
        self.fetched["peers"] += sum(map(len, found.values()))
        if rest := [number for number in numbers if number not in found]:
            mine = Counter((packed.digest, number) for number in rest)
            self._downloading += mine
            try:
                chunks = await pack.read(rest)
            finally:
                # Until they have been written to the cache, a peer's request should wait for them.
                asyncio.get_running_loop().call_later(1, self._downloading.__isub__, mine)
            self.fetched["repository"] += sum(map(len, chunks.values()))
            found |= chunks
        return found

    async def serve(self, digest: str, numbers: Sequence[int], may_fetch: bool) -> dict[int, bytes]:
        """Read chunks for a peer. Without `may_fetch`, wait only for downloads under way."""
        cache = self._store.cache
        query = select(layers.c.id).filter_by(digest=digest)
        layer_id = await self._store.database.run(lambda db: db.scalar(query))
        if not layer_id or not cache.is_open or not (may_fetch or layer_id in cache.copies):
            return {}
        copy = await cache.copy_of(layer_id)
        numbers = [number for number in numbers if 0 <= number < copy.count]
        with logging_failure("fetching chunks for a peer"):
            await copy.bring([n for n in numbers if may_fetch or (digest, n) in self._downloading])
        return await copy.read(numbers)


class PackedSource:
    """The `Source` of a layer that is in the repository."""

    def __init__(self, sources: Sources, packed: Packed) -> None:
        self._sources = sources
        self._packed = packed

    async def size(self) -> int:
        """Return the size of the layer's file."""
        return self._packed.size

    async def fetch(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Fetch chunks of one segment."""
        return await self._sources.fetch(self._packed, numbers)


def manifest_in(commit: Commit) -> Manifest:
    """Parse a commit's manifest, and check that it fits the commit."""
    manifest = Manifest.parse(commit.manifest)
    if manifest.id != commit.snapshot_id or manifest.layers != commit.layers.keys():
        raise FormatError(f"the manifest of snapshot {commit.snapshot_id} does not fit its commit")
    return manifest


def _stored(db: Connection, layer_id: str) -> StoredLayer | None:
    row = db.execute(select(layers).filter_by(id=layer_id)).one()
    if row.packed:
        return StoredLayer(place=Packed(**row.packed), stored_bytes=row.stored_bytes)
    if remote := db.execute(select(remote_layers).filter_by(layer_id=layer_id)).first():
        origin = Origin(reference=remote.reference, digest=remote.digest, size=remote.size)
        return StoredLayer(place=origin, stored_bytes=row.stored_bytes)
    return None


def _commit_of(db: Connection, snapshot_id: str) -> Commit | list[str]:
    """Return a snapshot's commit, or else the layers that must be uploaded first."""
    manifest = records.intact_manifest_of(db, snapshot_id)
    stored = {layer_id: _stored(db, layer_id) for layer_id in manifest.layers}
    found = {layer_id: layer for layer_id, layer in stored.items() if layer}
    if missing := sorted(manifest.layers - found.keys()):
        return missing
    row = db.execute(select(snapshots).filter_by(id=snapshot_id)).one()
    content = {"manifest": row.manifest, "device_state": row.device_state, "trace": row.trace}
    parent_id = tree.named_ancestor(db, snapshot_id)
    return Commit(snapshot_id=snapshot_id, layers=found, parent_id=parent_id, **content)


def _find(db: Connection, place: Packed | Origin) -> str | None:
    """Return this node's ID for a layer, if it has the layer."""
    if isinstance(place, Packed):
        return db.scalars(select(layers.c.id).filter_by(digest=place.digest)).first()
    for row in db.execute(select(remote_layers).filter_by(digest=place.digest)):
        if row.reference[:2] == place.reference[:2]:
            return str(row.layer_id)
    return None


def _set_place(db: Connection, layer_id: str, place: Packed | Origin) -> bool:
    if isinstance(place, Origin):
        return bool(db.execute(insert(remote_layers), {"layer_id": layer_id, **place.model_dump()}))
    values = {"digest": place.digest, "packed": place.model_dump()}
    return bool(db.execute(update(layers).filter_by(id=layer_id).values(values)).rowcount)


class _LayerDeleted(Exception):
    """A layer that a new snapshot was going to share has just been deleted."""


def _add(db: Connection, commit: Commit, new: Mapping[str, str], trace: Trace | None) -> None:
    if db.scalar(select(exists().where(snapshots.c.id == commit.snapshot_id))):
        return
    manifest = manifest_in(commit)
    ours = {}
    for name, stored in commit.layers.items():
        layer_id = _find(db, stored.place)
        if not layer_id:
            if name not in new:
                raise _LayerDeleted
            layer_id = new[name]
            records.add_layer(db, Layer(layer_id, stored.stored_bytes), LayerState.DURABLE)
            _set_place(db, layer_id, stored.place)
        ours[name] = layer_id
    stacks = {
        role: stack.model_copy(update={"layers": tuple(ours[name] for name in stack.layers)})
        for role, stack in manifest.stacks.items()
    }
    records.add_snapshot(db, manifest.changed(stacks=stacks), b"")
    values = {"trace": trace.units if trace else commit.trace, "has_own_trace": bool(trace)}
    change = update(snapshots).filter_by(id=commit.snapshot_id)
    db.execute(
        change.values(device_state=commit.device_state, parent_id=commit.parent_id, **values)
    )


class SnapshotTransfer:
    """Moves snapshots between the catalog and the repository."""

    def __init__(
        self, store: SnapshotStore, repository: Repository, member: Membership, sources: Sources
    ) -> None:
        self.store = store
        self.repository = repository
        self.member = member
        self._database = store.database
        self._sources = sources
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def upload(self, layer_id: str) -> None:
        """Upload a durable layer, unless its content is there. Then the cache may drop it."""
        is_there = exists().where(layers.c.id == layer_id)
        await self.member.ready()
        async with self._locks.setdefault(layer_id, asyncio.Lock()):
            try:
                if await self._database.run(Connection.scalar, select(is_there.where(UNPUBLISHED))):
                    await self._upload(layer_id)
            except AenvError:
                # Unless it has been deleted or merged meanwhile.
                if await self._database.run(Connection.scalar, select(is_there)):
                    raise

    async def _upload(self, layer_id: str) -> None:
        # Or every attempt during an outage would hash all of it again.
        await self.repository.objects.exists(documents.NODES + self.member.node_id)
        with as_storage_errors("publish a layer"):
            outgoing = await Outgoing.of(self.store.layers.path(layer_id))
            packed = outgoing.packed
            digests = {layer_id: packed.digest}
            with self.member.pinning(digests):
                await self.member.pin(digests)
                async with self._locks.setdefault(packed.digest, asyncio.Lock()):
                    if not await self.repository.objects.exists(packed.key):
                        await outgoing.upload(self.repository.objects)
            if await self._database.run(_set_place, layer_id, packed):
                await self.store.cache.copy_of(layer_id)

    async def export(self, snapshot_id: str) -> Commit:
        """Upload a snapshot's layers and return its commit. Keep a ref until that is saved."""
        await self.member.ready()
        await self.store.wait_until_durable(snapshot_id)
        while True:
            found = await self._database.run(_commit_of, snapshot_id)
            if isinstance(found, Commit):
                return found
            await gather_all(*map(self.upload, found))

    async def adopt(self, commit: Commit, record: Record) -> SnapshotRef:
        """Add a commit's snapshot to the catalog, with no data, and `record` it atomically."""
        trace: Trace | None = None

        def plan(db: Connection) -> dict[str, str]:
            if db.scalar(select(exists().where(snapshots.c.id == commit.snapshot_id))):
                return {}
            places = {name: stored.place for name, stored in commit.layers.items()}
            return {name: new_layer_id() for name in places if not _find(db, places[name])}

        async def pin_and_open() -> None:
            await self.member.pin(digests)
            try:
                await gather_all(*map(self._sources.open, packed.values()))
            except NotFound as error:
                raise NotFound(f"snapshot {commit.snapshot_id} has been deleted: {error}") from None

        async def find_trace() -> None:
            nonlocal trace
            # A damaged trace only costs speed.
            with contextlib.suppress(FormatError):
                trace = await self.repository.load(documents.TRACES + commit.snapshot_id, Trace)

        def add(db: Connection) -> None:
            _add(db, commit, new, trace)
            record(db, commit.snapshot_id)

        with self.store.refs.take(commit.snapshot_id) as ref:
            while True:
                new = await self._database.run(plan)
                places = {layer_id: commit.layers[name].place for name, layer_id in new.items()}
                packed = {each: at for each, at in places.items() if isinstance(at, Packed)}
                digests = {layer_id: each.digest for layer_id, each in packed.items()}
                with self.member.pinning(digests), contextlib.suppress(_LayerDeleted):
                    await gather_all(pin_and_open(), find_trace())
                    await self._database.run(add)
                    return ref.clone()
