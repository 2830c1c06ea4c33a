"""One request to a sandbox's port 49983, and the Connect protocol's framing of it."""

import base64
import json
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.cluster.auth import RECEIPTS
from agentenv.errors import InvalidRequest, TooLarge, Unauthorized
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.stall_clock import Stopwatch
from agentenv.runtime.records import Sandbox
from agentenv.runtime.telemetry.observer import Observer
from agentenv.server.envd import messages
from agentenv.server.envd.uploads import decoded, once
from agentenv.server.http.bodies import M, parse, read_whole
from agentenv.storage.snapshots.manifest import GuestDefaults

MAX_MESSAGE_BYTES = 32 << 20
END_OF_STREAM = 2

_COMPRESSED = 1
ENVELOPE = struct.Struct(">BI")
_DEFAULT_KEEPALIVE_SECONDS = 90


def envelope(message: bytes | dict[str, Any], flags: int = 0) -> bytes:
    """Frame one message of a Connect stream."""
    data = message if isinstance(message, bytes) else json.dumps(message).encode()
    return ENVELOPE.pack(flags, len(data)) + data


class Route(NamedTuple):
    """A handler of envd's port, with the protobuf types of its messages."""

    handle: Callable[["Call"], Awaitable[ASGIApp]]
    request_type: type[Message] = messages.Empty
    response_type: type[Message] = messages.Empty


@dataclass(frozen=True)
class Call:
    """An authorized request to envd's port of a sandbox that is awake."""

    request: Request
    route: Route
    sandbox: Sandbox
    envd: EnvdClient
    # The user and the directory for requests that name none.
    defaults: GuestDefaults
    # For a new command, all the variables that it inherits. Otherwise only the sandbox's own.
    environment: dict[str, str] = field(repr=False)
    # It was started when the request came.
    stopwatch: Stopwatch
    observer: Observer

    @property
    def is_relayed(self) -> bool:
        """Whether a gateway has sent this request, and will follow its body with acks."""
        return RECEIPTS in self.request.headers

    async def _content(self) -> AsyncIterator[bytes]:
        """Yield the request's own body, without any acks that follow it."""
        left = self._number_header(RECEIPTS, -1)
        if left:
            async for piece in self.request.stream():
                yield piece
                left -= len(piece)
                if not left:
                    return

    @property
    def user(self) -> str:
        """The user to act as, whom the Connect services name as Basic authentication does."""
        scheme, _, value = self.request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return self.defaults.user
        try:
            name = base64.b64decode(value, validate=True).decode().partition(":")[0]
        except ValueError:
            raise Unauthorized("the Authorization header is not valid Basic") from None
        return name or self.defaults.user

    def _number_header(self, name: str, default: int) -> int:
        value = self.request.headers.get(name)
        if value is not None and not (value.isdecimal() and len(value) <= 10):
            raise InvalidRequest(f"the {name} header must be a number of up to 10 digits")
        return default if value is None else int(value)

    @property
    def timeout_ms(self) -> int:
        """The client's time limit, or 0 for none."""
        return self._number_header("Connect-Timeout-Ms", 0)

    @property
    def keepalive_seconds(self) -> int:
        """The longest silence that the client allows on a stream."""
        return max(1, self._number_header("Keepalive-Ping-Interval", _DEFAULT_KEEPALIVE_SECONDS))

    @property
    def codec(self) -> str:
        """The request's encoding, "json" or "proto", which the response has too."""
        return "proto" if "proto" in self.request.headers.get("content-type", "") else "json"

    def _parse(self, model: type[M], data: bytes) -> M:
        if self.codec == "proto":
            try:
                message = self.route.request_type.FromString(data)
                data = json.dumps(json_format.MessageToDict(message)).encode()
            except (DecodeError, TypeError, UnicodeError) as error:
                raise InvalidRequest(f"the message is not valid protobuf: {error}") from None
        return parse(model, data)

    def encode(self, message: dict[str, Any] | bytes) -> bytes:
        """Encode a message in the client's codec. It is given as a dict or as JSON."""
        if self.codec == "json":
            return message if isinstance(message, bytes) else json.dumps(message).encode()
        fields = json.loads(message) if isinstance(message, bytes) else message
        return json_format.ParseDict(fields, self.route.response_type()).SerializeToString()

    def reply(self, message: dict[str, Any] | bytes) -> Response:
        """Return the response of a unary call."""
        return Response(self.encode(message), media_type=f"application/{self.codec}")

    async def message(self, model: type[M], limit: int = MAX_MESSAGE_BYTES) -> M:
        """Read the message of a unary call."""
        body = decoded(self.request.stream(), self.request.headers.get("content-encoding"))
        return self._parse(model, await read_whole(body, limit))

    async def streamed_messages(self, model: type[M]) -> AsyncIterator[M]:
        """Read the messages of a client's stream as they arrive."""
        buffer = bytearray()
        encoding = self.request.headers.get("connect-content-encoding")
        async for piece in self._content():
            buffer += piece
            while len(buffer) >= ENVELOPE.size:
                flags, size = ENVELOPE.unpack_from(buffer)
                if flags > _COMPRESSED:
                    break
                if size > MAX_MESSAGE_BYTES:
                    raise TooLarge(f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")
                end = ENVELOPE.size + size
                if len(buffer) < end:
                    break
                content = decoded(
                    once(bytes(buffer[end - size : end])), encoding if flags else None
                )
                del buffer[:end]
                yield self._parse(model, await read_whole(content, MAX_MESSAGE_BYTES))
            if buffer and buffer[0] > _COMPRESSED:
                break
        if buffer:
            raise InvalidRequest("each message must come after a flag byte and its length")

    async def streamed_message(self, model: type[M]) -> M:
        """Read the one message that opens a server's stream."""
        found: list[M] = []
        async for message in self.streamed_messages(model):
            # A second one is kept only to be refused.
            found = [*found[:1], message]
        if len(found) != 1:
            raise InvalidRequest("the body must be one message, after a flag byte and its length")
        return found[0]
