"""The client of the server's control API, which the `aenv` command and `agentenv.sdk` both use.

`Api` knows the routes and their errors, and leaves the connection to a subclass. `Client` connects
with http.client, which is quick to import. `agentenv.sdk` connects as a sandbox's settings say.
"""

import abc
import base64
import contextlib
import functools
import json
import os
import select
import socket
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

from agentenv.errors import AenvError

CHUNK_BYTES = 256 * 1024
# A create may first have to pull an image.
_TIMEOUT_SECONDS = 3600
_CONNECT_SECONDS = 10
# Longer than the server takes to give up on a fork or a diff.
_SLOW_SECONDS = 900
# How many times its timeout a command may take on the most crowded node.
_MOST_OVERSUBSCRIPTION = 64
_MAX_ERROR_BYTES = 1 << 16
# What a run leaves: each kind, its list, the field that names an item, and that item's path.
_CLEANED = (
    ("sandbox", "/v2/sandboxes", "sandboxID", "/sandboxes/{}"),
    ("snapshot", "/snapshots", "snapshotID", "/templates/{}"),
    ("checkpoint", "/run-checkpoints", "name", "/run-checkpoints/{}"),
)

Body = bytes | Iterable[bytes] | None
Json = Any


class ApiError(AenvError):
    """An error from the server. `code` is its HTTP status, or the Connect protocol's code."""

    def __init__(self, code: int | str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(AenvError):
    """The server does not answer, or is not one of ours."""


def route(template: str, *names: object, **query: object) -> str:
    """Build a path, with each name quoted inside its `{}`. Parameters that are None are omitted."""
    path = template.format(*(quote(str(name), safe="") for name in names))
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def error_message(content: bytes) -> str | None:
    """Return the message in an error's body, or None if the body is not in the API's format."""
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return None


class Api(abc.ABC):
    """The control API's operations. Each returns the server's JSON, or raises `ApiError`."""

    @abc.abstractmethod
    def send(
        self, method: str, path: str, content: bytes | None = None, *, seconds: float = 0
    ) -> tuple[Json, str | None]:
        """Make one request, and return the response's JSON and the token of its next page.

        The answer is awaited for at least `seconds`, and else for the connection's usual timeout.
        """

    def wrong_server(self, why: str) -> Unreachable:
        """Return the error for an answer that no server of ours would give."""
        return Unreachable(f"this is no sandbox server: {why}")

    def call(self, method: str, path: str, body: Json = None, *, seconds: float = 0) -> Json:
        """Send a JSON object without its None fields."""
        given = {name: value for name, value in (body or {}).items() if value is not None}
        content = None if body is None else json.dumps(given).encode()
        return self.send(method, path, content, seconds=seconds)[0]

    def get(self, path: str) -> Json:
        """Fetch a resource."""
        return self.call("GET", path)

    def find(self, path: str, absent: Sequence[int] = (404,)) -> Json:
        """Fetch a resource, or return None if the status is one of `absent`."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.code not in absent:
                raise
            return None

    def paginate(self, path: str, **query: object) -> Iterator[Json]:
        """Yield the items of every page of a list."""
        token = None
        while True:
            page, token = self.send("GET", route(path, **query, nextToken=token))
            if not isinstance(page, list):
                raise self.wrong_server("its answer is not a list")
            yield from page
            if not token:
                return

    def labelled(self, path: str, metadata: Mapping[str, str], **query: object) -> list[Json]:
        """Return the items of a list that have all of this metadata."""
        # E2B's API decodes each name and value once more.
        pairs = urlencode({quote(name): quote(value) for name, value in metadata.items()})
        return list(self.paginate(path, metadata=pairs or None, **query))

    def sandboxes(self, metadata: Mapping[str, str], state: str | None = None) -> list[Json]:
        """List the sandboxes that have all of this metadata."""
        return self.labelled("/v2/sandboxes", metadata, state=state)

    def kill(self, sandbox_id: str) -> None:
        """Kill a sandbox."""
        self.call("DELETE", route("/sandboxes/{}", sandbox_id))

    def pause(self, sandbox_id: str, expires_in: int | None = None) -> None:
        """Pause a sandbox. With `expires_in`, it is deleted once it is paused for so long."""
        if expires_in is not None:
            self.expire(sandbox_id, expires_in, is_sandbox=True)
        self.call("POST", route("/sandboxes/{}/pause", sandbox_id), {}, seconds=_SLOW_SECONDS)

    def fork(self, sandbox_id: str, forks: Sequence[Json], timeout: int) -> Json:
        """Fork a sandbox, once for each item of `forks`, which may have "envVars" and "metadata".

        Each item of the result has either a "sandbox" or an "error".
        """
        body = {"forks": forks, "timeout": timeout}
        return self.call(
            "POST", route("/sandboxes/{}/fork", sandbox_id), body, seconds=_SLOW_SECONDS
        )

    def run(
        self, sandbox_id: str, command: str | Sequence[str], timeout: float, **options: object
    ) -> Json:
        """Run a command under a fair timeout. `options` are further fields of the request."""
        body = {"command": command, "timeout": timeout, **options}
        seconds = _SLOW_SECONDS + _MOST_OVERSUBSCRIPTION * max(0, timeout)
        return self.call("POST", route("/sandboxes/{}/run", sandbox_id), body, seconds=seconds)

    def grade(
        self,
        sandbox_id: str,
        command: str | Sequence[str],
        timeout: float,
        files: Mapping[str, bytes],
        **options: object,
    ) -> Json:
        """Run a command on a sandbox's changes. `options` are further fields of the request."""
        encoded = {
            path: {"base64": base64.b64encode(data).decode()} for path, data in files.items()
        }
        body = {"command": command, "timeout": timeout, "files": encoded, **options}
        seconds = 4 * _SLOW_SECONDS + _MOST_OVERSUBSCRIPTION * max(0, timeout)
        return self.call("POST", route("/sandboxes/{}/grade", sandbox_id), body, seconds=seconds)

    def transcript(self, sandbox_id: str, *, branch: bool, until: str | None = None) -> list[Json]:
        """List what a sandbox has done. With `branch`, what was rewound is left out."""
        path = route("/sandboxes/{}/transcript", sandbox_id, branch=branch, until=until)
        return list(self.call("GET", path, seconds=_SLOW_SECONDS))

    def snapshot(self, sandbox_id: str, **options: object) -> Json:
        """Take a snapshot. `options` are the fields of the request."""
        path = route("/sandboxes/{}/snapshots", sandbox_id)
        return self.call("POST", path, options, seconds=_SLOW_SECONDS)

    def label(self, snapshot: str, metadata: Mapping[str, str]) -> None:
        """Add to a snapshot's metadata."""
        self.call("PATCH", route("/snapshots/{}/metadata", snapshot), metadata)

    def expire(self, subject: str, seconds: int | None, *, is_sandbox: bool) -> None:
        """Have a snapshot deleted in so many seconds, or a sandbox once paused for so long."""
        if is_sandbox:
            path, field = "/sandboxes/{}/paused-retention", "pausedRetentionSeconds"
        else:
            path, field = "/snapshots/{}/expiry", "expiresInSeconds"
        self.send("PUT", route(path, subject), json.dumps({field: seconds}).encode())

    def checkpoint(self, name: str, metadata: Mapping[str, str]) -> Json:
        """Snapshot all sandboxes that have this metadata, or none."""
        body = {"name": name, "metadata": metadata}
        return self.call("POST", "/run-checkpoints", body, seconds=_TIMEOUT_SECONDS)

    def restore(self, name: str, timeout: int | None) -> Json:
        """Replace a run's sandboxes by those of a checkpoint, and list the new ones."""
        path = route("/run-checkpoints/{}/restore", name)
        return self.call("POST", path, {"timeout": timeout}, seconds=_TIMEOUT_SECONDS)

    def clean(
        self, metadata: Mapping[str, str], *, keep_checkpoints: bool, dry_run: bool = False
    ) -> Iterator[tuple[str, str]]:
        """Delete all that has this metadata, and yield the kind and the name of each thing."""
        if not metadata:
            raise ApiError(400, "name some metadata; with none, everything would be deleted")
        # Sandboxes go first, so that none of them can be snapshotted afterwards.
        for kind, listing, field, path in _CLEANED[: -1 if keep_checkpoints else None]:
            seen: set[str] = set()
            # A trainer that is still dying may add more meanwhile.
            while found := {item[field] for item in self.labelled(listing, metadata)} - seen:
                seen |= found
                for name in sorted(found):
                    try:
                        if not dry_run:
                            self.call("DELETE", route(path, name), seconds=_SLOW_SECONDS)
                    except ApiError as error:
                        if error.code != 404:
                            raise
                    else:
                        yield kind, name

    def act_on_group(self, group: str, action: str, **body: object) -> Json:
        """Have a group closed, paused, resumed, snapshotted, forked or rewound."""
        return self.call("POST", route("/groups/{}/{}", group, action), body, seconds=_SLOW_SECONDS)

    def kill_group(self, group: str) -> None:
        """End every member of a group."""
        self.call("DELETE", route("/groups/{}", group), seconds=_SLOW_SECONDS)

    def create_group(
        self, group: str, templates: Mapping[str, str], closed: bool, timeout: int, metadata: Json
    ) -> Json:
        """Start a member from each template, by name. If one fails, the others are killed."""
        with contextlib.ExitStack() as undo:
            for member, template in templates.items():
                place = {"name": group, "member": member, "closed": closed}
                body = {"templateID": template, "timeout": timeout, "metadata": metadata}
                made = self.call(
                    "POST", "/v2/sandboxes", body | {"group": place}, seconds=_TIMEOUT_SECONDS
                )
                undo.callback(self.kill, made["sandboxID"])
            # The first member's time has been running while the others' images were pulled.
            described = self.act_on_group(group, "resume", timeout=timeout)
            undo.pop_all()
        return described

    def start_group(self, group: str, snapshot: str, timeout: int) -> Json:
        """Start a new group from a group's snapshot."""
        body = {"name": group, "snapshotID": snapshot, "timeout": timeout}
        return self.call("POST", "/groups", body, seconds=_SLOW_SECONDS)

    def fork_group(self, group: str, count: int, timeout: int, shares_volumes: bool) -> list[Json]:
        """Start copies of a group. If one fails, the others are killed."""
        body = {"count": count, "timeout": timeout, "shareVolumes": shares_volumes}
        copies = self.act_on_group(group, "fork", **body)
        started = [copy["group"] for copy in copies if "group" in copy]
        for error in (copy["error"] for copy in copies if "error" in copy):
            for copy in started:
                self.kill_group(copy["name"])
            raise ApiError(error["code"], f"no copy of the group is left: {error['message']}")
        return started

    def rewind(self, sandbox_id: str, snapshot: str, timeout: int | None) -> None:
        """Take a sandbox back to a snapshot."""
        body = {"snapshotID": snapshot, "timeout": timeout}
        self.call("POST", route("/sandboxes/{}/rewind", sandbox_id), body)

    def tree(self, of: str | None) -> Json:
        """List the snapshots that are related to a sandbox or a snapshot, or else all."""
        return self.get(route("/snapshot-tree", of=of))

    def prune(self, top: str, keep: Sequence[str], *, dry_run: bool = False) -> list[str]:
        """Delete a snapshot and its descendants, except `keep` and their ancestors."""
        body = {"snapshotID": top, "keep": keep, "dryRun": dry_run}
        return list(self.call("POST", "/snapshot-tree/prune", body)["deleted"])

    def diff(self, old: str, new: str, path: str) -> Json:
        """List the files under `path` that differ between two snapshots or sandboxes."""
        query = {"from": old, "to": new, "path": path}
        return self.call("GET", route("/snapshot-diff", **query), seconds=_SLOW_SECONDS)

    def patch(self, old: str, new: str, path: str) -> Json:
        """Return the same differences as a "patch", with the "directory" that it applies in."""
        query = {"from": old, "to": new, "path": path}
        return self.call("GET", route("/snapshot-patch", **query), seconds=_SLOW_SECONDS)


class Credentials(NamedTuple):
    """A server's URL and an API key. `source` says where they came from, for messages."""

    url: str
    key: str
    source: str


def _proxy_for(url: SplitResult) -> SplitResult | None:
    is_local = url.hostname in ("localhost", "127.0.0.1", "::1")
    if is_local or not any(name.lower() == f"{url.scheme}_proxy" for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxy = getproxies().get(url.scheme)
    if not proxy or proxy_bypass(url.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    pair = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    headers = {"Proxy-Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    return headers if proxy.username else {}


def _is_readable(idle: socket.socket) -> bool:
    """Tell whether the server has closed an idle connection, which is all that it could say."""
    events = select.poll()
    events.register(idle, select.POLLIN)
    return bool(events.poll(0))


def _abort(connection: HTTPConnection) -> None:
    # Closing alone would wait for another thread that is reading.
    with contextlib.suppress(OSError):
        if connection.sock:
            socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)
    connection.close()


class Response:
    """A response's body. One that breaks off is an error, and never looks whole."""

    def __init__(self, client: "Client", response: HTTPResponse) -> None:
        self.headers = response.headers
        self._client = client
        self._response = response

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer only at the end."""
        with self._client.translating_errors():
            data = self._response.read(size)
            if len(data) < size and self._response.length:
                raise IncompleteRead(data, self._response.length)
        return data

    def chunks(self) -> Iterator[bytes]:
        """Yield the rest of the body."""
        while chunk := self.read(CHUNK_BYTES):
            yield chunk

    def json(self) -> Json:
        """Read the rest of the body as JSON. An empty body is None."""
        with self._client.translating_errors():
            content = self._response.read()
        try:
            return json.loads(content or "null")
        except ValueError:
            raise self._client.wrong_server("its answer is not JSON") from None


class Client(Api):
    """A pool of connections to a server, which can also stream bodies. Threads may share it."""

    def __init__(self, credentials: Credentials, timeout: float = _TIMEOUT_SECONDS) -> None:
        self._credentials = credentials
        self._timeout = timeout
        self.url = urlsplit(credentials.url)
        self._proxy = _proxy_for(self.url)
        self._idle: list[HTTPConnection] = []

    @functools.cached_property
    def tls(self) -> ssl.SSLContext | None:
        """The TLS settings, or None for plain HTTP."""
        return ssl.create_default_context() if self.url.scheme == "https" else None

    def wrong_server(self, why: str) -> Unreachable:
        """Return the same error, with the URL and where it was set."""
        url, _, source = self._credentials
        return Unreachable(f"{url} is no sandbox server: {why}; check {source}")

    def error_for(self, status: int, content: bytes) -> AenvError:
        """Return the error that a failed response stands for."""
        url, _, source = self._credentials
        message = error_message(content)
        if message is None:
            return self.wrong_server(f"it answers with status {status}")
        if status == 401 and "X-API-Key" in message:
            message = f"{url} refuses the API key; correct {source}"
        return ApiError(status, message)

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn a connection's failure into `Unreachable`, with advice."""
        url, _, source = self._credentials
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            problem = f"the certificate of {url} is not trusted ({error.verify_message})"
            raise Unreachable(f"{problem}; set SSL_CERT_FILE as `aenv serve` prints it") from None
        except (OSError, HTTPException) as error:
            cause = str(getattr(error, "strerror", None) or error)[:200]
            fix = f"see that `aenv serve` is running, and check {source}"
            raise Unreachable(f"the request to {url} failed: {cause}; {fix}") from None

    def _connect(self, tls: ssl.SSLContext | None, *, tunnelled: bool) -> HTTPConnection:
        target = self.url.hostname or "", self.url.port or (443 if self.tls else 80)
        first_hop = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else target
        timeout = min(self._timeout, _CONNECT_SECONDS)
        connection = (
            HTTPSConnection(*first_hop, timeout=timeout, context=tls)
            if tls
            else HTTPConnection(*first_hop, timeout=timeout)
        )
        if self._proxy and tunnelled:
            connection.set_tunnel(*target, _proxy_headers(self._proxy))
        with self.translating_errors():
            connection.connect()
        connection.sock.settimeout(self._timeout)
        return connection

    def open_socket(self) -> socket.socket:
        """Open a bare TCP connection to the server. TLS is left to the caller."""
        opened: socket.socket = self._connect(None, tunnelled=True).sock
        return opened

    def _take_connection(self) -> HTTPConnection:
        with contextlib.suppress(IndexError):
            while connection := self._idle.pop():
                if connection.sock and not _is_readable(connection.sock):
                    return connection
                connection.close()
        return self._connect(self.tls, tunnelled=bool(self.tls))

    @contextlib.contextmanager
    def stream(
        self, method: str, path: str, body: Body = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[Response]:
        """Make a request. `headers` replace the API key, and `body` must not raise OSError."""
        headers = dict(headers or {"X-API-Key": self._credentials.key})
        path = self.url.path + path
        if self._proxy and not self.tls:
            headers |= _proxy_headers(self._proxy)
            path = f"http://{self.url.netloc}{path}"
        connection = self._take_connection()
        with contextlib.ExitStack() as stack:
            stack.callback(_abort, connection)
            with self.translating_errors():
                # A server that refuses an upload may answer without reading it all.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, path, body, headers)
                response = connection.getresponse()
                if response.status >= 300:
                    raise self.error_for(response.status, response.read(_MAX_ERROR_BYTES))
            yield Response(self, response)
            if response.isclosed():
                stack.pop_all()
                self._idle.append(connection)

    def send(
        self, method: str, path: str, content: bytes | None = None, *, seconds: float = 0
    ) -> tuple[Json, str | None]:
        """Make one request."""
        client = Client(self._credentials, seconds) if seconds > self._timeout else self
        with client.stream(method, path, content) as response:
            return response.json(), response.headers.get("X-Next-Token")
