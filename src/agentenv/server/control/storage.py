"""The route that tells what takes a node's disk."""

import asyncio
import platform
from typing import NotRequired

from fastapi import APIRouter
from typing_extensions import TypedDict

from agentenv.server.control.dependencies import ThisNode
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots import usage
from agentenv.tasks import logging_failure

router = APIRouter()


class StoredItem(TypedDict):
    """Something that takes room. Deleting it frees its `exclusiveBytes`; others share the rest."""

    kind: usage.Kind
    name: str
    key: str | None
    bytes: int
    exclusiveBytes: int


class KeyStorage(TypedDict):
    """The bytes that count toward a key's quota. The operator's key is null."""

    key: str | None
    bytes: int


class DiskInfo(TypedDict):
    """A node's disk, and what can be freed there without a loss."""

    totalBytes: int
    freeBytes: int
    reserveBytes: int
    # `DELETE /cache` frees this.
    buildCacheBytes: int
    # `aenv gc` frees this. It is null if the repository does not answer.
    repositoryGarbageBytes: int | None


class NodeStorage(TypedDict):
    """What the caller has on one node. Only the operator is told of the disk."""

    host: str
    items: list[StoredItem]
    keys: list[KeyStorage]
    disk: NotRequired[DiskInfo]


async def _describe_disk(node: Node, build_cache_bytes: int) -> DiskInfo:
    garbage = None
    with logging_failure("measuring the repository's garbage"):
        garbage = await node.runtime.repository_sync.garbage_bytes()
    space = node.disk.space()
    return {
        "totalBytes": space.total_bytes,
        "freeBytes": space.free_bytes,
        "reserveBytes": node.disk.reserve_of(space),
        "buildCacheBytes": build_cache_bytes,
        "repositoryGarbageBytes": garbage,
    }


@router.get("/storage")
async def storage(node: ThisNode) -> list[NodeStorage]:
    """List what takes the disk, largest first. A gateway lists every node's."""
    found = await node.store.database.run(usage.measure)
    allocated = node.store.layers.allocated_bytes
    written = await asyncio.to_thread(
        lambda: {holder: allocated(upper) for holder, upper in found.uppers.items()}
    )
    for holder, size in written.items():
        found.by_owner[holder.owner] += size
    items: list[StoredItem] = [
        {
            "kind": holder.kind,
            "name": holder.name,
            "key": holder.owner or None,
            "bytes": held.total + written.get(holder, 0),
            "exclusiveBytes": held.exclusive + written.get(holder, 0),
        }
        for holder, held in found.held.items()
        if owners.may_see(holder.owner)
    ]
    report: NodeStorage = {
        "host": platform.node(),
        "items": sorted(items, key=lambda item: -item["exclusiveBytes"]),
        "keys": [
            {"key": owner or None, "bytes": size}
            for owner, size in sorted(found.by_owner.items())
            if owners.may_see(owner)
        ],
    }
    if owners.current.get() == owners.OPERATOR:
        report["disk"] = await _describe_disk(node, found.build_cache)
    return [report]
