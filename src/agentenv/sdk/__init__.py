"""What E2B's SDK lacks, as functions of its `Sandbox` objects.

`agentenv.sdk.aio` has the same functions for `AsyncSandbox`. Both need `pip install e2b`, and raise
that package's exceptions.
"""

import contextlib
import functools
import re
import secrets
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol, TypeVar, cast

import e2b
import httpx

from agentenv.client import Api, ApiError, Json, error_message, route

S = TypeVar("S", bound=e2b.Sandbox)
AnySandbox = e2b.Sandbox | e2b.AsyncSandbox
Fault = Literal["workload", "platform"]
Reason = Literal[
    "killed",
    "expired",
    "guest_shutdown",
    "guest_panic",
    "out_of_memory",
    "vmm_crash",
    "storage_failure",
    "node_lost",
    "start_failure",
    "unknown",
]

_EXCEPTIONS: dict[int | str, type[Exception]] = {
    400: e2b.InvalidArgumentException,
    401: e2b.AuthenticationException,
    403: e2b.AuthenticationException,
    404: e2b.NotFoundException,
    429: e2b.RateLimitException,
}
# A live sandbox gives these for a missing file, a deleted user or directory, and the like.
_REFUSALS = e2b.NotFoundException, e2b.InvalidArgumentException
_FAULT_TAG = re.compile(r"fault: (workload|platform|unknown)\]")
_KILL_ATTEMPTS = 3


@dataclass(frozen=True)
class Ending:
    """Why a sandbox ended. `fault` is None only if the reason is unknown."""

    reason: Reason
    fault: Fault | None
    message: str
    ended_at: datetime


@dataclass(frozen=True)
class RunResult:
    """How a command of `run` ended, and what it printed."""

    # As a shell gives it. It is 124 after a timeout, and 125 if the command could not run or end.
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    # Whether a part of either stream is left out, or may be.
    truncated: bool
    # What the exit code does not say, such as that the guest ran out of memory or shut down.
    error: str | None
    # How long it took, and for how much of that the host held the sandbox up.
    seconds: float
    stalled_seconds: float


@dataclass(frozen=True)
class Snapshot:
    """A member of a tree of snapshots. A root has no `parent_id`."""

    snapshot_id: str
    names: tuple[str, ...]
    parent_id: str | None
    # The sandbox that it was taken from, and the template that its line began with.
    sandbox_id: str | None
    template_id: str | None
    created_at: datetime
    # The live sandboxes whose latest snapshot this is.
    sandboxes: tuple[str, ...]


@dataclass(frozen=True)
class Change:
    """A file that differs between two snapshots."""

    path: str
    change: Literal["added", "removed", "modified"]
    type: Literal["file", "directory", "symlink", "other"]
    size: int


class _HasSnapshotId(Protocol):
    @property
    def snapshot_id(self) -> str: ...


# An ID or a name, E2B's `SnapshotInfo`, or a member of the tree.
AnySnapshot = str | _HasSnapshotId


def _id_of(snapshot: AnySnapshot) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.snapshot_id


@functools.cache
def _tls_context() -> ssl.SSLContext:
    # Making one takes longer than a rewind does.
    return httpx.create_ssl_context()


class _SandboxApi(Api):
    """The API, reached with a sandbox's own URL, key, headers, proxy and timeout."""

    def __init__(self, http: httpx.Client, config: e2b.ConnectionConfig) -> None:
        self._http = http
        self._config = config

    def send(
        self, method: str, path: str, content: bytes | None = None, *, seconds: float = 0
    ) -> tuple[Json, str | None]:
        config = self._config
        headers = {"X-API-Key": config.api_key or "", "Content-Type": "application/json"}
        for name, value in config.headers.items():
            if not name.lower().startswith(("e2b-sandbox-", "x-access-token")):
                headers[name] = value
        url = config.api_url.rstrip("/") + path
        timeout = config.request_timeout and max(seconds, config.request_timeout)
        answer = self._http.request(method, url, content=content, headers=headers, timeout=timeout)
        if not answer.is_success:
            raise ApiError(answer.status_code, error_message(answer.content) or answer.text[:500])
        return answer.json() if answer.content else None, answer.headers.get("X-Next-Token")


