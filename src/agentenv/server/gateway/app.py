"""The gateway's front door. It checks keys, and leaves sandboxes' tokens to their nodes."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv import logs
from agentenv.cluster.client import NodeClient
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
from agentenv.runtime.guest.protocol import PORT
from agentenv.server.auth import (
    LARGEST_CONTROL_BODY,
    Authenticator,
    control_body,
    is_upload,
    with_json_body,
)
from agentenv.server.clustered import Gateway
from agentenv.server.control.app import new_app
from agentenv.server.control.inspection import describe_ending
from agentenv.server.control.keys import key_routes
from agentenv.server.control.lists import list_routes
from agentenv.server.envd import process, traffic
from agentenv.server.envd.call import LARGEST_MESSAGE
from agentenv.server.gateway import routing
from agentenv.server.gateway.forwarding import Forwarding
from agentenv.server.gateway.overview import ClusterLists, overview_routes
from agentenv.server.gateway.routing import Asked, Route
from agentenv.server.http.bodies import read_whole
from agentenv.server.http.errors import error_response
from agentenv.server.monitoring import RequestLog
from agentenv.server.routing import Target
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.shared import SharedDatabase

# For a node to come back or be given up. The SDKs wait for 60 s.
_PATIENCE_SECONDS = 50
_RETRY_SECONDS = 0.25
_OUTAGE_SECONDS = 2
_REMEMBERED = 100_000
_OUTPUT = (process.START, ("POST", "/process.Process/Connect"))


async def _kept_body(request: Request) -> bytes | None:
    headers = request.headers
    if (
        "transfer-encoding" in headers
        or int(headers.get("content-length", 0)) > LARGEST_CONTROL_BODY
    ):
        return None
    return await read_whole(request.stream(), LARGEST_CONTROL_BODY)


class App:
    def __init__(
        self,
        database: SharedDatabase,
        peers: NodeClient,
        authenticator: Authenticator,
        front: Gateway,
    ) -> None:
        self._database, self._peers, self._authenticator, self._front = (
            database,
            peers,
            authenticator,
            front,
        )
        self._own = new_app()
        routers = list_routes(ClusterLists(database, peers)), overview_routes(database, peers)
        self._routes = [
            route for each in (*routers, key_routes(authenticator.keys)) for route in each.routes
        ]
        self._own.router.routes += self._routes
        # Where each sandbox last ran, for when the database is away.
        self._remembered: dict[str, NodeRecord] = {}
        self._away_until = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        owners.current.set(owners.OPERATOR)
        with (
            contextlib.suppress(ClientDisconnect),
            contextlib.closing(RequestLog(request)) as exchange,
        ):
            if answer := await self._answer(request, exchange, send):
                await exchange.answered_by(answer)(scope, receive, send)

    async def _answer(self, request: Request, exchange: RequestLog, send: Send) -> ASGIApp | None:
        """None if a node has answered."""
        target = None
        try:
            if target := await self._authenticator.target_of(request):
                logs.sandbox_id.set(target.sandbox_id)
            elif request.scope["path"] == "/health":
                return Response(status_code=204)
            else:
                await self._authenticator.identify(request)
                if any(each.matches(request.scope)[0] is Match.FULL for each in self._routes):
                    return await with_json_body(self._own, request)
            exchange.operation = "forward_traffic" if target else "forward_control"
            return await self._forward(request, exchange, send, target)
        except AenvError as error:
            return traffic.refusal(error, target) if target else error_response(error)

    async def _route_traffic(self, sandbox_id: str, asked: Asked) -> Route | EndedSandbox:
        last = self._remembered.get(sandbox_id)
        if last and time.monotonic() < self._away_until:
            return Route(last)
        ask: Callable[..., Awaitable[Route | EndedSandbox]] = (
            self._database.attempt if last else self._database.run
        )
        try:
            route = await ask(lambda db: routing.for_traffic(db, sandbox_id, asked))
        except ClusterUnreachable:
            if not last:
                raise
            self._away_until = time.monotonic() + _OUTAGE_SECONDS
            return Route(last)
        self._remembered.pop(sandbox_id, None)
        if isinstance(route, Route):
            self._remembered[sandbox_id] = route.member
        if len(self._remembered) > _REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return route

    async def _forward(
        self, request: Request, exchange: RequestLog, send: Send, target: Target | None
    ) -> ASGIApp | None:
        path = target.path.decode(errors="replace") if target else request.scope["path"]
        if target or is_upload(request):
            body = await _kept_body(request)
        else:
            body = await control_body(request)
        is_output = bool(target and target.port == PORT) and (request.method, path) in _OUTPUT
        if is_output and body is None:
            body = await read_whole(request.stream(), LARGEST_MESSAGE)
        forwarding = Forwarding(request, send, body, is_output, self._front)
        avoided, deadline = set[str](), time.monotonic() + _PATIENCE_SECONDS
        key = request.headers.get("idempotency-key")
        asked = Asked(
            request.method, path, request.query_params, b"" if target else body or b"", key, avoided
        )
        while True:
            try:
                if target:
                    route = await self._route_traffic(target.sandbox_id, asked)
                else:
                    route = await self._database.run(routing.for_control, asked)
                if isinstance(route, EndedSandbox):
                    if not target and path.endswith("/ending"):
                        return JSONResponse(describe_ending(route))
                    raise NotRunning(route.sandbox_id, str(route.ending))
                for holder, subject in route.awaited:
                    await self._peers.call(
                        holder, "GET", f"{subject}?wait=published", self._peers.trust.key
                    )
                await forwarding.to(route.member, self._peers, exchange.id)
                exchange.status = forwarding.status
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
                # It may have been the only one, and be back.
                if isinstance(error, NoNode):
                    avoided.clear()
            await asyncio.sleep(_RETRY_SECONDS)
