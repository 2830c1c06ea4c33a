"""Each operation as a series of requests, which the sync and the async functions only carry."""

import functools
import secrets
import ssl
from collections.abc import Generator, Iterable
from datetime import datetime
from typing import Any, Protocol, TypeAlias, TypeVar

import httpx
from e2b import (
    AuthenticationException,
    CommandExitException,
    ConnectionConfig,
    InvalidArgumentException,
    NotFoundException,
    RateLimitException,
    SandboxException,
    TimeoutException,
)

from agentenv.sdk.results import Change, Ending, Fault, Snapshot

T = TypeVar("T")
# It is sent each request's response, or thrown its failure.
Steps: TypeAlias = Generator[httpx.Request, httpx.Response, T]

GROUP = "agentenv-group"
_EXCEPTIONS: dict[int, type[Exception]] = {
    400: InvalidArgumentException,
    401: AuthenticationException,
    403: AuthenticationException,
    404: NotFoundException,
    429: RateLimitException,
}
# Longer than the server takes to give up on a fork or a diff.
_LONG_SECONDS = 900
_KILL_ATTEMPTS = 3


class AnySandbox(Protocol):
    @property
    def sandbox_id(self) -> str: ...

    @property
    def connection_config(self) -> ConnectionConfig: ...


class HasSnapshotId(Protocol):
    @property
    def snapshot_id(self) -> str: ...


# An ID or a name, E2B's `SnapshotInfo`, or a member of the tree.
AnySnapshot: TypeAlias = str | HasSnapshotId


def _id_of(snapshot: AnySnapshot) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.snapshot_id


@functools.cache
def _trust() -> ssl.SSLContext:
    """Making one takes longer than a rewind does."""
    return httpx.create_ssl_context()


def client_options(sandbox: AnySandbox) -> dict[str, Any]:
    return {"verify": _trust(), "proxy": sandbox.connection_config.proxy}


def _request(
    sandbox: AnySandbox, method: str, path: str, *, is_long: bool = False, **content: Any
) -> httpx.Request:
    config = sandbox.connection_config
    limit = httpx.Timeout(_LONG_SECONDS if is_long else config.request_timeout)
    headers = {"X-API-Key": config.api_key or ""} | {
        name: value
        for name, value in config.headers.items()
        if not name.lower().startswith(("e2b-sandbox-", "x-access-token"))
    }
    url, extensions = config.api_url.rstrip("/") + path, {"timeout": limit.as_dict()}
    return httpx.Request(method, url, headers=headers, extensions=extensions, **content)


def _refusal(status: int, message: str) -> Exception:
    return _EXCEPTIONS.get(status, SandboxException)(f"{status}: {message}")


def _result(response: httpx.Response) -> Any:
    if response.is_success:
        return response.json() if response.content else None
    try:
        message = response.json()["message"]
    except (ValueError, KeyError, TypeError):
        message = response.text[:500]
    raise _refusal(response.status_code, message)


def rewind(sandbox: AnySandbox, snapshot: AnySnapshot, timeout: int | None) -> Steps[None]:
    body = {"snapshotID": _id_of(snapshot), "timeout": timeout}
    _result((yield _request(sandbox, "POST", f"/sandboxes/{sandbox.sandbox_id}/rewind", json=body)))


def tree(sandbox: AnySandbox) -> Steps[list[Snapshot]]:
    response = yield _request(sandbox, "GET", "/snapshot-tree", params={"of": sandbox.sandbox_id})
    return [
        Snapshot(
            snapshot_id=each["snapshotID"],
            names=tuple(each["names"]),
            parent_id=each["parentID"],
            sandbox_id=each["sandboxID"],
            template_id=each["templateID"],
            created_at=datetime.fromisoformat(each["createdAt"]),
            sandboxes=tuple(each["sandboxes"]),
        )
        for each in _result(response)
    ]


def prune(sandbox: AnySandbox, top: AnySnapshot, keep: Iterable[AnySnapshot]) -> Steps[list[str]]:
    kept = [keep] if isinstance(keep, str) else list(map(_id_of, keep))
    body = {"snapshotID": _id_of(top), "keep": kept}
    response = yield _request(sandbox, "POST", "/snapshot-tree/prune", json=body)
    return list(_result(response)["deleted"])


def diff(sandbox: AnySandbox, old: AnySnapshot, new: AnySnapshot, path: str) -> Steps[list[Change]]:
    query = {"from": _id_of(old), "to": _id_of(new), "path": path}
    response = yield _request(sandbox, "GET", "/snapshot-diff", is_long=True, params=query)
    return [Change(c["path"], c["change"], c["type"], c["size"]) for c in _result(response)]


def ending(sandbox: AnySandbox) -> Steps[Ending | None]:
    response = yield _request(sandbox, "GET", f"/sandboxes/{sandbox.sandbox_id}/ending")
    if response.status_code == httpx.codes.CONFLICT:
        return None
    found = _result(response)
    time = datetime.fromisoformat(found["endedAt"])
    return Ending(found["reason"], found["fault"], found["message"], time)


def fault(sandbox: AnySandbox, error: BaseException) -> Steps[Fault | None]:
    # First, since its text is the workload's own.
    if isinstance(error, CommandExitException):
        return "workload"
    if ended := (yield from ending(sandbox)):
        return ended.fault
    if not isinstance(error, TimeoutException):
        return None
    if "[fault: platform]" in str(error):
        return "platform"
    # The SDK may have given up before the server could tell it.
    response = yield _request(sandbox, "GET", f"/sandboxes/{sandbox.sandbox_id}/commands")
    finished = [each for each in _result(response) if each["endedAt"]]
    verdict: Fault | None = max(finished, key=lambda c: c["endedAt"])["fault"] if finished else None
    return verdict


def new_group() -> dict[str, str]:
    """Metadata, which forks of forks inherit. Each group has its own key, so that they nest."""
    return {f"{GROUP}-{secrets.token_hex(8)}": "member"}


def fork(parent: AnySandbox, count: int, timeout: int, group: dict[str, str]) -> Steps[list[str]]:
    path, body = f"/sandboxes/{parent.sandbox_id}/fork", {"count": count, "timeout": timeout}
    response = yield _request(parent, "POST", path, is_long=True, json=body | {"metadata": group})
    results = _result(response)
    for failure in (each["error"] for each in results if "error" in each):
        raise _refusal(failure["code"], failure["message"])
    return [each["sandbox"]["sandboxID"] for each in results]


def _kill_page(parent: AnySandbox, group: dict[str, str]) -> Steps[bool]:
    """Whether there were any. One that cannot be killed does not save the others."""
    query, refused = {"metadata": str(httpx.QueryParams(group))}, None
    members = _result((yield _request(parent, "GET", "/v2/sandboxes", params=query)))
    for member in members:
        response = yield _request(parent, "DELETE", f"/sandboxes/{member['sandboxID']}")
        if response.is_error and response.status_code != httpx.codes.NOT_FOUND:
            refused = response
    if refused:
        _result(refused)
    return bool(members)


def kill_group(parent: AnySandbox, group: dict[str, str]) -> Steps[None]:
    failures = 0
    while True:
        try:
            if not (yield from _kill_page(parent, group)):
                return
        except (httpx.TransportError, SandboxException):
            if (failures := failures + 1) == _KILL_ATTEMPTS:
                raise
