"""The front door: tells a sandbox's traffic from the control plane's, and checks keys on both."""

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentenv.api import files, filesystem, process
from agentenv.api.bodies import read_body
from agentenv.api.call import Call
from agentenv.api.control import control_app
from agentenv.api.credentials import Credentials
from agentenv.api.errors import error_response, gateway_response
from agentenv.errors import AenvError, Unsupported
from agentenv.guest.protocol import PORT
from agentenv.node import Node

LARGEST_CONTROL_BODY = 1 << 20
SANDBOX_ROUTES = process.ROUTES | filesystem.ROUTES | files.ROUTES


class App:
    def __init__(self, node: Node, credentials: Credentials, public_url: str) -> None:
        self._node = node
        self._credentials = credentials
        self._control = control_app(node, credentials, public_url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if sandbox_id := request.headers.get("e2b-sandbox-id"):
                response = await self._answer_for_sandbox(request, sandbox_id[:100])
            else:
                response = await self._answer_for_control(request)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _answer_for_sandbox(self, request: Request, sandbox_id: str) -> ASGIApp:
        route = request.method, request.scope["path"]
        try:
            if request.headers.get("e2b-sandbox-port", str(PORT)) != str(PORT):
                raise Unsupported(f"a sandbox port other than {PORT}")
            if route == ("GET", "/health"):
                await self._node.sandboxes.running(sandbox_id)
                return Response(status_code=204)
            self._credentials.check_access_token(sandbox_id, request.headers.get("x-access-token"))
            running = await self._node.sandboxes.running(sandbox_id)
            if route not in SANDBOX_ROUTES:
                raise Unsupported(" ".join(route)[:200])
            call = Call(request, running.sandbox, running.machine.link, running.machine.defaults)
            return await SANDBOX_ROUTES[route](call)
        except ClientDisconnect:
            raise
        except Exception as error:
            is_rpc = route[1].startswith(("/process.", "/filesystem."))
            return gateway_response(error, sandbox_id, is_rpc=is_rpc)

    async def _answer_for_control(self, request: Request) -> ASGIApp:
        if request.scope["path"] == "/health":
            return Response(status_code=204)
        try:
            if "signature" in request.query_params:
                raise Unsupported("a signed URL")
            path = request.scope["path"] if request.method == "PUT" else ""
            # Its URL has a token.
            if not path.startswith("/uploads/"):
                self._credentials.check_api_key(request.headers.get("x-api-key"))
            if path.startswith(("/uploads/", "/images/")):
                return self._control
            body = await read_body(request, LARGEST_CONTROL_BODY)
        except AenvError as error:
            return error_response(error)

        async def forward(scope: Scope, receive: Receive, send: Send) -> None:
            waiting: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return waiting.pop() if waiting else await receive()

            # Every body here is JSON, whatever curl calls it.
            MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._control(scope, replay, send)

        return forward
