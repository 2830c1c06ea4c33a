"""The front door: tells a sandbox's traffic from the control plane's, and checks keys on both."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv import logs
from agentenv.api import process, traffic
from agentenv.api.bodies import read_whole, replaying
from agentenv.api.control import control_app
from agentenv.api.credentials import Credentials, Signature
from agentenv.api.errors import error_response, plain_response
from agentenv.api.keys import Keys
from agentenv.api.monitoring import Exchange
from agentenv.api.routing import Target, target_of
from agentenv.api.visits import Visit
from agentenv.catalog import owners
from agentenv.errors import AenvError, TooLarge, TooMany, Unauthorized
from agentenv.guest.link import Link
from agentenv.guest.protocol import PORT
from agentenv.node import Node
from agentenv.sandboxes import records

LARGEST_CONTROL_BODY = 1 << 20
MOST_OPEN_REQUESTS = 512
_OPEN = ("/openapi.json", "/metrics")
# These carry tokens of their own.
_KEYLESS = ("/uploads/", "/volumecontent/")
_REMEMBERED_TOKENS = 10_000


class _Unowned(AenvError):
    pass


def _operation(method: str, target: Target) -> str:
    if target.port != PORT:
        return "port"
    route = traffic.ROUTES.get((method, target.path.decode(errors="replace")))
    return f"sandbox_{route.handle.__name__}" if route else "sandbox_other"


class App:
    def __init__(self, node: Node, credentials: Credentials, keys: Keys, domain: str) -> None:
        self._node = node
        self._credentials = credentials
        self._keys = keys
        self._control = control_app(node, credentials, keys, domain)
        self._open: Counter[str] = Counter()
        self._owners: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as stack:
            exchange, outcome = await self.admit(request, stack)
            if isinstance(outcome, tuple):
                outcome = await traffic.answer(request, *outcome)
            await exchange.answered_by(outcome)(scope, receive, send)

    async def admit(
        self, request: Request, stack: contextlib.ExitStack
    ) -> tuple[Exchange, ASGIApp | tuple[Visit, Link]]:
        """The answer, or what `traffic` needs to give one. `stack` lasts as long as the request."""
        owners.current.set(owners.OPERATOR)
        exchange = stack.enter_context(contextlib.closing(Exchange(request)))
        return exchange, await self._admit(request, exchange, stack)

    async def _admit(
        self, request: Request, exchange: Exchange, stack: contextlib.ExitStack
    ) -> ASGIApp | tuple[Visit, Link]:
        try:
            if target := target_of(request) or await self._implied_target(request):
                logs.sandbox_id.set(target.sandbox_id)
                exchange.operation = _operation(request.method, target)
                stack.enter_context(self._counted(target.sandbox_id))
                return await self._admit_to_sandbox(request, target, stack)
            return await self._answer_for_control(request)
        except _Unowned as error:
            return plain_response(502, str(error))
        except AenvError as error:
            return error_response(error)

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
        if token and (path == "/health" or (request.method, path) in traffic.ROUTES):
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

    async def _admit_to_sandbox(
        self, request: Request, target: Target, stack: contextlib.ExitStack
    ) -> ASGIApp | tuple[Visit, Link]:
        sandbox_id, sandboxes = target.sandbox_id, self._node.sandboxes
        route = (request.method, target.path.decode()) if target.port == PORT else None
        try:
            if route == ("GET", "/health"):
                await sandboxes.running(sandbox_id)
                return Response(status_code=204)
            await self._authorize(request, target)
            running = await sandboxes.running(sandbox_id, wake=True)
            stack.enter_context(running.visited())
            machine, stalled = running.machine, running.machine.link.stall
            await sandboxes.hibernation.wake(running)
            environment = running.sandbox.environment
            if route == process.START:
                environment = await machine.environment() | environment
            await machine.link.ready()
        except Exception as error:
            return traffic.refusal(error, target)
        visit = Visit(
            sandbox_id=sandbox_id,
            port=target.port,
            path=target.path,
            options=running.sandbox.spec.options,
            user=machine.defaults.user,
            workdir=machine.defaults.workdir,
            environment=environment,
            secrets=() if route else self._secrets_in(request, sandbox_id),
            request_id=logs.request_id.get(),
            stall=machine.link.stall - stalled,
        )
        return visit, machine.link

    def _secrets_in(self, request: Request, sandbox_id: str) -> tuple[bytes, ...]:
        keys = self._keys.found_in(b" ".join(value for _, value in request.headers.raw))
        return *self._credentials.secrets(sandbox_id), *keys

    async def _answer_for_control(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        if path == "/health":
            return Response(status_code=204)
        if path not in _OPEN and not path.startswith(_KEYLESS):
            key = request.headers.get("x-api-key")
            if owner := self._keys.owner_of(key or ""):
                owners.current.set(owner)
            else:
                self._credentials.check_api_key(key)
        is_upload = path.startswith(("/uploads/", "/images/")) or path.endswith("/file")
        if request.method == "PUT" and is_upload:
            return self._control
        if int(request.headers.get("content-length", 0)) > LARGEST_CONTROL_BODY:
            raise TooLarge(f"the request's body is over the limit of {LARGEST_CONTROL_BODY} bytes")
        body = await read_whole(request.stream(), LARGEST_CONTROL_BODY)

        async def forward(scope: Scope, receive: Receive, send: Send) -> None:
            # Every body here is JSON, whatever curl calls it.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._control(scope, replaying(body, receive), send)

        return forward