@contextlib.contextmanager
def _api_of(sandbox: AnySandbox) -> Iterator[Api]:
    """Connect to the sandbox's server, and raise its errors as E2B's exceptions."""
    config = sandbox.connection_config
    try:
        with httpx.Client(verify=_tls_context(), proxy=config.proxy) as http:
            yield _SandboxApi(http, config)
    except ApiError as error:
        raise _EXCEPTIONS.get(error.code, e2b.SandboxException)(f"{error.code}: {error}") from None


def run(
    sandbox: AnySandbox,
    command: str | Sequence[str],
    *,
    timeout: float = 60,
    user: str | None = None,
    cwd: str | None = None,
    envs: Mapping[str, str] | None = None,
    max_output_bytes: int | None = None,
) -> RunResult:
    """Run a script, or a program with arguments, and return how it ended, whatever it did.

    The timeout counts only the time that the host let the sandbox run, so a crowded node gives the
    verdict of an idle one. No login profile is read. An exception is never the workload's fault.
    """
    options = {"user": user, "cwd": cwd, "maxOutputBytes": max_output_bytes}
    with _api_of(sandbox) as api:
        found = api.run(sandbox.sandbox_id, command, timeout, envVars=dict(envs or {}), **options)
    return RunResult(
        exit_code=found["exitCode"],
        stdout=found["stdout"],
        stderr=found["stderr"],
        timed_out=found["timedOut"],
        truncated=found["truncated"],
        error=found["error"],
        seconds=found["seconds"],
        stalled_seconds=found["stalledSeconds"],
    )


def rewind(sandbox: AnySandbox, snapshot: AnySnapshot, *, timeout: int | None = None) -> None:
    """Put a sandbox's files, memory and processes back as a snapshot has them. Its ID stays."""
    with _api_of(sandbox) as api:
        api.rewind(sandbox.sandbox_id, _id_of(snapshot), timeout)


def tree(sandbox: AnySandbox) -> list[Snapshot]:
    """List the snapshots that a sandbox took or comes from, and their relatives, oldest first."""
    with _api_of(sandbox) as api:
        return [
            Snapshot(
                snapshot_id=item["snapshotID"],
                names=tuple(item["names"]),
                parent_id=item["parentID"],
                sandbox_id=item["sandboxID"],
                template_id=item["templateID"],
                created_at=datetime.fromisoformat(item["createdAt"]),
                sandboxes=tuple(item["sandboxes"]),
            )
            for item in api.tree(sandbox.sandbox_id)
        ]


def prune(sandbox: AnySandbox, top: AnySnapshot, *, keep: Iterable[AnySnapshot] = ()) -> list[str]:
    """Delete a snapshot and its descendants, except `keep` and their ancestors. Return the IDs."""
    kept = [keep] if isinstance(keep, str) else list(map(_id_of, keep))
    with _api_of(sandbox) as api:
        return api.prune(_id_of(top), kept)


def diff(sandbox: AnySandbox, old: AnySnapshot, new: AnySnapshot, path: str = "/") -> list[Change]:
    """List the files under `path` that differ. The sandbox only says which server to ask."""
    with _api_of(sandbox) as api:
        found = api.diff(_id_of(old), _id_of(new), path)
    return [Change(item["path"], item["change"], item["type"], item["size"]) for item in found]


def ending(sandbox: AnySandbox) -> Ending | None:
    """Return why a sandbox ended, or None while it is running or paused."""
    with _api_of(sandbox) as api:
        found = api.find(route("/sandboxes/{}/ending", sandbox.sandbox_id), absent=[409])
    if found is None:
        return None
    ended_at = datetime.fromisoformat(found["endedAt"])
    return Ending(found["reason"], found["fault"], found["message"], ended_at)


