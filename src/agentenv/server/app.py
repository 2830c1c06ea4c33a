"""A node's ASGI application, which authenticates each request and hands it to one of two planes.

The data plane (`envd`) serves a sandbox's commands, files and ports. The control plane (`control`)
serves everything else.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv import logs
from agentenv.cluster.auth import HELLO
from agentenv.errors import AenvError, TooManyRequests
from agentenv.runtime.guest.protocol import PORT
from agentenv.runtime.guest.stall_clock import Stopwatch
from agentenv.server import clustered, console
from agentenv.server.auth import METRICS_PATH, PUBLIC_PATHS, Authenticator
from agentenv.server.control.app import control_app, is_upload, with_json_body
from agentenv.server.credentials import Signature
from agentenv.server.envd import process, traffic
from agentenv.server.envd.call import Call
from agentenv.server.envd.ports import PortForward, in_no_origin
from agentenv.server.envd.traffic import Target
from agentenv.server.http.errors import error_response
from agentenv.server.http.monitoring import RequestLog, health_response
from agentenv.server.node import Node
from agentenv.storage.catalog import owners

MAX_OPEN_REQUESTS = 512


class App:
    """The ASGI application of a node."""

    def __init__(self, node: Node, authenticator: Authenticator, domain: str) -> None:
        self._node = node
        self._authenticator = authenticator
        self._credentials = authenticator.credentials
        self._control = control_app(node, authenticator.credentials, authenticator.keys, domain)
        self._open_requests: Counter[tuple[str, bool]] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request."""
        request = Request(scope, receive)
        owners.current.set(owners.OPERATOR)
        owners.allowance.set(None)
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as stack:
            request_log = stack.enter_context(contextlib.closing(RequestLog(request)))
            try:
                clustered.note_gateway(request, self._node.cluster)
                if target := await self._authenticator.target_of(request):
                    logs.sandbox_id.set(target.sandbox_id)
                    request_log.operation = traffic.operation_name(request.method, target)
                    response = await self._sandbox_response(request, target, stack)
                else:
                    response = self._signed(await self._control_response(request))
            except AenvError as error:
                response = self._signed(error_response(error))
            await response(scope, receive, request_log.observing(send))

    async def _control_response(self, request: Request) -> ASGIApp:
        path, agent = request.scope["path"], self._node.cluster
        if path == "/health":
            return health_response()
        if console.is_asked_for(request):
            return console.page()
        if agent and path == HELLO:
            return clustered.hello_response(request, agent)
        await self._authenticator.identify(request)
        owner = owners.current.get()
        if agent and owner != owners.OPERATOR and request.method in ("POST", "PUT"):
            owners.allowance.set(await agent.allowance(owner))
        await self._redirect_if_migrating(logs.sandbox_id.get())
        response: ASGIApp = self._control
        if not is_upload(request):
            response = await with_json_body(response, request)
        if agent and path not in (*PUBLIC_PATHS, METRICS_PATH):
            response = clustered.replicate_before_reply(response, agent)
        return response

    async def _sandbox_response(
        self, request: Request, target: Target, stack: contextlib.ExitStack
    ) -> ASGIApp:
        """Check the token, wake the sandbox, and call into it. `stack` ends with the request."""
        sandbox_id, sandboxes = target.sandbox_id, self._node.sandboxes
        await self._redirect_if_migrating(sandbox_id)
        route = target.envd_route(request.method)
        try:
            if route == ("GET", "/health"):
                await sandboxes.instance(sandbox_id)
                return Response(status_code=204)
            await self._authorize(request, target)
            stack.enter_context(self._counting_request(target))
            instance = await sandboxes.instance(sandbox_id, auto_resume=True)
            stack.enter_context(instance.serving_request())
            machine = instance.machine
            stopwatch = Stopwatch(machine.envd.stalls)
            await sandboxes.wake(instance)
            await machine.envd.wait_for_handshake()
            if not route:
                secrets = await self._authenticator.secrets_in(request, sandbox_id)
                forward = PortForward(
                    instance.sandbox, machine.envd, target.port, target.path, secrets
                )
                return forward if target.has_own_host else in_no_origin(forward)
            environment = instance.sandbox.environment
            if route == process.START:
                environment = await machine.environment() | environment
        except Exception as error:
            return self._signed(traffic.refusal(error, target))
        try:
            call = Call(
                request=request,
                route=traffic.find_route(*route),
                sandbox=instance.sandbox,
                envd=machine.envd,
                defaults=machine.defaults,
                environment=environment,
                stopwatch=stopwatch,
                observer=instance.observer,
            )
            return await call.route.handle(call)
        except ClientDisconnect:
            raise
        except Exception as error:
            return traffic.refusal(error, target)

    async def _authorize(self, request: Request, target: Target) -> None:
        """Raise unless the request has whatever token or signature its sandbox asks for."""
        sandbox_id, sandboxes = target.sandbox_id, self._node.sandboxes
        token = request.headers.get("x-access-token")
        if target.port == PORT and token:
            self._credentials.check_access_token(sandbox_id, token)
            return
        instance = sandboxes.find_instance(sandbox_id)
        options = (instance.sandbox if instance else await sandboxes.get(sandbox_id)).spec.options
        if target.port != PORT and not options.ingress.is_public:
            traffic_token = request.headers.get("e2b-traffic-access-token")
            self._credentials.check_traffic_token(sandbox_id, traffic_token)
        is_file = (target.port, target.path) == (PORT, b"/files")
        signature = Signature.of(request) if is_file else None
        if signature:
            self._credentials.find_signer(signature, [sandbox_id])
        elif options.is_secure and target.needs_access_token:
            self._credentials.check_access_token(sandbox_id, token)

    @contextlib.contextmanager
    def _counting_request(self, target: Target) -> Iterator[None]:
        """Count a request toward its share. Ports have one of their own, as anybody may ask."""
        share = target.sandbox_id, target.needs_access_token
        if self._open_requests[share] >= MAX_OPEN_REQUESTS:
            kind = "commands and files" if target.needs_access_token else "ports"
            raise TooManyRequests(
                f"a sandbox can have {MAX_OPEN_REQUESTS} requests open at once for its {kind};"
                " wait for some to end"
            )
        self._open_requests[share] += 1
        try:
            yield
        finally:
            self._open_requests[share] -= 1
            if not self._open_requests[share]:
                del self._open_requests[share]

    async def _redirect_if_migrating(self, sandbox_id: str) -> None:
        if self._node.cluster and clustered.gateway.get():
            await self._node.cluster.redirect_if_migrating(sandbox_id)

    def _signed(self, response: ASGIApp) -> ASGIApp:
        """Let a gateway trust a redirect. Only for requests that have not reached a guest."""
        agent = self._node.cluster
        return clustered.sign_redirects(response, agent) if agent else response
