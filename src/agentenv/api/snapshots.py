"""E2B's routes for snapshots."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from starlette.responses import JSONResponse

from agentenv.api.control_requests import SnapshotRequest
from agentenv.api.wording import Cursor, Limit, paged, rfc3339
from agentenv.catalog.paging import PageRequest
from agentenv.node import Node
from agentenv.snapshots import names
from agentenv.snapshots.store import SnapshotStore

Wait = Literal["durable"] | None


async def durability(store: SnapshotStore, snapshot_id: str, wait: Wait) -> dict[str, Any]:
    if wait:
        await store.wait_until_durable(snapshot_id)
    status = await store.status(snapshot_id)
    sizes = {"storedBytes": status.stored_bytes, "depth": status.depth}
    return {"durability": status.durability, **sizes}


def _snapshot(tagged: names.Tagged) -> dict[str, Any]:
    times = dict.fromkeys(("createdAt", "updatedAt"), rfc3339(tagged.created_at))
    return {
        "snapshotID": tagged.reference,
        "names": [tagged.reference] * bool(tagged.name),
        **times,
    }


def snapshot_routes(node: Node) -> APIRouter:
    router, store = APIRouter(), node.store

    @router.post("/sandboxes/{sandbox_id}/snapshots")
    async def snapshot(sandbox_id: str, body: SnapshotRequest | None = None) -> Response:
        body, spec = body or SnapshotRequest(), (await node.sandboxes.get(sandbox_id)).spec
        tagged = await node.sandboxes.snapshot(sandbox_id, body.name, memory=body.memory)
        sizes = {"cpuCount": spec.vcpus, "memoryMB": spec.memory_mib, "diskSizeMB": spec.disk_mib}
        return JSONResponse(_snapshot(tagged) | sizes, 201)

    @router.get("/snapshots")
    async def list_snapshots(
        sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
        name: str | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        request = PageRequest(limit, cursor)
        page = await store.database.run(names.list_taken, sandbox_id, name, request)
        return paged(page, [_snapshot(tagged) for tagged in page.items])

    @router.get("/snapshots/{reference:path}")
    async def describe_snapshot(reference: str, wait: Wait = None) -> Response:
        tagged = await store.database.run(names.resolve, reference)
        return JSONResponse(_snapshot(tagged) | await durability(store, tagged.snapshot_id, wait))

    return router
