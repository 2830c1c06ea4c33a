"""Snapshots and their layers in the catalog. Each function is part of a transaction."""

from collections.abc import Collection, Container, Sequence
from enum import StrEnum

import cramjam
from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, insert, select, update

from agentenv.errors import NotFound, SnapshotLost
from agentenv.host import probes
from agentenv.storage.catalog.schema import (
    layers,
    remote_layers,
    snapshot_layers,
    snapshot_references,
    snapshots,
)
from agentenv.storage.layers.store import Layer
from agentenv.storage.snapshots.manifest import VERSION, Inheritance, Manifest, Role

# True of a layer whose only copy is on this node.
UNPUBLISHED = layers.c.digest.is_(None) & ~exists().where(remote_layers.c.layer_id == layers.c.id)


class LayerState(StrEnum):
    """How far a layer is on its way to being durable."""

    # In a stopped VMM's memory.
    FROZEN = "frozen"
    # In its file, which is not yet synced.
    WRITTEN = "written"
    DURABLE = "durable"
    LOST = "lost"


def is_lost(snapshot_id: ColumnElement[str]) -> ColumnElement[bool]:
    """Return the SQL condition that a snapshot has a lost layer."""
    lost = select(layers.c.id).filter_by(state=LayerState.LOST)
    links = snapshot_layers.c
    return exists().where(links.snapshot_id == snapshot_id, links.layer_id.in_(lost))


# Building a statement takes longer than running it, and these are in every operation.
_BY_ID = snapshots.c.id == bindparam("key")
_MANIFEST = select(snapshots.c.manifest, is_lost(snapshots.c.id)).where(_BY_ID)
_DEVICE_STATE = select(snapshots.c.device_state).where(_BY_ID)
_TRACE = select(snapshots.c.trace).where(_BY_ID)
_LAYERS = (
    select(layers.c.id, layers.c.state, layers.c.stored_bytes)
    .join(snapshot_layers)
    .where(snapshot_layers.c.snapshot_id == bindparam("key"))
)
_DELETE = delete(snapshots).where(_BY_ID).returning(snapshots.c.parent_id)
_REPARENT = (
    update(snapshots)
    .where(snapshots.c.parent_id == bindparam("key"))
    .values(parent_id=bindparam("parent"))
)
_UNREFERENCED = select(snapshots.c.id).where(
    *(~exists().where(column == snapshots.c.id) for column in snapshot_references)
)
_UNREFERENCED_AMONG = _UNREFERENCED.where(snapshots.c.id.in_(bindparam("keys", expanding=True)))
_DELETE_UNUSED_LAYERS = (
    delete(layers)
    .where(~exists().where(snapshot_layers.c.layer_id == layers.c.id))
    .returning(layers.c.id)
)


def add_layer(db: Connection, layer: Layer, state: LayerState, vm_id: str | None = None) -> None:
    """Add a layer. A frozen one names the VMM that holds it."""
    values = {"id": layer.id, "stored_bytes": layer.stored_bytes, "boot_id": probes.boot_id()}
    db.execute(insert(layers), {**values, "state": state, "vm_id": vm_id})


def set_layer_state(db: Connection, /, layer_id: str, state: LayerState, **values: int) -> None:
    """Set a layer's state and any other columns. No VMM holds it afterwards."""
    db.execute(
        update(layers).where(layers.c.id == layer_id).values(state=state, vm_id=None, **values)
    )


def unsettled_layers(db: Connection) -> dict[str, str | None]:
    """Return the layers that can still be made durable, with the VMM of each frozen one.

    Those that an earlier boot of the host left unfinished are marked as lost.
    """
    unsettled = layers.c.state.in_([LayerState.FROZEN, LayerState.WRITTEN])
    earlier = layers.c.boot_id != probes.boot_id()
    db.execute(update(layers).where(unsettled, earlier).values(state=LayerState.LOST, vm_id=None))
    return {row.id: row.vm_id for row in db.execute(select(layers).where(unsettled))}


def layer_ids(db: Connection) -> set[str]:
    """Return the IDs of all layers."""
    return set(db.scalars(select(layers.c.id)))


def layers_of(db: Connection, snapshot_id: str) -> dict[str, tuple[LayerState, int]]:
    """Return the state and the stored size of each of a snapshot's layers."""
    rows = db.execute(_LAYERS, {"key": snapshot_id})
    return {layer_id: (LayerState(state), size) for layer_id, state, size in rows}


def is_durable(db: Connection, snapshot_id: str) -> bool:
    """Return whether all of a snapshot's layers are durable."""
    return all(state is LayerState.DURABLE for state, _ in layers_of(db, snapshot_id).values())


def _link(db: Connection, manifest: Manifest) -> None:
    links = [{"snapshot_id": manifest.id, "layer_id": layer} for layer in manifest.layers]
    db.execute(insert(snapshot_layers), links)


