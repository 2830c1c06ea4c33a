"""Recognises the requests that are meant for a sandbox, and finds the route of each."""

import re
from dataclasses import dataclass, replace

from starlette.requests import Request
from starlette.responses import Response

from agentenv.errors import InvalidRequest, Unsupported
from agentenv.runtime.guest.protocol import PORT
from agentenv.server.envd import files, filesystem, ports, process, setup, trees
from agentenv.server.envd.call import Route
from agentenv.server.http.errors import sandbox_error_response

ROUTES = process.ROUTES | filesystem.ROUTES | files.ROUTES
# These are not E2B's.
ROUTES |= ports.ROUTES | trees.ROUTES | setup.ROUTES

_HOST = re.compile(r"(\d{1,5})-([0-9a-f]{20})\.")
_ID_AND_PORT_HEADERS = (
    ("x-agentenv-sandbox-id", "x-agentenv-target-port"),
    ("e2b-sandbox-id", "e2b-sandbox-port"),
)
_CONTROL_PATH = re.compile(rb"(/v\d)?/(sandboxes|snapshots|templates|volumes)")
# The code interpreter's port, and the only paths to which its SDKs send no token. They run no code.
_INTERPRETER_PORT = 49999
_CONTEXTS_PATH = re.compile(rb"/contexts(/[\w-]+(/restart)?)?")
_PROXY_PREFIX = re.compile(rb"/proxy(/|$)")


@dataclass(frozen=True)
class Target:
    """The sandbox, port and path that a request is meant for."""

    sandbox_id: str
    port: int
    # Still percent-encoded, and without the prefix /proxy.
    path: bytes
    # Whether the request came to the port's own host name, and not to the server's.
    has_own_host: bool = False

    @property
    def needs_access_token(self) -> bool:
        """Whether a secure sandbox asks for its token here: wherever code runs, or files are."""
        if self.port == _INTERPRETER_PORT:
            return not _CONTEXTS_PATH.fullmatch(self.path)
        return self.port == PORT

    def envd_route(self, method: str) -> tuple[str, str] | None:
        """Return the method and the path, or None if the port is not envd's."""
        return (method, self.path.decode(errors="replace")) if self.port == PORT else None


def _checked_target(sandbox_id: str, port: str, path: bytes) -> Target:
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InvalidRequest(f"the sandbox's port must be from 1 to 65535, not {port[:20]!r}")
    return Target(sandbox_id[:100], int(port), path)


def named_target(request: Request) -> Target | None:
    """Return the target that a request's host or headers name, if they name one."""
    path: bytes = request.scope["raw_path"]
    if host := _HOST.match(request.headers.get("host", "").lower()):
        return replace(_checked_target(host[2], host[1], path), has_own_host=True)
    # Some SDKs send a sandbox's headers with the control plane's requests too.
    names_envd = request.headers.get("e2b-sandbox-port") == str(PORT)
    if names_envd and "x-api-key" in request.headers and _CONTROL_PATH.match(path):
        return None
    prefix = _PROXY_PREFIX.match(path)
    for id_header, port_header in _ID_AND_PORT_HEADERS:
        if sandbox_id := request.headers.get(id_header):
            rest = b"/" + path[prefix.end() :] if prefix else path
            return _checked_target(sandbox_id, request.headers.get(port_header, str(PORT)), rest)
    if prefix:
        raise InvalidRequest(f"/proxy needs the headers {' and '.join(_ID_AND_PORT_HEADERS[0])}")
    return None


def find_route(method: str, path: str) -> Route:
    """Return a route of envd's port, or raise Unsupported."""
    if (method, path) not in ROUTES:
        raise Unsupported(f"{method} {path}"[:200])
    return ROUTES[method, path]


def operation_name(method: str, target: Target) -> str:
    """Return the label under which the metrics count a request to a sandbox."""
    key = target.envd_route(method)
    if not key:
        return "port"
    return f"sandbox_{ROUTES[key].handle.__name__}" if key in ROUTES else "sandbox_other"


def refusal(error: Exception, target: Target) -> Response:
    """Render an error in the form that the target's protocol has for errors."""
    is_rpc = target.port == PORT and target.path.startswith((b"/process.", b"/filesystem."))
    return sandbox_error_response(error, target.sandbox_id, is_rpc=is_rpc)
