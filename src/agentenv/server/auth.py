"""Finds whose a request is, and which sandbox it is for. A node and a gateway do that alike."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from agentenv.errors import Forbidden, Unauthorized, UnknownAccessToken
from agentenv.runtime.guest.protocol import PORT
from agentenv.server.control.keys import Keys
from agentenv.server.credentials import Credentials, Signature
from agentenv.server.envd import traffic
from agentenv.server.envd.traffic import Target
from agentenv.storage.catalog import owners

PUBLIC_PATHS = ("/health", "/openapi.json")
METRICS_PATH = "/metrics"
# Requests under these paths carry tokens of their own, which their routes check.
_TOKEN_PATHS = ("/uploads/", "/volumecontent/")
_MAX_CACHED_TOKENS = 10_000


class Authenticator:
    """The checker of API keys, and the finder of each request's sandbox."""

    def __init__(
        self, credentials: Credentials, keys: Keys, sandbox_ids: Callable[[], Awaitable[list[str]]]
    ) -> None:
        self.credentials = credentials
        self.keys = keys
        self._sandbox_ids = sandbox_ids
        self._sandbox_by_token: dict[str, str] = {}

    async def _sandbox_with(self, token: str) -> str:
        """Find the sandbox that an access token belongs to, by trying every sandbox's.

        A token is an HMAC of the ID, and cannot be reversed. One that held the ID would differ from
        the tokens that clients already have, and an index would store secrets and still not serve
        signed URLs, which hash the token with a path. So the search runs in a thread, and its hits
        are cached.
        """
        if token not in self._sandbox_by_token:
            candidates = await self._sandbox_ids()
            found = await asyncio.to_thread(self.credentials.find_sandbox, token, candidates)
            if not found:
                raise UnknownAccessToken(
                    "the sandbox was not found: none here has this X-Access-Token"
                )
            if len(self._sandbox_by_token) >= _MAX_CACHED_TOKENS:
                del self._sandbox_by_token[next(iter(self._sandbox_by_token))]
            self._sandbox_by_token[token] = found
        return self._sandbox_by_token[token]

    async def target_of(self, request: Request) -> Target | None:
        """Return the sandbox and port that a request is for, or None for the control plane.

        Most requests name their sandbox. A signed URL under the server's own address does not, and
        nor do old SDKs after a connect, which send only the token.
        """
        if target := traffic.named_target(request):
            return target
        path, token = request.scope["path"], request.headers.get("x-access-token")
        if token and (path == "/health" or (request.method, path) in traffic.ROUTES):
            return Target(await self._sandbox_with(token), PORT, path.encode())
        if path != "/files":
            return None
        signature = Signature.of(request)
        if not signature:
            raise Unauthorized("/files needs a signature, or a sandbox's host or headers")
        candidates = await self._sandbox_ids()
        signer = await asyncio.to_thread(self.credentials.find_signer, signature, candidates)
        return Target(signer, PORT, b"/files")

    async def identify(self, request: Request) -> None:
        """Check a control request's API key, and act as its owner from here on."""
        path, key = request.scope["path"], request.headers.get("x-api-key")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if path == METRICS_PATH and scheme.lower() == "bearer":
            # This is how Prometheus sends a secret.
            key = key or bearer
        if path in PUBLIC_PATHS or path.startswith(_TOKEN_PATHS):
            return
        try:
            self.credentials.check_api_key(key)
        except Unauthorized:
            found = await self.keys.find(key or "")
            if not found:
                raise
            if found.scope == "metrics" and path != METRICS_PATH:
                raise Forbidden(f"this key can only read {METRICS_PATH}") from None
            if found.scope != "metrics" and path == METRICS_PATH:
                raise Forbidden(
                    f"{METRICS_PATH} needs the operator's key, or one from"
                    " `aenv key create NAME --metrics`"
                ) from None
            owners.current.set(found.name)

    async def secrets_in(self, request: Request, sandbox_id: str) -> tuple[bytes, ...]:
        """List the keys and tokens that a sandbox's guest must not find in this request."""
        keys = await self.keys.found_in(b" ".join(value for _, value in request.headers.raw))
        return *self.credentials.secrets(sandbox_id), *keys
