"""The routes that no single node can answer."""

import collections
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import Connection

from agentenv import metrics
from agentenv.cluster import assignments, catalog, nodes, scheduler
from agentenv.cluster.client import NodeClient
from agentenv.cluster.nodes import NodeRecord
from agentenv.errors import NodeError, NotFound
from agentenv.runtime import endings
from agentenv.runtime.records import Sandbox, SandboxFilter
from agentenv.runtime.telemetry.transcript import Step
from agentenv.server.control.dependencies import OPERATOR_ONLY
from agentenv.server.control.inspection import LatestMetrics
from agentenv.server.control.lists import Lists
from agentenv.server.control.nodes import ClusterId
from agentenv.server.control.serialization import Repeated, split_commas
from agentenv.server.control.storage import NodeStorage
from agentenv.server.control.templates import ListedTemplate, describe_template
from agentenv.server.control.transcripts import StepInfo, Until, describe_transcript
from agentenv.server.control.tree import BranchInfo, Pruned, PruneRequest, describe_branch
from agentenv.storage.catalog.paging import Page, PageRequest
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.snapshots import names, tree
from agentenv.storage.snapshots.names import NamedSnapshot, TaggedSnapshot
from agentenv.storage.snapshots.tree import Branch
from agentenv.tasks import logging_failure, map_bounded
from agentenv.templates.records import SUMMARY

router = APIRouter()

CONCURRENCY = 16


class Cluster(Lists):
    """The cluster as a gateway's own routes see it: its database, its nodes and its lists."""

    def __init__(self, database: SharedDatabase, peers: NodeClient) -> None:
        super().__init__(database)
        self.database = database
        self.peers = peers

    async def sandboxes(self, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
        """Read a page of all nodes' sandboxes."""
        return await self.database.run(assignments.search, wanted, request)

    async def snapshots(
        self, only: names.SnapshotFilter, request: PageRequest
    ) -> Page[TaggedSnapshot]:
        """Read a page of all nodes' snapshots."""
        return await self.database.run(catalog.list_user_snapshots, only, request)

    async def templates(self, request: PageRequest) -> Page[ListedTemplate]:
        """Read a page of templates. Each node has its own `base`, and one stands for all."""
        page = await self.database.run(catalog.list_templates, request)
        items = [describe_template(SUMMARY.validate_python(summary)) for summary in page.items]
        if not page.cursor:
            with logging_failure("asking a node for its base template"):
                node = await self.database.run(scheduler.any_node)
                path = f"/templates/{names.BASE}"
                # The response model drops its `builds`.
                items.append(await self.peers.call(node, "GET", path, self.peers.trust.key))
        return Page(items, page.cursor)


async def _cluster(request: Request) -> Cluster:
    cluster: Cluster = request.app.state.lists
    return cluster


ThisCluster = Annotated[Cluster, Depends(_cluster)]
ApiKey = Annotated[str, Header(alias="x-api-key")]


def _find_snapshot(db: Connection, reference: str) -> NamedSnapshot:
    if entry := catalog.find(db, reference):
        return catalog.tagged_of(entry)
    raise NotFound(
        f"there is no sandbox or snapshot {reference[:200]!r};"
        " `aenv ls` and `aenv snapshot ls` list them"
    )


def _tree_around(db: Connection, subject: str) -> list[Branch]:
    if not subject:
        return catalog.tree(db, None)
    row = assignments.find(db, subject)
    found = catalog.tree(db, [row and row.ancestor], subject)
    if row or found or endings.find(db, subject):
        return found
    return catalog.tree(db, [_find_snapshot(db, subject).snapshot_id])


def _locate_prunable(db: Connection, body: PruneRequest) -> list[tuple[NamedSnapshot, NodeRecord]]:
    top = _find_snapshot(db, body.snapshot_id)
    kept = [_find_snapshot(db, reference) for reference in body.keep]
    found = []
    for named in tree.prunable(catalog.tree(db, [top.snapshot_id]), top, kept):
        entry = catalog.find(db, named.template_id + named.suffix)
        found.append((named, nodes.find(db, entry and entry.node_id) or scheduler.any_node(db)))
    return found


def _group_by_node(db: Connection, sandbox_ids: list[str]) -> list[tuple[NodeRecord, list[str]]]:
    found = collections.defaultdict(list)
    for sandbox_id in sandbox_ids:
        if row := assignments.find(db, sandbox_id):
            found[row.node_id].append(row.id)
    groups = [(nodes.find(db, node_id), ids) for node_id, ids in found.items()]
    return [(node, ids) for node, ids in groups if node]


@router.get("/nodes", dependencies=OPERATOR_ONLY)
async def list_nodes(cluster: ThisCluster, cluster_id: ClusterId = "local") -> list[dict[str, Any]]:
    """List each node's last report. A node that has only just joined has reported only its ID."""
    return await cluster.database.run(nodes.reports) if cluster_id == "local" else []


@router.get("/metrics", response_class=Response)
async def scrape() -> Response:
    """Return the gateway's own metrics for Prometheus."""
    return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)


