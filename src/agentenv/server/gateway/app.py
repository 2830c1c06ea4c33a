"""The gateway's front door. It checks keys, and leaves sandboxes' tokens to their nodes."""

import asyncio
import contextlib
import math
import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv import logs
from agentenv.cluster.nodes import NodeRecord
from agentenv.errors import (
    AenvError,
    ClusterUnreachable,
    NodeConnectionLost,
    NodeUnreachable,
    NoNode,
    NotRunning,
    OnAnotherNode,
)
from agentenv.runtime.endings import EndedSandbox
from agentenv.server import console
from agentenv.server.auth import Authenticator
from agentenv.server.clustered import Gateway
from agentenv.server.control import keys, lists
from agentenv.server.control.app import (
    MAX_CONTROL_BODY_BYTES,
    control_body,
    is_upload,
    new_app,
    with_json_body,
)
from agentenv.server.control.inspection import describe_ending
from agentenv.server.envd import process, traffic
from agentenv.server.envd.call import MAX_MESSAGE_BYTES
from agentenv.server.envd.traffic import Target
from agentenv.server.gateway import overview, routing, summaries
from agentenv.server.gateway.forwarding import Forwarder
from agentenv.server.gateway.overview import Cluster
from agentenv.server.gateway.routing import Destination, RoutedRequest
from agentenv.server.http.bodies import read_whole
from agentenv.server.http.errors import error_response
from agentenv.server.http.monitoring import RequestLog, health_response
from agentenv.storage.catalog import owners

# How long a request waits for a node to come back or be given up.
# The SDKs wait for 60 s.
_PATIENCE_SECONDS = 50
_RETRY_SECONDS = 0.25
_OUTAGE_SECONDS = 2
_MAX_REMEMBERED = 100_000


async def _read_body(request: Request, target: Target | None, is_output: bool) -> bytes | None:
    """Read the body so that it can be sent again, or return None if it must be streamed."""
    if not target and not is_upload(request):
        return await control_body(request)
    is_small = int(request.headers.get("content-length", 0)) <= MAX_CONTROL_BODY_BYTES
    if is_output or (is_small and "transfer-encoding" not in request.headers):
        return await read_whole(request.stream(), MAX_MESSAGE_BYTES)
    return None


class App:
    """The ASGI application of a gateway."""

    def __init__(self, cluster: Cluster, authenticator: Authenticator, front: Gateway) -> None:
        self._database = cluster.database
        self._peers = cluster.peers
        self._authenticator = authenticator
        self._front = front
        routers = lists.router, overview.router, summaries.router, keys.router
        self._own_routes = [route for router in routers for route in router.routes]
        self._own_app = new_app(*routers)
        self._own_app.state.lists = cluster
        self._own_app.state.keys = authenticator.keys
        # Where each sandbox last ran, for when the database is away.
        self._last_nodes: dict[str, NodeRecord] = {}
        self._away_until = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request, or have a node answer it."""
        request = Request(scope, receive)
        owners.current.set(owners.OPERATOR)
        with contextlib.suppress(ClientDisconnect), contextlib.closing(RequestLog(request)) as log:
            if response := await self._respond(request, log, send):
                await response(scope, receive, log.observing(send))

    async def _respond(self, request: Request, log: RequestLog, send: Send) -> ASGIApp | None:
        """Return the gateway's own response, or None once a node has answered."""
        target = None
        try:
            if target := await self._authenticator.target_of(request):
                logs.sandbox_id.set(target.sandbox_id)
            elif request.scope["path"] == "/health":
                return health_response()
            elif console.is_asked_for(request):
                return console.page()
            else:
                await self._authenticator.identify(request)
                if any(route.matches(request.scope)[0] is Match.FULL for route in self._own_routes):
                    return await with_json_body(self._own_app, request)
            log.operation = "forward_traffic" if target else "forward_control"
            return await self._forward(request, log, send, target)
        except AenvError as error:
            return traffic.refusal(error, target) if target else error_response(error)

    async def _route_traffic(
        self, sandbox_id: str, routed: RoutedRequest
    ) -> Destination | EndedSandbox:
        last = self._last_nodes.get(sandbox_id)
        if last and time.monotonic() < self._away_until:
            return Destination(last)
        try:
            if last:
                destination = await self._database.attempt(
                    lambda db: routing.for_traffic(db, sandbox_id, routed)
                )
            else:
                destination = await self._database.run(routing.for_traffic, sandbox_id, routed)
        except ClusterUnreachable:
            if not last:
                raise
            self._away_until = time.monotonic() + _OUTAGE_SECONDS
            return Destination(last)
        self._last_nodes.pop(sandbox_id, None)
        if isinstance(destination, Destination):
            self._last_nodes[sandbox_id] = destination.node
        if len(self._last_nodes) > _MAX_REMEMBERED:
            del self._last_nodes[next(iter(self._last_nodes))]
        return destination

    async def _forward(
        self, request: Request, log: RequestLog, send: Send, target: Target | None
    ) -> ASGIApp | None:
        """Find the request's node and proxy to it, trying again for as long as that is safe."""
        path = target.path.decode(errors="replace") if target else request.scope["path"]
        envd_route = target.envd_route(request.method) if target else None
        is_output = envd_route in (process.START, process.CONNECT)
        body = await _read_body(request, target, is_output)
        forwarder = Forwarder(request, send, body, is_output, self._front)
        avoided: set[str] = set()
        key = request.headers.get("idempotency-key")
        control_json = b"" if target else body or b""
        routed = RoutedRequest(
            request.method, path, request.query_params, control_json, key, avoided
        )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                if target:
                    destination = await self._route_traffic(target.sandbox_id, routed)
                else:
                    destination = await self._database.run(routing.for_control, routed)
                if isinstance(destination, EndedSandbox):
                    if not target and path.endswith("/ending"):
                        return JSONResponse(describe_ending(destination))
                    raise NotRunning(destination.sandbox_id, str(destination.ending))
                for holder, subject in destination.must_publish:
                    published = f"{subject}?wait=published"
                    await self._peers.call(holder, "GET", published, self._peers.trust.key)
                log.status = await forwarder.forward_to(destination.node, self._peers)
                return None
            except NodeConnectionLost:
                if target or request.method != "GET" or time.monotonic() > deadline:
                    raise
            except (NodeUnreachable, OnAnotherNode, NoNode) as error:
                if time.monotonic() > deadline or (isinstance(error, NoNode) and not avoided):
                    raise
                if isinstance(error, NodeUnreachable) and error.node_id not in avoided:
                    avoided.add(error.node_id)
                    continue
                # An avoided node may have been the only one, and be back.
                if isinstance(error, NoNode):
                    avoided.clear()
            await asyncio.sleep(_RETRY_SECONDS)
