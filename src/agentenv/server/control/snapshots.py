"""E2B's routes for snapshots."""

from typing import Any, Literal

from fastapi import APIRouter, Response
from starlette.responses import JSONResponse

from agentenv.errors import InvalidRequest
from agentenv.server.control.sandbox_requests import ExpiryRequest, SnapshotRequest
from agentenv.server.control.serialization import rfc3339
from agentenv.server.node import Node
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.store import SnapshotStore

Wait = Literal["durable", "published"] | None


async def durability(store: SnapshotStore, snapshot_id: str, is_published: bool) -> dict[str, Any]:
    status = await store.status(snapshot_id)
    sizes = {"storedBytes": status.stored_bytes, "depth": status.depth}
    is_published &= status.durability == "durable"
    return {"durability": status.durability, "published": is_published, **sizes}


def _in(seconds: int | None) -> int | None:
    return None if seconds is None else now() + seconds * 10**6


def describe_snapshot(tagged: names.NamedSnapshot) -> dict[str, Any]:
    times = dict.fromkeys(("createdAt", "updatedAt"), rfc3339(tagged.created_at))
    return {
        "snapshotID": tagged.reference,
        "names": [tagged.reference] * bool(tagged.name),
        **times,
        "expiresAt": tagged.expires_at and rfc3339(tagged.expires_at),
    }


def snapshot_routes(node: Node) -> APIRouter:
    router, store, sharing = APIRouter(), node.store, node.runtime.repository_sync

    @router.post("/sandboxes/{sandbox_id}/snapshots")
    async def snapshot(sandbox_id: str, body: SnapshotRequest | None = None) -> Response:
        body, spec = body or SnapshotRequest(), (await node.sandboxes.get(sandbox_id)).spec
        is_given = "expires_in_seconds" in body.model_fields_set
        expires_at = _in(body.expires_in_seconds if is_given else store.settings.expiry_secs)
        tagged = await node.sandboxes.snapshot(
            sandbox_id, body.name, memory=body.memory, expires_at=expires_at
        )
        sizes = {"cpuCount": spec.vcpus, "memoryMB": spec.memory_mib, "diskSizeMB": spec.disk_mib}
        return JSONResponse(describe_snapshot(tagged) | sizes, 201)

    @router.get("/snapshots/{reference:path}")
    async def snapshot_info(reference: str, wait: Wait = None) -> Response:
        tagged = await sharing.names.resolve(reference)
        if wait == "published" and tagged.name == names.BASE:
            raise InvalidRequest(f"'{names.BASE}' is never published: each node has its own")
        await sharing.wait(
            wait or "usable", tagged.snapshot_id, sharing.names.backlog, tagged.template_id
        )
        state = await durability(
            store, tagged.snapshot_id, await sharing.names.is_published(tagged)
        )
        return JSONResponse(describe_snapshot(tagged) | state)

    @router.put("/snapshots/{reference:path}/expiry", status_code=204)
    async def set_expiry(reference: str, body: ExpiryRequest) -> None:
        await sharing.names.resolve(reference)
        await store.database.run(names.set_expiry, reference, _in(body.expires_in_seconds))
        await sharing.publish_tags(reference)

    return router