def fault(sandbox: AnySandbox, error: BaseException) -> Fault | None:
    """Return who caused what a call on a sandbox just raised, or None if that is not known."""
    # This comes first, because the text of such an error is the workload's own.
    if isinstance(error, e2b.CommandExitException):
        return "workload"
    if ended := ending(sandbox):
        return ended.fault
    if isinstance(error, _REFUSALS):
        return "workload"
    if isinstance(error, e2b.AuthenticationException):
        return "workload" if "invalid username" in str(error) else None
    # The server's tag comes after any path that the text quotes.
    if tags := _FAULT_TAG.findall(str(error)):
        return None if tags[-1] == "unknown" else cast(Fault, tags[-1])
    if isinstance(error, e2b.TimeoutException | httpx.TimeoutException):
        return _fault_of_timeout(sandbox, is_command=isinstance(error, e2b.TimeoutException))
    return None


def _fault_of_timeout(sandbox: AnySandbox, *, is_command: bool) -> Fault | None:
    """Ask the server about a call that E2B's SDK gave up on before it could be told."""
    with _api_of(sandbox) as api:
        if api.get(route("/sandboxes/{}/guest", sandbox.sandbox_id))["hung"]:
            return "workload"
        if not is_command:
            return None
        commands = api.get(route("/sandboxes/{}/commands", sandbox.sandbox_id))
    finished = [command for command in commands if command["endedAt"]]
    if not finished:
        return None
    return cast(Fault | None, max(finished, key=lambda command: command["endedAt"])["fault"])


class ForkGroup:
    """The forks of one `rollouts` block, and their own forks, which inherit its metadata."""

    def __init__(self, parent: AnySandbox) -> None:
        self._parent = parent
        # Each group has a key of its own, so that groups can nest.
        self._metadata = {f"agentenv-group-{secrets.token_hex(8)}": "member"}

    def fork(self, count: int, timeout: int) -> list[str]:
        """Make all of `count` forks and return their IDs, or raise the first failure."""
        with _api_of(self._parent) as api:
            results = api.fork(self._parent.sandbox_id, count, timeout, self._metadata)
            if errors := [result["error"] for result in results if "error" in result]:
                raise ApiError(errors[0]["code"], errors[0]["message"])
        return [result["sandbox"]["sandboxID"] for result in results]

    def kill(self) -> None:
        """Kill members until none is left, trying again after a few failures."""
        failures = 0
        while True:
            try:
                if not self._kill_listed():
                    return
            except (httpx.TransportError, e2b.SandboxException):
                failures += 1
                if failures == _KILL_ATTEMPTS:
                    raise

    def _kill_listed(self) -> int:
        """Kill the present members and count them. One that fails does not save the others."""
        with _api_of(self._parent) as api:
            members = api.sandboxes(self._metadata)
            failure = None
            for member in members:
                try:
                    api.kill(member["sandboxID"])
                except ApiError as error:
                    if error.code != 404:
                        failure = error
            if failure:
                raise failure
        return len(members)


@contextlib.contextmanager
def rollouts(parent: S, count: int, *, timeout: int = 300) -> Iterator[list[S]]:
    """Yield all of `count` forks, or raise. At the block's end, kill them and their own forks."""
    group = ForkGroup(parent)
    options = parent.connection_config.get_api_params()

    def connect(sandbox_id: str) -> S:
        return cast(S, type(parent).connect(sandbox_id, timeout=timeout, **options))

    try:
        # Even after Ctrl-C, leaving the executor waits for the server, which is still forking.
        with ThreadPoolExecutor() as threads:
            ids = threads.submit(group.fork, count, timeout).result()
            members = list(threads.map(connect, ids))
        yield members
    finally:
        group.kill()
