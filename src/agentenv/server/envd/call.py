"""One request to a sandbox's port 49983, and the Connect protocol's framing of it."""

import base64
import json
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.cluster.auth import RECEIPTS
from agentenv.errors import InvalidRequest, TooLarge, Unauthorized
from agentenv.runtime.guest.client import EnvdClient
from agentenv.server.envd import messages
from agentenv.server.envd.request import SandboxRequest
from agentenv.server.envd.uploads import decoded, once
from agentenv.server.http.bodies import M, parse, read_whole

LARGEST_MESSAGE = 32 << 20
END_OF_STREAM = 2

_COMPRESSED = 1
_ENVELOPE = struct.Struct(">BI")
_DEFAULT_KEEPALIVE_SECONDS = 90


def envelope(message: bytes | dict[str, Any], flags: int = 0) -> bytes:
    """One message of a Connect stream."""
    data = message if isinstance(message, bytes) else json.dumps(message).encode()
    return _ENVELOPE.pack(flags, len(data)) + data


class Route(NamedTuple):
    handle: Callable[["Call"], Awaitable[ASGIApp]]
    # Their names in `messages`.
    takes: str = "Empty"
    gives: str = "Empty"


@dataclass(frozen=True)
class Call:
    request: Request
    visit: SandboxRequest
    envd: EnvdClient
    route: Route

    @property
    def is_relayed(self) -> bool:
        """By a gateway, which goes on to send receipts."""
        return RECEIPTS in self.request.headers

    async def _content(self) -> AsyncIterator[bytes]:
        left = self._number_header(RECEIPTS, -1)
        if left:
            async for piece in self.request.stream():
                yield piece
                if not (left := left - len(piece)):
                    return

    @property
    def user(self) -> str:
        """The Connect services name the user as Basic authentication does."""
        scheme, _, value = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return self.visit.user
        try:
            name = base64.b64decode(value, validate=True).decode().partition(":")[0]
        except ValueError:
            raise Unauthorized("the Authorization header is not valid Basic") from None
        return name or self.visit.user

    def _number_header(self, name: str, default: int) -> int:
        value = self.request.headers.get(name)
        if value is not None and not (value.isdecimal() and len(value) <= 10):
            raise InvalidRequest(f"the {name} header must be a number of up to 10 digits")
        return default if value is None else int(value)

    @property
    def timeout_ms(self) -> int:
        return self._number_header("Connect-Timeout-Ms", 0)

    @property
    def keepalive_seconds(self) -> int:
        return max(1, self._number_header("Keepalive-Ping-Interval", _DEFAULT_KEEPALIVE_SECONDS))

    @property
    def codec(self) -> str:
        return "proto" if "proto" in self.request.headers.get("content-type", "") else "json"

    def _parse(self, model: type[M], data: bytes) -> M:
        if self.codec == "proto":
            try:
                (message := messages.new(self.route.takes)).ParseFromString(data)
                data = json.dumps(json_format.MessageToDict(message)).encode()
            except (DecodeError, TypeError, UnicodeError) as error:
                raise InvalidRequest(f"the message is not valid protobuf: {error}") from None
        return parse(model, data)

    def encode(self, message: dict[str, Any] | bytes) -> bytes:
        """It may already be JSON."""
        if self.codec == "json":
            return message if isinstance(message, bytes) else json.dumps(message).encode()
        fields = json.loads(message) if isinstance(message, bytes) else message
        return json_format.ParseDict(fields, messages.new(self.route.gives)).SerializeToString()

    def reply(self, message: dict[str, Any] | bytes) -> Response:
        return Response(self.encode(message), media_type=f"application/{self.codec}")

    async def message(self, model: type[M]) -> M:
        body = decoded(self.request.stream(), self.request.headers.get("content-encoding"))
        return self._parse(model, await read_whole(body, LARGEST_MESSAGE))

    async def streamed_messages(self, model: type[M]) -> AsyncIterator[M]:
        held, encoding = bytearray(), self.request.headers.get("connect-content-encoding")
        async for piece in self._content():
            held += piece
            while len(held) >= _ENVELOPE.size:
                flags, size = _ENVELOPE.unpack_from(held)
                if flags > _COMPRESSED:
                    break
                if size > LARGEST_MESSAGE:
                    raise TooLarge(f"a message is over the limit of {LARGEST_MESSAGE} bytes")
                if len(held) < (end := _ENVELOPE.size + size):
                    break
                content = decoded(once(bytes(held[end - size : end])), encoding if flags else None)
                del held[:end]
                yield self._parse(model, await read_whole(content, LARGEST_MESSAGE))
            if held and held[0] > _COMPRESSED:
                break
        if held:
            raise InvalidRequest("each message must come after a flag byte and its length")

    async def streamed_message(self, model: type[M]) -> M:
        """The one message that opens a server stream."""
        found: list[M] = []
        async for message in self.streamed_messages(model):
            found = [*found[:1], message]
        if len(found) != 1:
            raise InvalidRequest("the body must be one message, after a flag byte and its length")
        return found[0]
