"""What can be asked about sandboxes and the node: metrics, logs, refusals and totals."""

import os
import platform
import shutil
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from sqlalchemy import Connection
from starlette.responses import JSONResponse

from agentenv.errors import NotFound
from agentenv.host import probes
from agentenv.runtime import records
from agentenv.runtime.records import State
from agentenv.runtime.telemetry import journal
from agentenv.runtime.telemetry.observer import Sample
from agentenv.server.control.keys import FOR_THE_OPERATOR
from agentenv.server.control.serialization import Several, rfc3339, words_of
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots import names
from agentenv.tasks import gather_all

Count = Annotated[int, Query(ge=0, le=10_000)]


def _metric(sample: Sample, vcpus: int) -> dict[str, Any]:
    usage = sample.usage
    return {
        "timestamp": rfc3339(sample.time),
        "timestampUnix": sample.time // 10**6,
        "cpuCount": vcpus,
        "cpuUsedPct": round(sample.cpu_percent, 2),
        "memUsed": usage.memory_total - usage.memory_available,
        "memTotal": usage.memory_total,
        "memCache": usage.memory_cached,
        "diskUsed": usage.disk_total - usage.disk_available,
        "diskTotal": usage.disk_total,
    }


def _entry(event: journal.Event) -> dict[str, Any]:
    fields = {"level": "info", "fields": {"source": event.source}}
    return {"timestamp": rfc3339(event.time), "message": event.text, **fields}


def _id_of(node: Node) -> str:
    """Several nodes of a cluster can be on one host."""
    return node.cluster.id[:12] if node.cluster else platform.node()


def require_this_node(node: Node, node_id: str) -> None:
    if node_id != _id_of(node) and not (node.cluster and node.cluster.id.startswith(node_id)):
        raise NotFound(f"node {node_id[:100]!r} not found")


async def describe_node(node: Node) -> dict[str, Any]:
    sandboxes, admission = node.sandboxes, node.sandboxes.admission
    room = {"freeBytes": admission.free_bytes, "reserveBytes": admission.reserve}
    live = {
        "pools": vars(sandboxes.pools.stats),
        "admission": {"waiting": admission.waiting, **room},
    }
    return await node.store.database.run(_from_catalog, node) | live


def _from_catalog(db: Connection, node: Node) -> dict[str, Any]:
    count, vcpus, memory = records.totals(db, State.RUNNING)
    paused = records.totals(db, State.PAUSED)
    disk, total = shutil.disk_usage(node.settings.home_path), probes.memory_mib() << 20
    home = {"mountPoint": str(node.settings.home_path), "device": "", "filesystemType": ""}
    cpu = {"cpuArchitecture": platform.machine(), "cpuModelName": probes.cpu_name()}
    model = {"cpuFamily": probes.cpu_field("cpu family"), "cpuModel": probes.cpu_field("model")}
    return {
        "id": _id_of(node),
        "host": platform.node(),
        "clusterID": "local",
        "status": node.cluster.state if node.cluster else "ready",
        "machineInfo": cpu | model,
        "sandboxCount": count,
        "sandboxPausedCount": paused[0],
        "metrics": {
            "allocatedCPU": vcpus,
            "allocatedMemoryBytes": memory << 20,
            "pausedAllocatedCPU": paused[1],
            "pausedAllocatedMemoryBytes": paused[2] << 20,
            "cpuCount": os.cpu_count(),
            "cpuPercent": min(100, round(100 * os.getloadavg()[0] / (os.cpu_count() or 1))),
            "memoryTotalBytes": total,
            "memoryUsedBytes": total - probes.available_bytes(),
            "disks": [{**home, "usedBytes": disk.used, "totalBytes": disk.total}],
        },
        "cache": {
            "limitBytes": node.store.cache.limit,
            "usedBytes": node.store.cache.used,
            "unpublishedBytes": node.store.cache.unpublished,
            "fetchedBytes": dict(node.runtime.repository_sync.sources.fetched),
        },
        "repositoryNodeID": node.runtime.repository_sync.member.node_id,
        "cachedBuilds": names.build_ids(db),
    }


def report_routes(node: Node) -> APIRouter:
    router, sandboxes, run = APIRouter(), node.sandboxes, node.store.database.run

    async def metrics_of(sandbox_id: str) -> list[dict[str, Any]]:
        running = sandboxes.find_instance(sandbox_id)
        if not running or not owners.may_see(running.sandbox.spec.owner):
            return []
        await running.observer.sample()
        return [_metric(each, running.sandbox.spec.vcpus) for each in running.observer.samples]

    async def events_of(sandbox_id: str) -> list[journal.Event]:
        """Also of one that has ended."""
        if running := sandboxes.find_instance(sandbox_id):
            await running.observer.record()
        if not (events := await run(journal.read, sandbox_id)):
            await sandboxes.get(sandbox_id)
        return events

    @router.get("/sandboxes/metrics")
    async def latest_metrics(sandbox_ids: Several = None) -> Response:
        wanted = words_of(sandbox_ids)
        found = zip(wanted, await gather_all(*map(metrics_of, wanted)), strict=True)
        return JSONResponse({"sandboxes": {name: each[-1] for name, each in found if each}})

    @router.get("/sandboxes/{sandbox_id}/metrics")
    async def metrics(sandbox_id: str, start: int = 0, end: int = 2**62) -> Response:
        await sandboxes.get(sandbox_id)
        found = await metrics_of(sandbox_id)
        return JSONResponse([each for each in found if start <= each["timestampUnix"] <= end])

    @router.get("/sandboxes/{sandbox_id}/logs")
    async def logs(sandbox_id: str, start: int = 0, limit: Count = 1000) -> Response:
        events = [each for each in await events_of(sandbox_id) if each.time >= start * 1000][:limit]
        lines = [{"timestamp": rfc3339(each.time), "line": each.text} for each in events]
        return JSONResponse({"logs": lines, "logEntries": list(map(_entry, events))})

    @router.get("/v2/sandboxes/{sandbox_id}/logs")
    async def paged_logs(
        sandbox_id: str,
        cursor: int | None = None,
        limit: Count = 1000,
        direction: Literal["forward", "backward"] = "forward",
        level: Literal["debug", "info", "warn", "error"] = "debug",
        search: str = "",
    ) -> Response:
        step = 1 if direction == "forward" else -1
        events = [
            each
            for each in (await events_of(sandbox_id))[::step]
            if (cursor is None or (each.time // 1000 - cursor) * step >= 0) and search in each.text
        ]
        shown = events[:limit] if level in ("debug", "info") else []
        return JSONResponse({"logs": list(map(_entry, shown))})

    @router.get("/sandboxes/{sandbox_id}/network/refusals")
    async def refusals(sandbox_id: str) -> Response:
        await events_of(sandbox_id)
        found = await run(journal.refusals_of, sandbox_id)
        return JSONResponse([{"destination": place, "count": count} for place, count in found])

    @router.get("/nodes", dependencies=FOR_THE_OPERATOR)
    async def list_nodes(cluster: Annotated[str, Query(alias="clusterID")] = "local") -> Response:
        return JSONResponse([await describe_node(node)] if cluster == "local" else [])

    @router.get("/nodes/{node_id}", dependencies=FOR_THE_OPERATOR)
    async def find_node(node_id: str) -> Response:
        require_this_node(node, node_id)
        return JSONResponse(await describe_node(node))

    return router
