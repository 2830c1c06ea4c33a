"""Snapshots that are kept because making them took work: converted layers, and steps of builds."""

import contextlib
import hashlib
import json

from sqlalchemy import Connection, delete, exists, insert, update

from agentenv.errors import NotFound, SnapshotLost
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import cached, now, snapshot_layers, snapshot_references
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import SnapshotStore


def key_of(*facts: object) -> str:
    """Return the cache key of some inputs. It differs by owner, since clients may lie in them."""
    text = owners.scoped(json.dumps(facts, default=str, sort_keys=True))
    return hashlib.sha256(text.encode()).hexdigest()


def put(db: Connection, key: str, snapshot_id: str) -> None:
    """Keep a snapshot under `key`."""
    manifest = records.manifest_of(db, snapshot_id)
    # Whoever has this layer has all the others too.
    top = manifest.stacks[Role.MEMORY if manifest.platform else Role.DISK].layers[-1]
    db.execute(delete(cached).where(cached.c.key == key))
    values = {"snapshot_id": snapshot_id, "layer_id": top, "used_at": now()}
    db.execute(insert(cached), {"key": key, **values})


async def find(store: SnapshotStore, key: str) -> SnapshotRef | None:
    """Return a ref to the snapshot under `key`, if it is intact, and mark it as used."""
    touch = update(cached).where(cached.c.key == key).returning(cached.c.snapshot_id)
    found = await store.database.run(lambda db: db.scalar(touch.values(used_at=now())))
    with contextlib.suppress(NotFound, SnapshotLost), store.refs.take(found or "") as ref:
        await store.manifest(ref.id)
        return ref.clone()
    return None


def prune(db: Connection, unused_since: int) -> int:
    """Delete and count unused entries. Those whose disks are still built on are free, so stay."""
    users = snapshot_layers.c
    is_free = [
        ~exists().where(users.layer_id == cached.c.layer_id, users.snapshot_id == column)
        for column in snapshot_references
        if column is not cached.c.snapshot_id
    ]
    return db.execute(delete(cached).where(cached.c.used_at <= unused_since, *is_free)).rowcount
