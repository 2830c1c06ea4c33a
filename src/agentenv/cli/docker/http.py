"""HTTP as Docker's clients speak it: on a Unix socket, with connections that can be hijacked."""

import contextlib
import fcntl
import io
import json
import logging
import re
import select
import socket
import struct
import termios
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

import h11

from agentenv.client import CHUNK_BYTES, ApiError, Json
from agentenv.errors import AenvError, InvalidRequest

log = logging.getLogger(__name__)

T = TypeVar("T")
Write = Callable[[bytes], None]

API_VERSION = "1.44"
STDOUT, STDERR = 1, 2

_HEADERS = {"Api-Version": API_VERSION, "Ostype": "linux", "Server": "Docker/25.0.0 (linux)"}
_MAX_JSON_BYTES = 16 << 20
_HEAD_SECONDS = 10
_TYPE_NAMES = {
    str: "a string",
    int: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class DockerError(AenvError):
    """An error with the status that Docker gives it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ClientGone(Exception):
    """The client has closed its connection, or is to find it broken."""


def refused(what: str, way_round: str) -> DockerError:
    """Return the error for something that a microVM cannot do."""
    return DockerError(400, f"aenv docker does not support {what}; {way_round}")


def status_of(error: AenvError) -> int:
    """Return the status that Docker's clients are to get for an error."""
    if isinstance(error, DockerError):
        return error.status
    if isinstance(error, ApiError) and error.code in (400, 403, 409, 413):
        return int(error.code)
    return 400 if isinstance(error, InvalidRequest) else 500


def field(document: Json, name: str, kind: type[T], of: type = object) -> T:
    """Return a field of a client's JSON, or its type's empty value. `of` is its items' type."""
    value = document.get(name)
    if value is None:
        return kind()
    if type(value) is not kind:
        raise DockerError(400, f"invalid JSON: {name} must be {_TYPE_NAMES[kind]}")
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if not all(isinstance(item, of) for item in items):
        raise DockerError(400, f"invalid JSON: each item of {name} must be {_TYPE_NAMES[of]}")
    return value


def parse_json(text: str | bytes, what: str) -> Json:
    """Parse a JSON object of a client's. Nothing, and null, are an empty one."""
    try:
        document = json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise DockerError(400, f"invalid JSON in {what}: {error}") from None
    if not isinstance(document, dict | None):
        raise DockerError(400, f"invalid JSON: {what} must be an object")
    return document or {}


def stream_type(*, is_terminal: bool) -> str:
    """Return the media type of the output that `frame` makes."""
    return f"application/vnd.docker.{'raw' if is_terminal else 'multiplexed'}-stream"


def frame(stream: int, data: bytes, *, is_terminal: bool) -> bytes:
    """Return output as Docker sends it: a terminal's as it is, and other output with a header."""
    return data if is_terminal else struct.pack(">B3xI", stream, len(data)) + data


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def as_file(pieces: Iterator[bytes]) -> io.BufferedReader:
    """Return a file that reads these pieces, none of which may be empty."""
    return io.BufferedReader(_Pieces(pieces), CHUNK_BYTES)


class Request:
    """One request, and the means to answer it."""

    def __init__(self, connection: socket.socket, http: h11.Connection, head: h11.Request) -> None:
        self._socket = connection
        self._http = http
        self._is_head_unread = False
        self.has_answered = False
        # Whether its hijacked connection carries output as it is, without headers.
        self.is_terminal = False
        url = urlsplit(head.target.decode("latin-1"))
        self.method = head.method.decode()
        self.path = re.sub(r"^/v[0-9.]+(?=/)", "", unquote(url.path))
        self.query = parse_qs(url.query)
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}

    # What it says.

    def text(self, name: str) -> str:
        """Return a parameter of the query, or ""."""
        return self.query.get(name, [""])[0]

    def flag(self, name: str) -> bool:
        """Return a parameter of the query as Docker reads a boolean."""
        return self.text(name).lower() not in ("", "0", "no", "false", "none")

    def number(self, name: str, default: float = 0) -> float:
        """Return a parameter of the query that is a number."""
        text = self.text(name)
        if text and not re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?", text):
            raise DockerError(400, f"invalid value for {name}: {text[:100]!r} is not a number")
        return float(text) if text else default

    def chunks(self) -> Iterator[bytes]:
        """Yield what is left of the body."""
        if self._http.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while self._http.their_state is h11.SEND_BODY:
            event = _next_event(self._socket, self._http)
            if isinstance(event, h11.Data) and event.data:
                yield bytes(event.data)

    def json(self) -> Json:
        """Read the body as a JSON object."""
        content = as_file(self.chunks()).read(_MAX_JSON_BYTES + 1)
        if len(content) > _MAX_JSON_BYTES:
            raise DockerError(413, f"the request's body is over {_MAX_JSON_BYTES >> 20} MiB")
        document = parse_json(content, "the request's body")
        # Docker does not mind a field's case, and clients write some with a small first letter.
        return {name[:1].upper() + name[1:]: value for name, value in document.items()}

    @property
    def is_gone(self) -> bool:
        """Whether the client has closed the connection, and not merely ended its input."""
        if self._socket.fileno() < 0:
            return True
        events = select.poll()
        events.register(self._socket, select.POLLHUP)
        return bool(events.poll(0))

    # Its answer.

    def _send_raw(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError:
            raise ClientGone from None

    def _send(self, *events: h11.Event) -> None:
        self._send_raw(b"".join(self._http.send(event) or b"" for event in events))

    def _begin(self) -> None:
        # A client that is still sending would not see the answer.
        for _ in self.chunks():
            continue
        self.has_answered = True

    def respond(self, status: int, body: Json = None, headers: Mapping[str, str] = {}) -> None:
        """Send a whole answer: JSON, or bytes as they are."""
        self._begin()
        fields = _HEADERS | dict(headers)
        if body is not None and not isinstance(body, bytes):
            body, fields["Content-Type"] = json.dumps(body).encode() + b"\n", "application/json"
        if status not in (204, 304):
            fields["Content-Length"] = str(len(body or b""))
        content = [h11.Data(body)] if body and self.method != "HEAD" else []
        head = h11.Response(status_code=status, headers=list(fields.items()))
        self._send(head, *content, h11.EndOfMessage())

    @contextlib.contextmanager
    def streaming(self, kind: str, headers: Mapping[str, str] = {}) -> Iterator[Write]:
        """Begin an answer, and yield what adds to it. If the body raises, it breaks off."""
        self._begin()
        fields = _HEADERS | {"Content-Type": kind, **headers}
        self._send(h11.Response(status_code=200, headers=list(fields.items())))
        yield lambda data: self._send(h11.Data(data))
        self._send(h11.EndOfMessage())

    @contextlib.contextmanager
    def reporting(self) -> Iterator[Callable[[Json], None]]:
        """Begin an answer of JSON lines, and yield what adds one. An error becomes the last."""
        with self.streaming("application/json") as write:

            def report(line: Json) -> None:
                # A build or a pull still has to be cleaned up after.
                with contextlib.suppress(ClientGone):
                    write(json.dumps(line).encode() + b"\r\n")

            try:
                yield report
            except AenvError as error:
                report({"errorDetail": {"message": str(error)}, "error": str(error)})

    def hijack(self, *, is_terminal: bool) -> None:
        """Turn the connection into a raw stream, for `write` and `input`."""
        self._begin()
        self.is_terminal = is_terminal
        kind = stream_type(is_terminal=is_terminal)
        status = "200 OK"
        if "upgrade" in self.headers:
            status = "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp"
        self._send_raw(f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\n\r\n".encode())
        self._is_head_unread = True

    def write(self, data: bytes) -> None:
        """Write to a hijacked connection."""
        # docker-py reads the head through a buffer, and loses whatever arrives with it.
        deadline = time.monotonic() + _HEAD_SECONDS
        with contextlib.suppress(OSError):
            while self._is_head_unread and time.monotonic() < deadline:
                self._is_head_unread = any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
                time.sleep(0.001 if self._is_head_unread else 0)
        self._is_head_unread = False
        self._send_raw(data)

    def hang_up(self) -> None:
        """End a hijacked connection. Any thread may call it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def input(self) -> Iterator[bytes]:
        """Yield what the client sends on a hijacked connection, until it ends its input."""
        if early := self._http.trailing_data[0]:
            yield bytes(early)
        with contextlib.suppress(OSError):
            while data := self._socket.recv(CHUNK_BYTES):
                yield data


def _next_event(connection: socket.socket, http: h11.Connection) -> object:
    try:
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(connection.recv(CHUNK_BYTES))
    except OSError:
        raise ClientGone from None
    except h11.RemoteProtocolError as error:
        message = json.dumps({"message": f"malformed HTTP: {error}"})
        head = "HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close"
        with contextlib.suppress(OSError):
            connection.sendall(f"{head}\r\n\r\n{message}".encode())
        raise ClientGone from None
    return event


def _answer(request: Request, handle: Callable[[Request], None]) -> None:
    try:
        handle(request)
        return
    except ClientGone:
        raise
    except AenvError as error:
        status, message = status_of(error), str(error)
    except Exception:
        log.exception("%s %r failed", request.method, request.path)
        status, message = 500, "internal error; see aenv docker's output"
    if request.has_answered:
        log.warning("the answer to %s %r broke off: %r", request.method, request.path, message)
        raise ClientGone
    request.respond(status, {"message": message})


def serve(connection: socket.socket, handle: Callable[[Request], None]) -> None:
    """Answer a connection's requests until it ends or has been hijacked."""
    http = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
    with connection, contextlib.suppress(ClientGone, h11.LocalProtocolError):
        try:
            while isinstance(head := _next_event(connection, http), h11.Request):
                _answer(Request(connection, http, head), handle)
                if not (http.our_state is http.their_state is h11.DONE):
                    break
                http.start_next_cycle()
        finally:
            # This also wakes a thread that is still reading the client's input.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
