"""The front door: tells a sandbox's traffic from the control plane's, and checks keys on both."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentenv.api import files, filesystem, process, watching
from agentenv.api.bodies import read_whole
from agentenv.api.call import Call
from agentenv.api.control import control_app
from agentenv.api.credentials import Credentials, Signature
from agentenv.api.errors import error_response, gateway_response, plain_response
from agentenv.api.ports import Forwarding
from agentenv.api.routing import Target, target_of
from agentenv.errors import AenvError, TooLarge, TooMany, Unauthorized, Unsupported
from agentenv.guest.protocol import PORT
from agentenv.node import Node
from agentenv.sandboxes import records

LARGEST_CONTROL_BODY = 1 << 20
MOST_OPEN_REQUESTS = 512
SANDBOX_ROUTES = process.ROUTES | filesystem.ROUTES | watching.ROUTES | files.ROUTES
# These carry tokens of their own.
_KEYLESS = ("/uploads/", "/volumecontent/")
_REMEMBERED_TOKENS = 10_000


class _Unowned(AenvError):
    pass


class App:
    def __init__(self, node: Node, credentials: Credentials, domain: str) -> None:
        self._node = node
        self._credentials = credentials
        self._control = control_app(node, credentials, domain)
        self._open: Counter[str] = Counter()
        self._owners: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as stack:
            try:
                if target := target_of(request) or await self._implied_target(request):
                    stack.enter_context(self._counted(target.sandbox_id))
                    response = await self._answer_for_sandbox(request, target)
                else:
                    response = await self._answer_for_control(request)
            except _Unowned as error:
                response = plain_response(502, str(error))
            except AenvError as error:
                response = error_response(error)
            await response(scope, receive, send)

    @contextlib.contextmanager
    def _counted(self, sandbox_id: str) -> Iterator[None]:
        if self._open[sandbox_id] >= MOST_OPEN_REQUESTS:
            raise TooMany(f"a sandbox can have {MOST_OPEN_REQUESTS} requests open at once")
        self._open[sandbox_id] += 1
        try:
            yield
        finally:
            self._open[sandbox_id] -= 1
            if not self._open[sandbox_id]:
                del self._open[sandbox_id]

    async def _owner_of(self, token: str) -> str:
        if token not in self._owners:
            candidates = await self._node.store.database.run(records.ids)
            if not (owner := await asyncio.to_thread(self._credentials.owner, token, candidates)):
                raise _Unowned("the sandbox was not found: none here has this X-Access-Token")
            if len(self._owners) >= _REMEMBERED_TOKENS:
                del self._owners[next(iter(self._owners))]
            self._owners[token] = owner
        return self._owners[token]

    async def _implied_target(self, request: Request) -> Target | None:
        """A signed URL under the server's own address names no sandbox. Nor do the requests of old
        SDKs after a connect, which have only its token."""
        path, token = request.scope["path"], request.headers.get("x-access-token")
        if token and (path == "/health" or (request.method, path) in SANDBOX_ROUTES):
            return Target(await self._owner_of(token), PORT, path.encode())
        if path != "/files":
            return None
        if not (signature := Signature.of(request)):
            raise Unauthorized("/files needs a signature, or a sandbox's host or headers")
        candidates = await self._node.store.database.run(records.ids)
        return Target(
            await asyncio.to_thread(self._credentials.signer, signature, candidates),
            PORT,
            b"/files",
        )

    async def _authorize(self, request: Request, target: Target) -> None:
        sandbox_id, sandboxes, keys = target.sandbox_id, self._node.sandboxes, self._credentials
        token = request.headers.get("x-access-token")
        if target.port == PORT and token:
            return keys.check_access_token(sandbox_id, token)
        running = sandboxes.if_running(sandbox_id)
        options = (running.sandbox if running else await sandboxes.get(sandbox_id)).spec.options
        if target.port != PORT:
            if not options.ingress.is_public:
                keys.check_traffic_token(
                    sandbox_id, request.headers.get("e2b-traffic-access-token")
                )
        elif target.path == b"/files" and (signature := Signature.of(request)):
            keys.signer(signature, [sandbox_id])
        elif options.is_secure:
            keys.check_access_token(sandbox_id, None)
        return None

    async def _answer_for_sandbox(self, request: Request, target: Target) -> ASGIApp:
        sandbox_id, route = target.sandbox_id, (request.method, target.path.decode())
        try:
            if (target.port, route) == (PORT, ("GET", "/health")):
                await self._node.sandboxes.running(sandbox_id)
                return Response(status_code=204)
            await self._authorize(request, target)
            running = await self._node.sandboxes.running(sandbox_id, wake=True)
            if target.port != PORT:
                query = request.scope["query_string"]
                whole = b"?".join((target.path, query)) if query else target.path
                return Forwarding(
                    running, target.port, whole, self._credentials.secrets(sandbox_id)
                )
            if route not in SANDBOX_ROUTES:
                raise Unsupported(" ".join(route)[:200])
            return await SANDBOX_ROUTES[route].handle(Call(request, running, SANDBOX_ROUTES[route]))
        except ClientDisconnect:
            raise
        except Exception as error:
            is_rpc = target.port == PORT and route[1].startswith(("/process.", "/filesystem."))
            return gateway_response(error, sandbox_id, is_rpc=is_rpc)

    async def _answer_for_control(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        if path == "/health":
            return Response(status_code=204)
        if path != "/openapi.json" and not path.startswith(_KEYLESS):
            self._credentials.check_api_key(request.headers.get("x-api-key"))
        is_upload = path.startswith(("/uploads/", "/images/")) or path.endswith("/file")
        if request.method == "PUT" and is_upload:
            return self._control
        if int(request.headers.get("content-length", 0)) > LARGEST_CONTROL_BODY:
            raise TooLarge(f"the request's body is over the limit of {LARGEST_CONTROL_BODY} bytes")
        body = await read_whole(request.stream(), LARGEST_CONTROL_BODY)

        async def forward(scope: Scope, receive: Receive, send: Send) -> None:
            waiting: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return waiting.pop() if waiting else await receive()

            # Every body here is JSON, whatever curl calls it.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._control(scope, replay, send)

        return forward
