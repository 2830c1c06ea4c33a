"""Whose a request is, and which sandbox it is for. A node and a gateway decide that alike."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.errors import TooLarge, Unauthorized, UnknownAccessToken
from agentenv.runtime.guest.protocol import PORT
from agentenv.server import routing
from agentenv.server.control.keys import Keys
from agentenv.server.credentials import Credentials, Signature
from agentenv.server.envd import traffic
from agentenv.server.http.bodies import read_whole, replaying
from agentenv.server.routing import Target
from agentenv.storage.catalog import owners

LARGEST_CONTROL_BODY = 1 << 20
OPEN = ("/health", "/openapi.json", "/metrics")
# These carry tokens of their own.
_KEYLESS = ("/uploads/", "/volumecontent/")
_REMEMBERED_TOKENS = 10_000


def is_upload(request: Request) -> bool:
    path: str = request.scope["path"]
    is_its_path = path.startswith(("/uploads/", "/images/")) or path.endswith("/file")
    return request.method == "PUT" and is_its_path


async def control_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > LARGEST_CONTROL_BODY:
        raise TooLarge(f"the request's body is over the limit of {LARGEST_CONTROL_BODY} bytes")
    return await read_whole(request.stream(), LARGEST_CONTROL_BODY)


async def with_json_body(app: ASGIApp, request: Request) -> ASGIApp:
    body = await control_body(request)

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        # Every body here is JSON, whatever curl calls it.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        await app(scope, replaying(body, receive), send)

    return forward


class Authenticator:
    def __init__(
        self, credentials: Credentials, keys: Keys, sandbox_ids: Callable[[], Awaitable[list[str]]]
    ) -> None:
        self.credentials, self.keys, self._sandbox_ids = credentials, keys, sandbox_ids
        self._owners: dict[str, str] = {}

    async def _owner_of(self, token: str) -> str:
        if token not in self._owners:
            candidates = await self._sandbox_ids()
            if not (owner := await asyncio.to_thread(self.credentials.owner, token, candidates)):
                raise UnknownAccessToken(
                    "the sandbox was not found: none here has this X-Access-Token"
                )
            if len(self._owners) >= _REMEMBERED_TOKENS:
                del self._owners[next(iter(self._owners))]
            self._owners[token] = owner
        return self._owners[token]

    async def target_of(self, request: Request) -> Target | None:
        """A signed URL under the server's own address names no sandbox. Nor do the requests of old
        SDKs after a connect, which have only its token."""
        if target := routing.target_of(request):
            return target
        path, token = request.scope["path"], request.headers.get("x-access-token")
        if token and (path == "/health" or (request.method, path) in traffic.ROUTES):
            return Target(await self._owner_of(token), PORT, path.encode())
        if path != "/files":
            return None
        if not (signature := Signature.of(request)):
            raise Unauthorized("/files needs a signature, or a sandbox's host or headers")
        candidates = await self._sandbox_ids()
        signer = await asyncio.to_thread(self.credentials.signer, signature, candidates)
        return Target(signer, PORT, b"/files")

    async def identify(self, request: Request) -> None:
        """For the control plane. What follows is done as the key's owner."""
        path, key = request.scope["path"], request.headers.get("x-api-key")
        if path in OPEN or path.startswith(_KEYLESS):
            return
        try:
            self.credentials.check_api_key(key)
        except Unauthorized:
            if not key or not (owner := await self.keys.owner_of(key)):
                raise
            owners.current.set(owner)