def add_snapshot(db: Connection, manifest: Manifest, device_state: bytes) -> None:
    """Add a snapshot whose layers are in the catalog. It inherits its parent's trace."""
    manifest = manifest.changed(version=VERSION)
    values: dict[str, object] = {"id": manifest.id, "manifest": manifest.model_dump_json()}
    values["parent_id"] = manifest.parent
    values["device_state"] = bytes(cramjam.zstd.compress(device_state, level=1))
    values["trace"] = trace_of(db, manifest.parent) if manifest.platform else b""
    db.execute(insert(snapshots), {**values, "has_own_trace": False})
    _link(db, manifest)


def add_twin(db: Connection, snapshot_id: str, twin_id: str, inheritance: Inheritance) -> None:
    """Add a child of a snapshot that has the same content."""
    twin = intact_manifest_of(db, snapshot_id).changed(id=twin_id, parent=snapshot_id)
    add_snapshot(db, twin.changed(inheritance=inheritance), device_state_of(db, snapshot_id))


def _manifest_of(db: Connection, snapshot_id: str) -> tuple[Manifest, bool]:
    row = db.execute(_MANIFEST, {"key": snapshot_id}).first()
    if not row:
        raise NotFound(f"snapshot {snapshot_id} does not exist")
    return Manifest.parse(row[0]), row[1]


def manifest_of(db: Connection, snapshot_id: str) -> Manifest:
    """Return a snapshot's manifest, even if the snapshot is lost."""
    return _manifest_of(db, snapshot_id)[0]


def intact_manifest_of(db: Connection, snapshot_id: str) -> Manifest:
    """Return a snapshot's manifest, or raise SnapshotLost."""
    manifest, has_lost_layer = _manifest_of(db, snapshot_id)
    if has_lost_layer:
        raise SnapshotLost(
            "the snapshot is lost: the host or the VMM that held it stopped before it was durable"
        )
    return manifest


def find_intact(db: Connection, snapshot_id: str) -> Manifest | None:
    """Return a snapshot's manifest, unless the snapshot has been deleted or lost."""
    row = db.execute(_MANIFEST, {"key": snapshot_id}).first()
    return Manifest.parse(row[0]) if row and not row[1] else None


def device_state_of(db: Connection, snapshot_id: str) -> bytes:
    """Return the VMM's own state in a snapshot."""
    compressed = db.execute(_DEVICE_STATE, {"key": snapshot_id}).scalar_one()
    return bytes(cramjam.zstd.decompress(compressed))


def trace_of(db: Connection, snapshot_id: str | None) -> bytes:
    """Return a snapshot's trace, which is empty if it has none."""
    return db.scalar(_TRACE, {"key": snapshot_id}) or b""


def _users_of(db: Connection, layer_id: str) -> Sequence[str]:
    query = select(snapshot_layers.c.snapshot_id).where(snapshot_layers.c.layer_id == layer_id)
    return db.scalars(query).all()


def memory_size_under(db: Connection, layer_id: str) -> int:
    """Return the size of the memory that a layer belongs to."""
    return manifest_of(db, _users_of(db, layer_id)[0]).size.memory_bytes


def replace_run(db: Connection, role: Role, run: tuple[str, ...], merged: Layer) -> None:
    """Put a durable layer in place of the `run` that it was merged from, in every snapshot."""
    add_layer(db, merged, LayerState.DURABLE)
    for snapshot_id in _users_of(db, run[-1]):
        manifest = manifest_of(db, snapshot_id)
        stack = manifest.stacks[role]
        end = stack.layers.index(run[-1]) + 1
        start = end - len(run)
        if start < stack.shared or stack.layers[start:end] != run:
            continue
        shorter = (*stack.layers[:start], merged.id, *stack.layers[end:])
        stacks = {**manifest.stacks, role: stack.model_copy(update={"layers": shorter})}
        manifest = manifest.model_copy(update={"stacks": stacks})
        text = manifest.model_dump_json()
        db.execute(update(snapshots).where(snapshots.c.id == snapshot_id).values(manifest=text))
        db.execute(delete(snapshot_layers).where(snapshot_layers.c.snapshot_id == snapshot_id))
        _link(db, manifest)


def unreferenced_among(db: Connection, snapshot_ids: Collection[str]) -> set[str]:
    """Return those of the snapshots that nothing in the catalog refers to."""
    return set(db.scalars(_UNREFERENCED_AMONG, {"keys": list(snapshot_ids)}))


def delete_unreferenced(db: Connection, held: Container[str]) -> tuple[set[str], set[str]]:
    """Delete the snapshots and layers that nothing uses, and return the IDs of each kind."""
    gone: set[str] = set()
    # Again, because a snapshot takes its variants' references with it.
    while unused_ids := [each for each in db.scalars(_UNREFERENCED).all() if each not in held]:
        for snapshot_id in unused_ids:
            parent = db.scalar(_DELETE, {"key": snapshot_id})
            db.execute(_REPARENT, {"key": snapshot_id, "parent": parent})
        gone.update(unused_ids)
    return gone, set(db.scalars(_DELETE_UNUSED_LAYERS))
