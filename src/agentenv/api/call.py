"""One request to a sandbox's port 49983."""

import base64
import json
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp

from agentenv.api.bodies import M, parse, read_body
from agentenv.errors import InvalidRequest, Unauthorized, Unsupported
from agentenv.guest.link import Link
from agentenv.sandboxes.records import Sandbox
from agentenv.snapshots.manifest import GuestDefaults

LARGEST_MESSAGE = 32 << 20
END_OF_STREAM = 2

_ENVELOPE = struct.Struct(">BI")


def envelope(message: bytes | dict[str, Any], flags: int = 0) -> bytes:
    """One message of a Connect stream."""
    data = message if isinstance(message, bytes) else json.dumps(message).encode()
    return _ENVELOPE.pack(flags, len(data)) + data


@dataclass(frozen=True)
class Call:
    request: Request
    sandbox: Sandbox
    link: Link
    defaults: GuestDefaults

    @property
    def user(self) -> str:
        """The Connect services name the user as Basic authentication does."""
        scheme, _, value = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return self.defaults.user
        try:
            name = base64.b64decode(value, validate=True).decode().partition(":")[0]
        except ValueError:
            raise Unauthorized("the Authorization header is not valid Basic") from None
        return name or self.defaults.user

    def number_header(self, name: str, default: int) -> int:
        value = self.request.headers.get(name)
        if value is not None and not (value.isdecimal() and len(value) <= 10):
            raise InvalidRequest(f"the {name} header must be a number of up to 10 digits")
        return default if value is None else int(value)

    async def _body(self) -> bytes:
        headers = self.request.headers
        if "proto" in headers.get("content-type", ""):
            raise Unsupported("the Connect protocol's binary codec")
        for name in ("content-encoding", "connect-content-encoding"):
            if headers.get(name, "identity") != "identity":
                raise Unsupported("a compressed Connect request")
        return await read_body(self.request, LARGEST_MESSAGE)

    async def message(self, model: type[M]) -> M:
        return parse(model, await self._body())

    async def streamed_message(self, model: type[M]) -> M:
        """The one message that opens a server stream."""
        body = await self._body()
        message = body[_ENVELOPE.size :]
        if body[: _ENVELOPE.size] != _ENVELOPE.pack(0, len(message)):
            raise InvalidRequest("the body must be one message, after a flag byte and its length")
        return parse(model, message)


Handler = Callable[[Call], Awaitable[ASGIApp]]
