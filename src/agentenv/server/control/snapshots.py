"""The routes that take and describe snapshots. They are deleted as templates are."""

from typing import Literal

from fastapi import APIRouter
from typing_extensions import TypedDict

from agentenv.config.storage import Durability
from agentenv.errors import InvalidRequest
from agentenv.runtime.records import SnapshotOptions
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.sandbox_requests import ExpiryRequest, SnapshotRequest
from agentenv.server.control.serialization import optional_rfc3339, rfc3339
from agentenv.server.http.bodies import Text
from agentenv.server.node import Node
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.store import SnapshotStore

router = APIRouter()

Wait = Durability | None


class StorageStatus(TypedDict):
    """How safely a snapshot or a paused sandbox is stored, and how large it is."""

    durability: Literal["usable", "durable", "lost"]
    published: bool
    storedBytes: int
    depth: int


class ListedSnapshot(TypedDict):
    """A snapshot in a list."""

    snapshotID: str
    names: list[str]
    createdAt: str
    updatedAt: str
    expiresAt: str | None
    # The sandbox that it was taken from.
    sandboxID: str | None
    metadata: dict[str, str]


class NewSnapshot(ListedSnapshot):
    """A snapshot that has just been taken, with its sandbox's size."""

    cpuCount: int
    memoryMB: int
    diskSizeMB: int


class SnapshotInfo(ListedSnapshot, StorageStatus):
    """A snapshot, and how it is stored."""


async def storage_status(
    store: SnapshotStore, snapshot_id: str, is_published: bool
) -> StorageStatus:
    """Describe how a snapshot is stored."""
    status = await store.status(snapshot_id)
    return {
        "durability": status.durability,
        "published": is_published and status.durability == "durable",
        "storedBytes": status.stored_bytes,
        "depth": status.depth,
    }


def describe_snapshot(snapshot: names.TaggedSnapshot) -> ListedSnapshot:
    """Describe a snapshot for a list."""
    named = snapshot.handle
    return {
        "snapshotID": named.reference,
        "names": snapshot.names,
        "createdAt": rfc3339(named.created_at),
        "updatedAt": rfc3339(named.created_at),
        "expiresAt": optional_rfc3339(named.expires_at),
        "sandboxID": named.sandbox_id,
        "metadata": named.metadata,
    }


def _from_now(seconds: int | None) -> int | None:
    return None if seconds is None else now() + seconds * 10**6


def snapshot_options(node: Node, body: SnapshotRequest) -> SnapshotOptions:
    """Return how a snapshot is to be taken, with the server's default for its expiry."""
    # An explicit null means never, whatever the server's default is.
    is_given = "expires_in_seconds" in body.model_fields_set
    seconds = body.expires_in_seconds if is_given else node.settings.snapshot.expiry_secs
    return SnapshotOptions(body.name, body.memory, _from_now(seconds), body.metadata or {})


@router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
async def snapshot(
    node: ThisNode, sandbox_id: str, body: SnapshotRequest | None = None, wait: Wait = None
) -> NewSnapshot:
    """Take a snapshot of a sandbox, which goes on running. `wait` says when to answer."""
    body = body or SnapshotRequest()
    spec = (await node.sandboxes.get(sandbox_id)).spec
    taken = await node.sandboxes.snapshot(sandbox_id, snapshot_options(node, body), wait)
    return {
        **describe_snapshot(taken),
        "cpuCount": spec.vcpus,
        "memoryMB": spec.memory_mib,
        "diskSizeMB": spec.disk_mib,
    }


@router.get("/snapshots/{reference:path}")
async def snapshot_info(node: ThisNode, reference: str, wait: Wait = None) -> SnapshotInfo:
    """Describe a snapshot. With `wait`, answer once it is durable or published."""
    sync = node.runtime.repository_sync
    named = await sync.names.resolve_whole(reference)
    if wait == "published" and named.name == names.BASE:
        raise InvalidRequest(f"'{names.BASE}' is never published: each node has its own")
    await sync.wait(named, wait or "usable")
    is_published = await sync.names.is_published(named)
    storage = await storage_status(node.store, named.snapshot_id, is_published)
    snapshot = names.TaggedSnapshot([named])
    if named.recipe is None:
        snapshot = await node.store.database.run(names.with_tags, named)
    return {**describe_snapshot(snapshot), **storage}


@router.put("/snapshots/{reference:path}/expiry", status_code=204)
async def set_expiry(node: ThisNode, reference: str, body: ExpiryRequest) -> None:
    """Set when a snapshot is deleted."""
    await node.runtime.repository_sync.names.resolve_whole(reference)
    await node.store.database.run(names.set_expiry, reference, _from_now(body.expires_in_seconds))
    await node.runtime.repository_sync.publish_tags(reference)


@router.patch("/snapshots/{reference:path}/metadata", status_code=204)
async def add_metadata(node: ThisNode, reference: str, body: dict[Text, Text]) -> None:
    """Add to a snapshot's metadata, as with a score that is known only later."""
    await node.runtime.repository_sync.names.resolve_whole(reference)
    await node.store.database.run(names.add_metadata, reference, body)
    await node.runtime.repository_sync.publish_tags(reference)
