"""The gateway's routes that add up what all nodes know, and go on without a node that is silent."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter

from agentenv.cluster import nodes
from agentenv.cluster.nodes import NodeRecord
from agentenv.runtime.telemetry.starts import StartCount
from agentenv.server.control.builds import RecentBuild
from agentenv.server.control.serialization import Limit, Repeated
from agentenv.server.control.summary import RunSummary, Span, Window, summarize
from agentenv.server.control.transcripts import OriginInfo, ids_for_origins
from agentenv.server.gateway.overview import CONCURRENCY, ApiKey, Cluster, ThisCluster
from agentenv.storage.catalog.schema import placements
from agentenv.tasks import logging_failure, map_bounded

router = APIRouter()

_ANSWER_SECONDS = 20


async def _ask_every_node(cluster: Cluster, path: str, key: str) -> tuple[list[Any], list[str]]:
    """Return the nodes' answers to a GET, and the IDs of the nodes that gave none."""
    answers: dict[str, Any] = {}
    route = path.partition("?")[0]

    async def ask(node: NodeRecord) -> None:
        with logging_failure(f"asking {node} for {route}"), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers[node.id] = await cluster.peers.call(node, "GET", path, key)

    present = await cluster.database.run(nodes.present)
    await map_bounded(ask, present, CONCURRENCY)
    return list(answers.values()), [node.id[:12] for node in present if node.id not in answers]


@router.get("/summary")
async def summary(cluster: ThisCluster, key: ApiKey, seconds: Span = 3600) -> RunSummary:
    """Count sandboxes by state, and the starts, waits and endings of the last `seconds`."""
    answers, silent = await _ask_every_node(cluster, f"/summary?seconds={seconds}", key)
    starts = defaultdict[int, StartCount](StartCount)
    for answer in answers:
        for interval in answer["intervals"]:
            counts = interval["starts"], interval["failedStarts"]
            waits = interval["totalWaitSeconds"], interval["longestWaitSeconds"]
            starts[interval["timestampUnix"]].add(StartCount(*counts, *waits))
    found = await cluster.database.run(summarize, placements, Window.of_last(seconds), starts)
    found["hibernating"] = sum(answer["hibernating"] for answer in answers)
    found["silentNodes"] = silent
    return found


@router.get("/builds")
async def list_recent_builds(
    cluster: ThisCluster, key: ApiKey, limit: Limit = 100
) -> list[RecentBuild]:
    """List the caller's newest builds on all nodes."""
    answers, _ = await _ask_every_node(cluster, f"/builds?limit={limit}", key)
    builds: list[RecentBuild] = [build for answer in answers for build in answer]
    return sorted(builds, key=lambda build: build["createdAt"], reverse=True)[:limit]


@router.get("/sandbox-origins")
async def list_origins(
    cluster: ThisCluster, key: ApiKey, sandbox_ids: Repeated = None
) -> list[OriginInfo]:
    """Place sandboxes in the tree. Of one that has run on several nodes, the latest word counts."""
    query = urlencode({"sandbox_ids": ",".join(ids_for_origins(sandbox_ids))})
    answers, _ = await _ask_every_node(cluster, f"/sandbox-origins?{query}", key)
    parts: list[OriginInfo] = [origin for answer in answers for origin in answer]
    merged: dict[str, OriginInfo] = {}
    for origin in sorted(parts, key=lambda origin: origin["updatedAt"]):
        if earlier := merged.get(origin["sandboxID"]):
            if origin["gradeExitCode"] is None:
                origin["gradeExitCode"] = earlier["gradeExitCode"]
            if not origin["snapshotID"] and not origin["parentID"]:
                origin["snapshotID"] = earlier["snapshotID"]
                origin["parentID"] = earlier["parentID"]
        merged[origin["sandboxID"]] = origin
    return list(merged.values())
