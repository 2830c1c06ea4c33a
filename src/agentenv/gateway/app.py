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
from agentenv.api import process, traffic
from agentenv.api.bodies import read_whole
from agentenv.api.call import LARGEST_MESSAGE
from agentenv.api.clustered import Gateway
from agentenv.api.control import new_app
from agentenv.api.door import LARGEST_CONTROL_BODY, Door, control_body, is_upload, with_json_body
from agentenv.api.errors import error_response
from agentenv.api.inspection import describe_ending
from agentenv.api.keys import key_routes
from agentenv.api.lists import list_routes
from agentenv.api.monitoring import Exchange
from agentenv.api.routing import Target
from agentenv.catalog import owners
from agentenv.catalog.shared import SharedDatabase
from agentenv.cluster.nodes import Member
from agentenv.cluster.peers import Peers
from agentenv.errors import (
    AenvError,
    ClusterUnreachable,
    Elsewhere,
    NodeBroke,
    NodeUnreachable,
    NoNode,
    NotRunning,
)
from agentenv.gateway import routing
from agentenv.gateway.forwarding import Forwarding
from agentenv.gateway.overview import ClusterLists, overview_routes
from agentenv.gateway.routing import Asked, Route
from agentenv.guest.protocol import PORT
from agentenv.sandboxes.endings import Ended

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
    def __init__(self, database: SharedDatabase, peers: Peers, door: Door, front: Gateway) -> None:
        self._database, self._peers, self._door, self._front = database, peers, door, front
        self._own = new_app()
        routers = list_routes(ClusterLists(database, peers)), overview_routes(database, peers)
        self._routes = [
            route for each in (*routers, key_routes(door.keys)) for route in each.routes
        ]
        self._own.router.routes += self._routes
        # Where each sandbox last ran, for when the database is away.
        self._remembered: dict[str, Member] = {}
        self._away_until = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        owners.current.set(owners.OPERATOR)
        with (
            contextlib.suppress(ClientDisconnect),
            contextlib.closing(Exchange(request)) as exchange,
        ):
            if answer := await self._answer(request, exchange, send):
                await exchange.answered_by(answer)(scope, receive, send)

    async def _answer(self, request: Request, exchange: Exchange, send: Send) -> ASGIApp | None:
        """None if a node has answered."""
        target = None
        try:
            if target := await self._door.target_of(request):
                logs.sandbox_id.set(target.sandbox_id)
            elif request.scope["path"] == "/health":
                return Response(status_code=204)
            else:
                await self._door.identify(request)
                if any(each.matches(request.scope)[0] is Match.FULL for each in self._routes):
                    return await with_json_body(self._own, request)
            exchange.operation = "forward_traffic" if target else "forward_control"
            return await self._forward(request, exchange, send, target)
        except AenvError as error:
            return traffic.refusal(error, target) if target else error_response(error)

    async def _route_traffic(self, sandbox_id: str, asked: Asked) -> Route | Ended:
        last = self._remembered.get(sandbox_id)
        if last and time.monotonic() < self._away_until:
            return Route(last)
        ask: Callable[..., Awaitable[Route | Ended]] = (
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
        self, request: Request, exchange: Exchange, send: Send, target: Target | None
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
                if isinstance(route, Ended):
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
            except NodeBroke:
                if target or request.method != "GET" or time.monotonic() > deadline:
                    raise
            except (NodeUnreachable, Elsewhere, NoNode) as error:
                if time.monotonic() > deadline or (isinstance(error, NoNode) and not avoided):
                    raise
                if isinstance(error, NodeUnreachable) and error.node_id not in avoided:
                    avoided.add(error.node_id)
                    continue
                # It may have been the only one, and be back.
                if isinstance(error, NoNode):
                    avoided.clear()
            await asyncio.sleep(_RETRY_SECONDS)
