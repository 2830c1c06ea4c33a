"""What an operator sees of the HTTP server: `/health`, and each request's ID, log line and time."""

import logging
import re
import secrets
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from agentenv import logs, metrics
from agentenv.background import failing_loops
from agentenv.server.http.errors import plain_response
from agentenv.storage.catalog import owners

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:-]{1,100}", re.ASCII)
_SANDBOX_PATH = re.compile(r"(?:/v2)?/sandboxes/([0-9a-f]{20})")


def health_response() -> Response:
    """Answer 204, or 503 with the names of the background loops that are failing."""
    if loops := failing_loops():
        message = f"background work is failing: {', '.join(loops)}; see the server's log"
        return plain_response(503, message)
    return Response(status_code=204)


class RequestLog:
    """The record of one request. Whatever is logged while it is open carries its IDs."""

    def __init__(self, request: Request) -> None:
        given = request.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        # The metric's label. If none is set, it is the name of the route that answers.
        self.operation: str | None = None
        # None until a response has begun.
        self.status: int | None = None
        self._scope = request.scope
        self._began = time.monotonic()
        in_path = _SANDBOX_PATH.match(request.scope["path"])
        logs.request_id.set(self.id)
        logs.sandbox_id.set(in_path[1] if in_path else "")

    def observing(self, send: Send) -> Send:
        """Wrap `send` to note the response's status, and to add the X-Request-ID header."""

        async def observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.status = message["status"]
                headers = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                message = {**message, "headers": [*headers, (b"x-request-id", self.id.encode())]}
                # A create learns its sandbox's ID only now.
                created = dict(headers).get(b"x-agentenv-sandbox-id")
                if created and not logs.sandbox_id.get():
                    logs.sandbox_id.set(created.decode())
            await send(message)

        return observe

    def _outcome(self) -> str:
        if not self.status:
            return "abandoned"
        if self.status < 400:
            return "ok"
        return "refused" if self.status < 500 else "failed"

    def close(self) -> None:
        """Count the request in the metrics, and log it."""
        seconds = time.monotonic() - self._began
        operation = self.operation or getattr(self._scope.get("route"), "name", "other")
        metrics.OPERATIONS.labels(operation, self._outcome()).observe(seconds)
        if log.isEnabledFor(logging.INFO):
            fields = {"operation": operation, "status": self.status, "seconds": round(seconds, 4)}
            if owner := owners.current.get():
                fields["key"] = owner
            # The query is left out, since it can hold a signature or a token.
            method, path = self._scope["method"], self._scope["path"][:200]
            log.info("%s %s", method, path, extra={"fields": fields})