@router.get("/sandboxes/metrics")
async def latest_metrics(
    cluster: ThisCluster, key: ApiKey, sandbox_ids: Repeated = None
) -> LatestMetrics:
    """Measure several sandboxes. Those whose node does not answer are left out."""
    found: LatestMetrics = {"sandboxes": {}}

    async def ask(group: tuple[NodeRecord, list[str]]) -> None:
        node, ids = group
        with logging_failure(f"asking {node} for metrics"):
            path = f"/sandboxes/metrics?sandbox_ids={','.join(ids)}"
            found["sandboxes"] |= (await cluster.peers.call(node, "GET", path, key))["sandboxes"]

    groups = await cluster.database.run(_group_by_node, split_commas(sandbox_ids))
    await map_bounded(ask, groups, CONCURRENCY)
    return found


@router.get("/sandboxes/{sandbox_id}/transcript")
async def transcript(
    cluster: ThisCluster, key: ApiKey, sandbox_id: str, branch: bool = False, until: Until = None
) -> list[StepInfo]:
    """Gather a sandbox's transcript from every node, since it may have run on several."""
    present = await cluster.database.run(nodes.present)

    async def read_steps(subject: str) -> list[Step]:
        path = f"/sandboxes/{quote(subject, safe='')}/steps"
        parts = await map_bounded(
            lambda node: cluster.peers.call(node, "GET", path, key), present, CONCURRENCY
        )
        return [Step(**stored) for part in parts for stored in part]

    is_known = await cluster.database.run(
        lambda db: assignments.find(db, sandbox_id) or endings.find(db, sandbox_id)
    )
    if not is_known:
        raise endings.unknown(sandbox_id)
    return await describe_transcript(read_steps, sandbox_id, branch, until)


@router.get("/storage")
async def storage(cluster: ThisCluster, key: ApiKey) -> list[NodeStorage]:
    """List what takes the disk of every node."""
    present = await cluster.database.run(nodes.present)
    reports = await map_bounded(
        lambda node: cluster.peers.call(node, "GET", "/storage", key), present, CONCURRENCY
    )
    return [report for (report,) in reports]


@router.delete("/cache", dependencies=OPERATOR_ONLY, status_code=204)
async def prune(cluster: ThisCluster, request: Request, key: ApiKey) -> None:
    """Prune the cache of every node."""
    path = f"/cache?{request.query_params}"
    present = await cluster.database.run(nodes.present)
    await map_bounded(
        lambda node: cluster.peers.call(node, "DELETE", path, key), present, CONCURRENCY
    )


@router.get("/snapshot-tree")
async def list_tree(cluster: ThisCluster, of: str = "") -> list[BranchInfo]:
    """List the tree of all snapshots, or the part around one sandbox or snapshot."""
    return list(map(describe_branch, await cluster.database.run(_tree_around, of)))


@router.post("/snapshot-tree/prune")
async def prune_tree(cluster: ThisCluster, body: PruneRequest, key: ApiKey) -> Pruned:
    """Delete a snapshot and its descendants, each through the node that has it."""

    async def delete(located: tuple[NamedSnapshot, NodeRecord]) -> None:
        named, node = located
        path = f"/templates/{quote(named.template_id + named.suffix)}"
        try:
            await cluster.peers.call(node, "DELETE", path, key)
        except NodeError as error:
            if error.status != 404:
                raise

    prunable = await cluster.database.run(_locate_prunable, body)
    if not body.dry_run:
        await map_bounded(delete, prunable, CONCURRENCY)
    return {"deleted": tree.handles_among([named for named, _ in prunable])}
