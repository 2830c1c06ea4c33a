"""Which sandbox and port a request is for, if any."""

import re
from dataclasses import dataclass

from starlette.requests import Request

from agentenv.errors import InvalidRequest
from agentenv.runtime.guest.protocol import PORT

_HOST = re.compile(r"(\d{1,5})-([0-9a-f]{20})\.")
_HEADERS = (
    ("x-agentenv-sandbox-id", "x-agentenv-target-port"),
    ("e2b-sandbox-id", "e2b-sandbox-port"),
)
_CONTROL = re.compile(rb"(/v\d)?/(sandboxes|snapshots|templates|volumes)")
_PREFIX = re.compile(rb"/proxy(/|$)")


@dataclass(frozen=True)
class Target:
    sandbox_id: str
    port: int
    # As it came, less the prefix /proxy.
    path: bytes


def _target(sandbox_id: str, port: str, path: bytes) -> Target:
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InvalidRequest(f"the sandbox's port must be from 1 to 65535, not {port[:20]!r}")
    return Target(sandbox_id[:100], int(port), path)


def target_of(request: Request) -> Target | None:
    path: bytes = request.scope["raw_path"]
    if named := _HOST.match(request.headers.get("host", "").lower()):
        return _target(named[2], named[1], path)
    # Some SDKs send a sandbox's headers with the control plane's requests too.
    is_envds = request.headers.get("e2b-sandbox-port") == str(PORT)
    if is_envds and "x-api-key" in request.headers and _CONTROL.match(path):
        return None
    prefix = _PREFIX.match(path)
    for identity, port in _HEADERS:
        if sandbox_id := request.headers.get(identity):
            rest = b"/" + path[prefix.end() :] if prefix else path
            return _target(sandbox_id, request.headers.get(port, str(PORT)), rest)
    if prefix:
        raise InvalidRequest(f"/proxy needs the headers {' and '.join(_HEADERS[0])}")
    return None
