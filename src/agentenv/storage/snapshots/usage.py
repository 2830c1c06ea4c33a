"""What takes a node's disk, by template, snapshot, sandbox and volume."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlalchemy import Connection, select

from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import (
    builds,
    cached,
    layers,
    sandboxes,
    snapshot_layers,
    templates,
    variants,
    volumes,
)
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import TaggedSnapshot

Kind = Literal["template", "snapshot", "sandbox", "volume"]


class Holder(NamedTuple):
    """Something that a user can delete."""

    kind: Kind
    name: str
    owner: str


class HeldBytes(NamedTuple):
    """The bytes that something needs, and the part of them that nothing else does."""

    total: int
    exclusive: int


@dataclass
class Usage:
    """All that a node's catalog accounts for."""

    held: dict[Holder, HeldBytes] = field(default_factory=dict)
    # As a key's quota counts them.
    by_owner: dict[str, int] = field(default_factory=dict)
    # Cached steps and image layers that no template needs.
    build_cache: int = 0
    # The writable layer of each running sandbox, whose size only its file has.
    uppers: dict[Holder, str] = field(default_factory=dict)


def _snapshots_by_holder(db: Connection) -> dict[Holder, set[str]]:
    found = defaultdict[Holder, set[str]](set)
    taken = defaultdict[str, TaggedSnapshot](lambda: TaggedSnapshot([]))
    for named in map(names.tagged_from, db.execute(names.TAGGED)):
        if named.recipe is None:
            taken[named.snapshot_id].tags.append(named)
        else:
            name = named.name or named.template_id
            found[Holder("template", name, named.owner)].add(named.snapshot_id)
    for snapshot_id, snapshot in taken.items():
        found[Holder("snapshot", snapshot.handle.reference, snapshot.handle.owner)].add(snapshot_id)
    ready = select(templates, builds.c.snapshot_id).join(builds)
    for row in db.execute(ready.where(builds.c.snapshot_id.is_not(None))):
        found[Holder("template", row.name or row.id, row.owner)].add(row.snapshot_id)
    other_shapes = defaultdict[str, list[str]](list)
    for row in db.execute(select(variants)):
        other_shapes[row.source_id].append(row.snapshot_id)
    for snapshot_ids in found.values():
        snapshot_ids.update([shape for source in snapshot_ids for shape in other_shapes[source]])
    for row in db.execute(select(*sandboxes.c["id", "owner", "head", "origin"])):
        found[Holder("sandbox", row.id, row.owner)] = {row.head, row.origin or row.head}
    return found


def measure(db: Connection) -> Usage:
    """Account for every layer and volume. It is one transaction."""
    sizes = {
        row.id: row.stored_bytes for row in db.execute(select(*layers.c["id", "stored_bytes"]))
    }
    layers_of = defaultdict[str, set[str]](set)
    for snapshot_id, layer_id in db.execute(select(snapshot_layers)):
        layers_of[snapshot_id].add(layer_id)
    needed = {
        holder: {layer for snapshot_id in snapshot_ids for layer in layers_of[snapshot_id]}
        for holder, snapshot_ids in _snapshots_by_holder(db).items()
    }
    users = Counter(layer for own in needed.values() for layer in own)

    usage = Usage()
    for holder, own in needed.items():
        exclusive = sum(sizes[layer] for layer in own if users[layer] == 1)
        usage.held[holder] = HeldBytes(sum(sizes[layer] for layer in own), exclusive)
    for row in db.execute(select(volumes)):
        usage.held[Holder("volume", row.name, row.owner)] = HeldBytes(*[row.used_bytes] * 2)
    for owner in {holder.owner for holder in usage.held}:
        usage.by_owner[owner] = db.scalar(select(owners.stored_bytes(owner))) or 0
    in_cache = {
        layer for each in db.scalars(select(cached.c.snapshot_id)) for layer in layers_of[each]
    }
    usage.build_cache = sum(sizes[layer] for layer in in_cache if not users[layer])
    running = select(*sandboxes.c["id", "owner", "upper"]).where(sandboxes.c.upper.is_not(None))
    usage.uppers = {Holder("sandbox", row.id, row.owner): row.upper for row in db.execute(running)}
    return usage
