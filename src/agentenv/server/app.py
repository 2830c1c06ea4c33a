"""The front door: tells a sandbox's traffic from the control plane's, and checks keys on both."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv import logs
from agentenv.cluster import auth
from agentenv.errors import AenvError, TooManyRequests
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import PORT
from agentenv.server import clustered
from agentenv.server.auth import OPEN, Authenticator, is_upload, with_json_body
from agentenv.server.control.app import control_app
from agentenv.server.credentials import Signature
from agentenv.server.envd import process, traffic
from agentenv.server.envd.request import SandboxRequest
from agentenv.server.http.errors import error_response
from agentenv.server.monitoring import RequestLog
from agentenv.server.node import Node
from agentenv.server.routing import Target
from agentenv.storage.catalog import owners

MAX_OPEN_REQUESTS = 512


def _operation(method: str, target: Target) -> str:
    if target.port != PORT:
        return "port"
    route = traffic.ROUTES.get((method, target.path.decode(errors="replace")))
    return f"sandbox_{route.handle.__name__}" if route else "sandbox_other"


class App:
    def __init__(self, node: Node, authenticator: Authenticator, domain: str) -> None:
        self._node, self._authenticator, self._credentials = (
            node,
            authenticator,
            authenticator.credentials,
        )
        self._control = control_app(node, authenticator.credentials, authenticator.keys, domain)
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
    ) -> tuple[RequestLog, ASGIApp | tuple[SandboxRequest, EnvdClient]]:
        """The answer, or what `traffic` needs to give one. `stack` lasts as long as the request."""
        owners.current.set(owners.OPERATOR)
        owners.allowance.set(None)
        exchange = stack.enter_context(contextlib.closing(RequestLog(request)))
        outcome = await self._admit(request, exchange, stack)
        if self._node.cluster and not isinstance(outcome, tuple):
            outcome = clustered.sign_redirects(outcome, self._node.cluster, exchange.id)
        return exchange, outcome

    async def _admit(
        self, request: Request, exchange: RequestLog, stack: contextlib.ExitStack
    ) -> ASGIApp | tuple[SandboxRequest, EnvdClient]:
        try:
            clustered.note_gateway(request, self._node.cluster)
            if target := await self._authenticator.target_of(request):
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
        if self._open[sandbox_id] >= MAX_OPEN_REQUESTS:
            raise TooManyRequests(f"a sandbox can have {MAX_OPEN_REQUESTS} requests open at once")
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
        instance = sandboxes.find_instance(sandbox_id)
        options = (instance.sandbox if instance else await sandboxes.get(sandbox_id)).spec.options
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
    ) -> ASGIApp | tuple[SandboxRequest, EnvdClient]:
        sandbox_id, sandboxes = target.sandbox_id, self._node.sandboxes
        route = (request.method, target.path.decode()) if target.port == PORT else None
        try:
            if route == ("GET", "/health"):
                await sandboxes.instance(sandbox_id)
                return Response(status_code=204)
            await self._authorize(request, target)
            instance = await sandboxes.instance(sandbox_id, auto_resume=True)
            stack.enter_context(instance.serving_request())
            machine, stalled = instance.machine, instance.machine.envd.stall
            await sandboxes.wake(instance)
            environment = instance.sandbox.environment
            if route == process.START:
                environment = await machine.environment() | environment
            secrets = () if route else await self._secrets_in(request, sandbox_id)
            await machine.envd.wait_for_handshake()
        except Exception as error:
            return traffic.refusal(error, target)
        visit = SandboxRequest(
            sandbox_id=sandbox_id,
            port=target.port,
            path=target.path,
            options=instance.sandbox.spec.options,
            user=machine.defaults.user,
            workdir=machine.defaults.workdir,
            environment=environment,
            secrets=secrets,
            request_id=logs.request_id.get(),
            stall=machine.envd.stall - stalled,
        )
        return visit, machine.envd

    async def _secrets_in(self, request: Request, sandbox_id: str) -> tuple[bytes, ...]:
        keys = await self._authenticator.keys.found_in(
            b" ".join(value for _, value in request.headers.raw)
        )
        return *self._credentials.secrets(sandbox_id), *keys

    async def _answer_for_control(self, request: Request) -> ASGIApp:
        path, agent = request.scope["path"], self._node.cluster
        if path == "/health":
            return Response(status_code=204)
        if agent and path == auth.HELLO:
            return clustered.greeting(request, agent)
        await self._authenticator.identify(request)
        if agent and (owner := owners.current.get()) and request.method in ("POST", "PUT"):
            owners.allowance.set(await agent.allowance(owner))
        await self._turn_away_if_moving(logs.sandbox_id.get())
        answer = (
            self._control if is_upload(request) else await with_json_body(self._control, request)
        )
        return (
            clustered.replicate_before_reply(answer, agent)
            if agent and path not in OPEN
            else answer
        )

    async def _turn_away_if_moving(self, sandbox_id: str) -> None:
        if self._node.cluster and clustered.gateway.get():
            await self._node.cluster.migrator.redirect_if_migrating(sandbox_id)
