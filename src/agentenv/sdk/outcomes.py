"""How a rollout went: its commands' results, its grade, its transcript, and who is at fault."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, cast

import e2b
import httpx

from agentenv.client import Json, route
from agentenv.sdk.connection import AnySandbox, api_of
from agentenv.sdk.snapshots import AnySnapshot, id_of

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

# A live sandbox gives these for a missing file, a deleted user or directory, and the like.
_REFUSALS = e2b.NotFoundException, e2b.InvalidArgumentException
_FAULT_TAG = re.compile(r"fault: (workload|platform|unknown)\]")


@dataclass(frozen=True)
class Ending:
    """Why a sandbox ended. `fault` is None if nobody can tell whose it was."""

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
class Grade(RunResult):
    """How the command of `grade` ended, and what the rollout had changed."""

    # The included changes, for `git apply`. A file that would take it past 16 MiB is left out.
    patch: str
    patch_truncated: bool
    # The changed paths that were not carried over.
    ignored: tuple[str, ...]
    # The sandbox in which the command ran, whose transcript is kept.
    grader_id: str | None


def _result_of(found: Json) -> RunResult:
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
    with api_of(sandbox) as api:
        found = api.run(sandbox.sandbox_id, command, timeout, envVars=dict(envs or {}), **options)
    return _result_of(found)


def grade(
    sandbox: AnySandbox,
    start: AnySnapshot,
    command: str | Sequence[str],
    *,
    include: Sequence[str],
    files: Mapping[str, str | bytes | os.PathLike[str]] | None = None,
    timeout: float = 60,
    user: str | None = None,
    cwd: str | None = None,
    envs: Mapping[str, str] | None = None,
    max_output_bytes: int | None = None,
) -> Grade:
    """Run a command in a clean sandbox of `start` that has only some of a rollout's changes.

    `include` has patterns as in `.dockerignore`. `files`, such as hidden tests, are added whatever
    the rollout did: each is text, bytes, or a `Path` to read. Relative paths are in `cwd`. The
    command runs as in `run`, and an exception is never the workload's fault.
    """
    contents = {}
    for path, content in (files or {}).items():
        if isinstance(content, os.PathLike):
            content = Path(content).read_bytes()
        contents[path] = content.encode() if isinstance(content, str) else content
    options = {"user": user, "cwd": cwd, "maxOutputBytes": max_output_bytes, "start": id_of(start)}
    patterns = [include] if isinstance(include, str) else list(include)
    with api_of(sandbox) as api:
        found = api.grade(
            sandbox.sandbox_id,
            command,
            timeout,
            contents,
            include=patterns,
            envVars=dict(envs or {}),
            **options,
        )
    return Grade(
        **vars(_result_of(found)),
        patch=found["patch"],
        patch_truncated=found["patchTruncated"],
        ignored=tuple(found["ignored"]),
        grader_id=found["graderID"],
    )


def transcript(
    sandbox: AnySandbox | str, *, branch: bool = False, **connection: Any
) -> list[dict[str, Any]]:
    """List the steps of a sandbox or of its ID, after those of the sandboxes that it comes from.

    With `branch`, the steps that a rewind has undone are left out.
    """
    handle, sandbox_id = (
        (None, sandbox) if isinstance(sandbox, str) else (sandbox, sandbox.sandbox_id)
    )
    with api_of(handle, **connection) as api:
        return api.transcript(sandbox_id, branch=branch)


def ending(sandbox: AnySandbox) -> Ending | None:
    """Return why a sandbox ended, or None while it is running or paused."""
    with api_of(sandbox) as api:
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
    with api_of(sandbox) as api:
        if api.get(route("/sandboxes/{}/guest", sandbox.sandbox_id))["hung"]:
            return "workload"
        if not is_command:
            return None
        commands = api.get(route("/sandboxes/{}/commands", sandbox.sandbox_id))
    finished = [command for command in commands if command["endedAt"]]
    if not finished:
        return None
    return cast(Fault | None, max(finished, key=lambda command: command["endedAt"])["fault"])
