"""Talks to a server as any client does. It is on http.client, which is quick to import."""

import base64
import contextlib
import functools
import json
import os
import select
import socket
import ssl
from collections.abc import Iterable, Iterator, Mapping
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

from agentenv.cli import credentials
from agentenv.cli.terminal import escaped
from agentenv.errors import AenvError

PIECE = 256 * 1024
# A create may first have to pull an image.
_PATIENCE_SECONDS = 3600
_CONNECT_SECONDS = 10
_LONGEST_COMPLAINT = 1 << 16

Json = Any
Headers = Mapping[str, str]


class Refusal(AenvError):
    """The server has said no. `code` is its status, or the Connect protocol's word."""

    def __init__(self, code: int | str, message: object) -> None:
        super().__init__(escaped(message))
        self.code = code


class Unreachable(AenvError):
    """The server does not answer, or is not one of ours."""


def route(template: str, *names: object, **query: object) -> str:
    """Each name stays inside its `{}`, whatever it holds. Parameters that are None are left out."""
    path = template.format(*(quote(str(name), safe="") for name in names))
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def _proxy_for(url: SplitResult) -> SplitResult | None:
    is_local = url.hostname in ("localhost", "127.0.0.1", "::1")
    if is_local or not any(name.lower() == f"{url.scheme}_proxy" for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    if not (proxy := getproxies().get(url.scheme)) or proxy_bypass(url.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _login(proxy: SplitResult) -> dict[str, str]:
    pair = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    login = {"Proxy-Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    return login if proxy.username else {}


def _hang_up(connection: HTTPConnection) -> None:
    """Closing alone would wait for another thread that is reading."""
    with contextlib.suppress(OSError):
        if connection.sock:
            socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)
    connection.close()


class Reply:
    """A response's body. One that breaks off is an error, and never looks whole."""

    def __init__(self, server: "Server", response: HTTPResponse) -> None:
        self.headers = response.headers
        self._server, self._response = server, response

    def read(self, size: int) -> bytes:
        """Less only at the end."""
        with self._server.translating():
            data = self._response.read(size)
            if len(data) < size and self._response.length:
                raise IncompleteRead(data, self._response.length)
        return data

    def pieces(self) -> Iterator[bytes]:
        while piece := self.read(PIECE):
            yield piece

    def json(self) -> Json:
        with self._server.translating():
            content = self._response.read()
        try:
            return json.loads(content or "null")
        except ValueError:
            raise self._server.stranger("its answer is not JSON") from None


class Server:
    """Threads may share it."""

    def __init__(
        self, access: credentials.Credentials | None = None, seconds: float = _PATIENCE_SECONDS
    ) -> None:
        self._access = access or credentials.load()
        self._seconds = seconds
        self.url = urlsplit(self._access.url)
        self._proxy = _proxy_for(self.url)
        self._idle: list[HTTPConnection] = []

    @functools.cached_property
    def tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if self.url.scheme == "https" else None

    def stranger(self, why: str) -> Unreachable:
        url, _, source = self._access
        return Unreachable(f"{url} is no sandbox server: {why}; check {source}")

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        url, _, source = self._access
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            problem = f"the certificate of {url} is not trusted ({error.verify_message})"
            raise Unreachable(f"{problem}; set SSL_CERT_FILE as `aenv serve` prints it") from None
        except (OSError, HTTPException) as error:
            cause = escaped(getattr(error, "strerror", None) or error)[:200]
            fix = f"see that `aenv serve` is running, and check {source}"
            raise Unreachable(f"the request to {url} failed: {cause}; {fix}") from None

    def _connect(self, tls: ssl.SSLContext | None, *, tunnelled: bool) -> HTTPConnection:
        place = self.url.hostname or "", self.url.port or (443 if self.tls else 80)
        first = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else place
        seconds = min(self._seconds, _CONNECT_SECONDS)
        connection = (
            HTTPSConnection(*first, timeout=seconds, context=tls)
            if tls
            else HTTPConnection(*first, timeout=seconds)
        )
        if self._proxy and tunnelled:
            connection.set_tunnel(*place, _login(self._proxy))
        with self.translating():
            connection.connect()
        connection.sock.settimeout(self._seconds)
        return connection

    def dial(self) -> socket.socket:
        """A bare connection. TLS is left to the caller."""
        found: socket.socket = self._connect(None, tunnelled=True).sock
        return found

    def _connection(self) -> HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                connection = self._idle.pop()
                # An idle one is readable only if the server has closed it.
                if connection.sock and not select.select([connection.sock], [], [], 0)[0]:
                    return connection
                connection.close()
        return self._connect(self.tls, tunnelled=bool(self.tls))

    def refusal(self, status: int, content: bytes) -> AenvError:
        try:
            message = str(json.loads(content)["message"])
        except (ValueError, KeyError, TypeError):
            return self.stranger(f"it answers with status {status}")
        if status == 401 and "X-API-Key" in message:
            message = f"{self._access.url} refuses the API key; correct {self._access.source}"
        return Refusal(status, message)

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Headers | None = None,
    ) -> Iterator[Reply]:
        """`headers` take the place of the API key. A `body` must not raise OSError."""
        headers, path = dict(headers or {"X-API-Key": self._access.key}), self.url.path + path
        if self._proxy and not self.tls:
            headers, path = headers | _login(self._proxy), f"http://{self.url.netloc}{path}"
        connection = self._connection()
        with contextlib.ExitStack() as stack:
            stack.callback(_hang_up, connection)
            with self.translating():
                # A server that refuses an upload may answer without reading it all.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, path, body, headers)
                response = connection.getresponse()
                if response.status >= 300:
                    raise self.refusal(response.status, response.read(_LONGEST_COMPLAINT))
            yield Reply(self, response)
            if response.isclosed():
                stack.pop_all()
                self._idle.append(connection)

    def call(self, method: str, path: str, body: Mapping[str, object] | None = None) -> Json:
        """Fields that are None are left out."""
        given = {name: value for name, value in (body or {}).items() if value is not None}
        content = None if body is None else json.dumps(given).encode()
        with self.request(method, path, content) as reply:
            return reply.json()

    def get(self, path: str) -> Json:
        return self.call("GET", path)

    def find(self, path: str, *absent: int) -> Json:
        """None for 404, and for these other statuses."""
        try:
            return self.get(path)
        except Refusal as refusal:
            if refusal.code not in (404, *absent):
                raise
            return None

    def listed(self, path: str, **query: object) -> Iterator[Json]:
        """Every page."""
        cursor = None
        while True:
            with self.request("GET", route(path, **query, nextToken=cursor)) as reply:
                page = reply.json()
            if not isinstance(page, list):
                raise self.stranger("its answer is not a list")
            yield from page
            if not (cursor := reply.headers.get("X-Next-Token")):
                return
