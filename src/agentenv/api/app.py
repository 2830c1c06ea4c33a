"""The front door: tells a sandbox's traffic from the control plane's, and checks keys on both."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv import logs
from agentenv.api import clustered, process, traffic
from agentenv.api.control import control_app
from agentenv.api.credentials import Signature
from agentenv.api.door import OPEN, Door, is_upload, with_json_body
from agentenv.api.errors import error_response
from agentenv.api.monitoring import Exchange
from agentenv.api.routing import Target
from agentenv.api.visits import Visit
from agentenv.catalog import owners
from agentenv.cluster import trust
from agentenv.errors import AenvError, TooMany
from agentenv.guest.link import Link
from agentenv.guest.protocol import PORT
from agentenv.node import Node

MOST_OPEN_REQUESTS = 512


def _operation(method: str, target: Target) -> str:
    if target.port != PORT:
        return "port"
    route = traffic.ROUTES.get((method, target.path.decode(errors="replace")))
    return f"sandbox_{route.handle.__name__}" if route else "sandbox_other"


class App:
    def __init__(self, node: Node, door: Door, domain: str) -> None:
        self._node, self._door, self._credentials = node, door, door.credentials
        self._control = control_app(node, door.credentials, door.keys, domain)
        self._open: Counter[str] = Counter()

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
        owners.allowance.set(None)
        exchange = stack.enter_context(contextlib.closing(Exchange(request)))
        outcome = await self._admit(request, exchange, stack)
        if self._node.cluster and not isinstance(outcome, tuple):
            outcome = clustered.vouched_for(outcome, self._node.cluster, exchange.id)
        return exchange, outcome

    async def _admit(
        self, request: Request, exchange: Exchange, stack: contextlib.ExitStack
    ) -> ASGIApp | tuple[Visit, Link]:
        try:
            clustered.note_gateway(request, self._node.cluster)
            if target := await self._door.target_of(request):
                logs.sandbox_id.set(target.sandbox_id)
                exchange.operation = _operation(request.method, target)
                stack.enter_context(self._counted(target.sandbox_id))
                await self._turn_away_if_moving(target.sandbox_id)
                return await self._admit_to_sandbox(request, target, stack)
            return await self._answer_for_control(request)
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
            secrets = () if route else await self._secrets_in(request, sandbox_id)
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
            secrets=secrets,
            request_id=logs.request_id.get(),
            stall=machine.link.stall - stalled,
        )
        return visit, machine.link

    async def _secrets_in(self, request: Request, sandbox_id: str) -> tuple[bytes, ...]:
        keys = await self._door.keys.found_in(b" ".join(value for _, value in request.headers.raw))
        return *self._credentials.secrets(sandbox_id), *keys

    async def _answer_for_control(self, request: Request) -> ASGIApp:
        path, agent = request.scope["path"], self._node.cluster
        if path == "/health":
            return Response(status_code=204)
        if agent and path == trust.HELLO:
            return clustered.greeting(request, agent)
        await self._door.identify(request)
        if agent and (owner := owners.current.get()) and request.method in ("POST", "PUT"):
            owners.allowance.set(await agent.allowance(owner))
        await self._turn_away_if_moving(logs.sandbox_id.get())
        answer = (
            self._control if is_upload(request) else await with_json_body(self._control, request)
        )
        return clustered.once_told(answer, agent) if agent and path not in OPEN else answer

    async def _turn_away_if_moving(self, sandbox_id: str) -> None:
        if self._node.cluster and clustered.gateway.get():
            await self._node.cluster.mover.turn_away_if_moving(sandbox_id)
