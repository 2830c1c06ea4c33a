"""The routes about the node itself: its report, its metrics, its cache, and draining it."""

import asyncio
import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from typing import Annotated, NotRequired

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry
from pydantic import Field
from sqlalchemy import Connection
from typing_extensions import TypedDict

from agentenv import metrics
from agentenv.cluster.nodes import NodeState
from agentenv.errors import InvalidRequest, NotFound
from agentenv.host import probes
from agentenv.runtime import records
from agentenv.runtime.records import State
from agentenv.server.control.dependencies import OPERATOR_ONLY, ThisNode
from agentenv.server.control.serialization import raw_body
from agentenv.server.http.bodies import StrictBody
from agentenv.server.node import Node
from agentenv.storage.snapshots import names

router = APIRouter()

ClusterId = Annotated[str, Query(alias="clusterID")]


class DrainRequest(StrictBody):
    """A request to drain a node. Each sandbox's open requests get `graceSeconds` to end."""

    grace_seconds: Annotated[float, Field(ge=0, le=3600)] = 10


class DrainResult(TypedDict):
    """The sandboxes that moved, each with its `nodeID`, and the others, each with a `message`."""

    moved: list[dict[str, str]]
    stuck: list[dict[str, str]]


class DiskUsage(TypedDict):
    """The file system that holds the node's home."""

    mountPoint: str
    device: str
    filesystemType: str
    usedBytes: int
    totalBytes: int


class NodeUsage(TypedDict):
    """The sizes of a node's sandboxes, added up, and the host's own use."""

    allocatedCPU: int
    allocatedMemoryBytes: int
    pausedAllocatedCPU: int
    pausedAllocatedMemoryBytes: int
    cpuCount: int | None
    cpuPercent: int
    memoryTotalBytes: int
    memoryUsedBytes: int
    disks: list[DiskUsage]


class CacheUsage(TypedDict):
    """The node's cache of layers, and what it has fetched from each source."""

    limitBytes: int
    usedBytes: int
    unpublishedBytes: int
    fetchedBytes: dict[str, int]


class AdmissionStatus(TypedDict):
    """How many starts are queued, and the memory that decides whether they may begin."""

    waiting: int
    freeBytes: int
    reserveBytes: int


class NodeInfo(TypedDict):
    """A node's report on itself. Only a gateway's list has its `url`."""

    id: str
    url: NotRequired[str]
    host: str
    clusterID: str
    status: str
    machineInfo: dict[str, str]
    sandboxCount: int
    sandboxPausedCount: int
    metrics: NodeUsage
    cache: CacheUsage
    repositoryNodeID: str
    cachedBuilds: list[str]
    pools: dict[str, int]
    admission: AdmissionStatus


def _node_id(node: Node) -> str:
    """Return the host's name, except in a cluster, which can have several nodes on one host."""
    return node.cluster.id[:12] if node.cluster else platform.node()


def _require_this_node(node: Node, node_id: str) -> None:
    if node_id != _node_id(node) and not (node.cluster and node.cluster.id.startswith(node_id)):
        raise NotFound(f"node {node_id[:100]!r} not found; `aenv node ls` lists them")


async def describe_node(node: Node) -> NodeInfo:
    """Gather the node's report, reading the catalog and the host in the catalog's thread."""
    admission, cache = node.sandboxes.admission, node.store.cache
    # The pools and the queue belong to the event loop.
    pools = vars(node.sandboxes.pools.stats)
    queue: AdmissionStatus = {
        "waiting": admission.waiting,
        "freeBytes": admission.free_bytes,
        "reserveBytes": admission.reserve,
    }

    def describe(db: Connection) -> NodeInfo:
        count, vcpus, memory_mib = records.totals(db, State.RUNNING)
        paused_count, paused_vcpus, paused_memory_mib = records.totals(db, State.PAUSED)
        disk = shutil.disk_usage(node.settings.home_path)
        total_memory = probes.memory_mib() << 20
        home: DiskUsage = {
            "mountPoint": str(node.settings.home_path),
            "device": "",
            "filesystemType": "",
            "usedBytes": disk.used,
            "totalBytes": disk.total,
        }
        return {
            "id": _node_id(node),
            "host": platform.node(),
            "clusterID": "local",
            "status": node.cluster.state if node.cluster else "ready",
            "machineInfo": {
                "cpuArchitecture": platform.machine(),
                "cpuModelName": probes.cpu_name(),
                "cpuFamily": probes.cpu_field("cpu family"),
                "cpuModel": probes.cpu_field("model"),
            },
            "sandboxCount": count,
            "sandboxPausedCount": paused_count,
            "metrics": {
                "allocatedCPU": vcpus,
                "allocatedMemoryBytes": memory_mib << 20,
                "pausedAllocatedCPU": paused_vcpus,
                "pausedAllocatedMemoryBytes": paused_memory_mib << 20,
                "cpuCount": os.cpu_count(),
                "cpuPercent": min(100, round(100 * os.getloadavg()[0] / (os.cpu_count() or 1))),
                "memoryTotalBytes": total_memory,
                "memoryUsedBytes": total_memory - probes.available_bytes(),
                "disks": [home],
            },
            "cache": {
                "limitBytes": cache.limit,
                "usedBytes": cache.used,
                "unpublishedBytes": cache.unpublished,
                "fetchedBytes": dict(node.runtime.repository_sync.sources.fetched),
            },
            "repositoryNodeID": node.runtime.repository_sync.member.node_id,
            "cachedBuilds": names.build_ids(db),
            "pools": pools,
            "admission": queue,
        }

    return await node.store.database.run(describe)


