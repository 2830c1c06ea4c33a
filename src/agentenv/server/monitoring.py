"""`/metrics`, and the ID, the log line and the time that each request gets."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Iterator, Mapping

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentenv import logs, metrics
from agentenv.runtime import records
from agentenv.runtime.records import State
from agentenv.server.node import Node
from agentenv.storage.catalog import owners

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:-]{1,100}", re.ASCII)
_SANDBOX_PATH = re.compile(r"(?:/v2)?/sandboxes/([0-9a-f]{20})")


class RequestLog:
    """One request, as the operator sees it. What is logged meanwhile has its IDs."""

    def __init__(self, request: Request) -> None:
        given = request.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        # If none is set, it is the name of the route that answers.
        self.operation: str | None = None
        # None while no answer has begun.
        self.status: int | None = None
        self._scope, self._began = request.scope, time.monotonic()
        named = _SANDBOX_PATH.match(request.scope["path"])
        logs.request_id.set(self.id)
        logs.sandbox_id.set(named[1] if named else "")

    def answered_by(self, app: ASGIApp) -> ASGIApp:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            async def sending(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.status = message["status"]
                    if made := dict(message["headers"]).get(b"x-agentenv-sandbox-id"):
                        logs.sandbox_id.set(made.decode())
                await send(logs.with_request_id(message, self.id))

            await app(scope, receive, sending)

        return answer

    def close(self) -> None:
        seconds, status = time.monotonic() - self._began, self.status
        operation = self.operation or getattr(self._scope.get("route"), "name", "other")
        outcome = "abandoned"
        if status:
            outcome = "ok" if status < 400 else "refused" if status < 500 else "failed"
        metrics.OPERATIONS.labels(operation, outcome).observe(seconds)
        if log.isEnabledFor(logging.INFO):
            # Not its query, which can hold a signature or a token.
            fields = {"operation": operation, "status": status, "seconds": round(seconds, 4)}
            fields |= {"key": owner} if (owner := owners.current.get()) else {}
            line = self._scope["method"], self._scope["path"][:200]
            log.info("%s %s", *line, extra={"fields": fields})


class _Readings(Collector):
    def __init__(self) -> None:
        self._families: list[Metric] = []

    def add(self, name: str, text: str, value: float) -> None:
        self._families.append(GaugeMetricFamily(f"aenv_{name}", text, value))

    def add_each(self, name: str, text: str, label: str, values: Mapping[str, float]) -> None:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        self._families.append(family := kind(f"aenv_{name}", text, labels=[label]))
        for key, value in values.items():
            family.add_metric([key], value)

    def collect(self) -> Iterator[Metric]:
        yield from self._families


async def _read(node: Node) -> _Readings:
    sandboxes, cache, readings = node.sandboxes, node.store.cache, _Readings()
    admission, stock, awake = (
        sandboxes.admission,
        vars(sandboxes.pools.stats),
        sandboxes.instances_with_vmm(),
    )
    running, paused = [await node.store.database.run(records.totals, each) for each in State]
    private = await asyncio.to_thread(lambda: sum(each.machine.private_bytes for each in awake))
    states = {"awake": len(awake), "hibernating": max(0, running[0] - len(awake))}
    readings.add_each("sandboxes", "Sandboxes.", "state", states | {"paused": paused[0]})
    readings.add("vcpus", "The vCPUs of running sandboxes.", running[1])
    memory = {"nominal": running[2] << 20, "private": private}
    memory |= {"free": admission.free_bytes, "reserve": admission.reserve}
    readings.add_each("memory_bytes", "Of running sandboxes, and of the host.", "kind", memory)
    sizes = {"used": cache.used, "limit": cache.limit, "unpublished": cache.unpublished}
    readings.add_each("cache_bytes", "The node's cache of layers.", "kind", sizes)
    fetched = node.runtime.repository_sync.sources.fetched
    readings.add_each("fetched_bytes_total", "What the cache has fetched.", "source", fetched)
    readings.add_each("pool_size", "What is prepared ahead of need.", "kind", stock)
    readings.add("queue_length", "Sandboxes that wait to start.", admission.waiting)
    return readings


def metrics_routes(node: Node) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics")
    async def scrape() -> Response:
        (registry := CollectorRegistry()).register(await _read(node))
        texts = [
            await asyncio.to_thread(generate_latest, each) for each in (metrics.REGISTRY, registry)
        ]
        return Response(b"".join(texts), media_type=CONTENT_TYPE_LATEST)

    return router
