"""The routes that no single node can answer."""

import collections
import contextlib
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Header, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import Connection
from starlette.responses import JSONResponse

from agentenv import metrics
from agentenv.cluster import catalog, nodes, ownership, placement
from agentenv.cluster.client import NodeClient
from agentenv.cluster.nodes import NodeRecord
from agentenv.errors import AenvError, NodeError, NotFound
from agentenv.runtime import endings
from agentenv.runtime.endings import EndedSandbox
from agentenv.runtime.records import Sandbox, SandboxFilter
from agentenv.server.control.keys import FOR_THE_OPERATOR
from agentenv.server.control.serialization import Several, words_of
from agentenv.server.control.templates import describe_template
from agentenv.server.control.tree import PruneRequest, describe_branch
from agentenv.storage.catalog.paging import Page, PageRequest
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.snapshots import names, tree
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.storage.snapshots.tree import Branch
from agentenv.tasks import map_bounded
from agentenv.templates.records import SUMMARY

_AT_ONCE = 16

Key = Annotated[str, Header(alias="x-api-key")]


class ClusterLists:
    def __init__(self, database: SharedDatabase, peers: NodeClient) -> None:
        self._run, self._peers = database.run, peers

    async def sandboxes(self, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
        return await self._run(ownership.search, wanted, request)

    async def endings(self, prefix: str, request: PageRequest) -> Page[EndedSandbox]:
        return await self._run(endings.search, prefix, request)

    async def snapshots(
        self, sandbox_id: str | None, name: str | None, request: PageRequest
    ) -> Page[NamedSnapshot]:
        return await self._run(catalog.list_user_snapshots, sandbox_id, name, request)

    async def templates(self, request: PageRequest) -> Page[dict[str, Any]]:
        """Each node has a `base` of its own, and one of them stands for all."""
        page = await self._run(catalog.list_templates, request)
        items = [describe_template(SUMMARY.validate_python(each)) for each in page.items]
        with contextlib.suppress(AenvError):
            if not page.cursor:
                member, key = await self._run(placement.any_node), self._peers.trust.key
                items.append(await self._peers.call(member, "GET", f"/templates/{names.BASE}", key))
                del items[-1]["builds"]
        return Page(items, page.cursor)


def _taken(db: Connection, reference: str) -> NamedSnapshot:
    if entry := catalog.find(db, reference):
        return catalog.tagged_of(entry)
    raise NotFound(f"there is no sandbox or snapshot {reference[:200]!r}")


def _around(db: Connection, subject: str) -> list[Branch]:
    if not subject:
        return catalog.tree(db, None)
    row = ownership.find(db, subject)
    found = catalog.tree(db, [row and row.ancestor], subject)
    if row or found or endings.find(db, subject):
        return found
    return catalog.tree(db, [_taken(db, subject).snapshot_id])


def _doomed(db: Connection, body: PruneRequest) -> list[tuple[NamedSnapshot, NodeRecord]]:
    top, kept = _taken(db, body.snapshot_id), [_taken(db, each) for each in body.keep]
    found = []
    for tagged in tree.prunable(catalog.tree(db, [top.snapshot_id]), top, kept):
        entry = catalog.find(db, tagged.template_id + tagged.suffix)
        found.append((tagged, nodes.find(db, entry and entry.node_id) or placement.any_node(db)))
    return found


def _by_node(db: Connection, sandbox_ids: list[str]) -> list[tuple[NodeRecord, list[str]]]:
    found = collections.defaultdict(list)
    for row in filter(None, (ownership.find(db, each) for each in sandbox_ids)):
        found[row.node_id].append(row.id)
    return [(member, ids) for key, ids in found.items() if (member := nodes.find(db, key))]


def overview_routes(database: SharedDatabase, peers: NodeClient) -> APIRouter:
    router, run = APIRouter(), database.run

    @router.get("/nodes", dependencies=FOR_THE_OPERATOR)
    async def list_nodes(cluster: Annotated[str, Query(alias="clusterID")] = "local") -> Response:
        return JSONResponse(await run(nodes.reports) if cluster == "local" else [])

    @router.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)

    @router.get("/sandboxes/metrics")
    async def latest_metrics(key: Key, sandbox_ids: Several = None) -> Response:
        found: dict[str, Any] = {}

        async def ask(group: tuple[NodeRecord, list[str]]) -> None:
            # As with a guest that does not answer.
            with contextlib.suppress(AenvError):
                path = f"/sandboxes/metrics?sandbox_ids={','.join(group[1])}"
                found.update((await peers.call(group[0], "GET", path, key))["sandboxes"])

        await map_bounded(ask, await run(_by_node, words_of(sandbox_ids)), _AT_ONCE)
        return JSONResponse({"sandboxes": found})

    @router.delete("/cache", dependencies=FOR_THE_OPERATOR, status_code=204)
    async def prune(request: Request, key: Key) -> None:
        path = f"/cache?{request.query_params}"
        members = await run(nodes.present)
        await map_bounded(lambda each: peers.call(each, "DELETE", path, key), members, _AT_ONCE)

    @router.get("/snapshot-tree")
    async def list_tree(of: str = "") -> Response:
        return JSONResponse(list(map(describe_branch, await run(_around, of))))

    @router.post("/snapshot-tree/prune")
    async def prune_tree(body: PruneRequest, key: Key) -> Response:
        async def delete(member: tuple[NamedSnapshot, NodeRecord]) -> None:
            path = f"/templates/{quote(member[0].template_id + member[0].suffix)}"
            try:
                await peers.call(member[1], "DELETE", path, key)
            except NodeError as error:
                if error.status != 404:
                    raise

        doomed = await run(_doomed, body)
        await map_bounded(delete, [] if body.dry_run else doomed, _AT_ONCE)
        return JSONResponse({"deleted": [tagged.reference for tagged, _ in doomed]})

    return router