@router.get("/nodes", dependencies=OPERATOR_ONLY)
async def list_nodes(node: ThisNode, cluster: ClusterId = "local") -> list[NodeInfo]:
    """List this node. A gateway lists all, each with its `url`."""
    return [await describe_node(node)] if cluster == "local" else []


@router.get("/nodes/{node_id}", dependencies=OPERATOR_ONLY)
async def find_node(node: ThisNode, node_id: str) -> NodeInfo:
    """Describe a node."""
    _require_this_node(node, node_id)
    return await describe_node(node)


@router.post("/nodes/{node_id}/drain", dependencies=OPERATOR_ONLY)
async def drain(node: ThisNode, node_id: str, body: DrainRequest | None = None) -> DrainResult:
    """Move a node's sandboxes to the rest of its cluster, and place no more on it."""
    _require_this_node(node, node_id)
    if not (node.cluster and node.drainer):
        raise InvalidRequest("this node is in no cluster; stopping it pauses its sandboxes")
    await node.cluster.set_state(NodeState.DRAINING)
    report = await node.drainer.drain((body or DrainRequest()).grace_seconds)
    return {
        "moved": [{"sandboxID": key, "nodeID": to[:12]} for key, to in report.moved.items()],
        "stuck": [{"sandboxID": key, "message": why} for key, why in report.stuck.items()],
    }


@router.delete("/cache", dependencies=OPERATOR_ONLY, status_code=204)
async def prune(
    node: ThisNode, days: Annotated[float, Query(alias="unusedDays", ge=0, le=36500)] = 0
) -> None:
    """Empty the pools, and remove whatever is cached and has not been used for this long."""
    await node.sandboxes.pools.empty()
    await node.builds.prune(days)
    await node.runtime.repository_sync.tidy(days)
    await node.sandboxes.ownership.tidy()


class _Readings(Collector):
    """The metrics that are read at each scrape, and not counted as they happen."""

    def __init__(self) -> None:
        self._families: list[Metric] = []

    def add(self, name: str, text: str, value: float) -> None:
        self._families.append(GaugeMetricFamily(f"aenv_{name}", text, value))

    def add_labelled(self, name: str, text: str, label: str, values: Mapping[str, float]) -> None:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"aenv_{name}", text, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        self._families.append(family)

    def collect(self) -> Iterator[Metric]:
        yield from self._families


async def _take_readings(node: Node) -> _Readings:
    admission, cache = node.sandboxes.admission, node.store.cache
    awake = node.sandboxes.instances.running()
    running, vcpus, memory_mib = await node.store.database.run(records.totals, State.RUNNING)
    paused, _, _ = await node.store.database.run(records.totals, State.PAUSED)
    private = await asyncio.to_thread(sum, (instance.machine.private_bytes for instance in awake))
    readings = _Readings()
    states = {"awake": len(awake), "hibernating": max(0, running - len(awake)), "paused": paused}
    readings.add_labelled("sandboxes", "Sandboxes.", "state", states)
    readings.add("vcpus", "The vCPUs of running sandboxes.", vcpus)
    memory = {"nominal": memory_mib << 20, "private": private}
    memory |= {"free": admission.free_bytes, "reserve": admission.reserve}
    readings.add_labelled("memory_bytes", "Of running sandboxes, and of the host.", "kind", memory)
    sizes = {"used": cache.used, "limit": cache.limit, "unpublished": cache.unpublished}
    readings.add_labelled("cache_bytes", "The node's cache of layers.", "kind", sizes)
    fetched = node.runtime.repository_sync.sources.fetched
    readings.add_labelled("fetched_bytes_total", "What the cache has fetched.", "source", fetched)
    pools = vars(node.sandboxes.pools.stats)
    readings.add_labelled("pool_size", "What is prepared ahead of need.", "kind", pools)
    readings.add("queue_length", "Sandboxes that wait to start.", admission.waiting)
    return readings


@router.get("/metrics", response_class=Response, responses={200: raw_body("text/plain")})
async def scrape(node: ThisNode) -> Response:
    """Return the node's metrics for Prometheus."""
    readings = CollectorRegistry()
    readings.register(await _take_readings(node))
    counted = await asyncio.to_thread(generate_latest, metrics.REGISTRY)
    return Response(counted + generate_latest(readings), media_type=CONTENT_TYPE_LATEST)
