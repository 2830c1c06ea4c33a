"""The routes that run a command under a fair timeout: in a sandbox, or to grade one."""

import asyncio
from collections.abc import Coroutine
from typing import Annotated, Any, TypeVar

from e2b_dockerfile_utils import PatternMatcher
from fastapi import APIRouter, Request
from pydantic import Base64Bytes, Field, field_validator
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from agentenv.config.validation import explained
from agentenv.runtime import fair_commands
from agentenv.runtime.fair_commands import FairCommand, RunResult
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.sandbox_requests import MAX_TIMEOUT_SECONDS
from agentenv.server.http.bodies import Environment, StrictBody, Text
from agentenv.server.http.connection import wait_for_disconnect
from agentenv.tasks import cancel
from agentenv.training.grading import GradeRequest

router = APIRouter()

T = TypeVar("T")
GuestPath = Annotated[Text, Field(min_length=1, max_length=4000)]

_MAX_OUTPUT_BYTES = 64 << 20


class RunRequest(StrictBody):
    """A request to run a script in a shell that reads no profile, or a program and arguments."""

    command: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)],
        explained('must be a script, as in "ls -l", or a list of strings, as in ["ls", "-l"]'),
    ]
    timeout: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_SECONDS)] = 60
    user: Text | None = None
    cwd: Text | None = None
    env_vars: Environment | None = None
    max_output_bytes: Annotated[int, Field(ge=0, le=_MAX_OUTPUT_BYTES)] = 1 << 20

    def as_command(self) -> FairCommand:
        """Return the command as the runtime takes it."""
        given = self.command
        arguments = ["/bin/bash", "-c", given] if isinstance(given, str) else given
        variables = self.env_vars or {}
        return FairCommand(
            arguments, self.timeout, self.max_output_bytes, variables, self.user, self.cwd
        )


class RunInfo(TypedDict):
    """How a command ended, and what it printed."""

    exitCode: int
    stdout: str
    stderr: str
    timedOut: bool
    truncated: bool
    error: str | None
    seconds: float
    stalledSeconds: float


def describe_result(result: RunResult) -> RunInfo:
    """Describe how a command ended."""
    return {
        "exitCode": result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "timedOut": result.timed_out,
        "truncated": result.truncated,
        "error": result.error,
        "seconds": round(result.seconds, 3),
        "stalledSeconds": round(result.stalled_seconds, 3),
    }


class EncodedFile(StrictBody):
    """The content of a file that is not text."""

    base64: Annotated[Base64Bytes, Field(strict=False)]


FileContent = Annotated[
    str | EncodedFile,
    explained('must be text, or valid base64 in an object, as in {"base64": "aGk="}'),
]


class GradeBody(RunRequest):
    """A request to run a command in a sandbox of `start` that has some of a rollout's changes."""

    start: Text
    include: Annotated[list[GuestPath], Field(min_length=1, max_length=1000)]
    files: Annotated[dict[GuestPath, FileContent], Field(max_length=10_000)] | None = None

    @field_validator("include")
    @classmethod
    def _check_patterns(cls, patterns: list[str]) -> list[str]:
        PatternMatcher(patterns)
        if all(pattern.startswith("!") for pattern in patterns):
            raise ValueError(
                "every pattern begins with '!', so nothing is included; add one such as src"
            )
        return patterns

    def as_request(self) -> GradeRequest:
        """Return the request as the grading takes it."""
        contents = {
            path: content.encode() if isinstance(content, str) else content.base64
            for path, content in (self.files or {}).items()
        }
        return GradeRequest(self.start, self.as_command(), self.include, contents)


class GradeInfo(RunInfo):
    """How the command ended, the changes that it saw, and the changed paths that it did not."""

    patch: str
    patchTruncated: bool
    ignored: list[str]
    graderID: str | None


async def _while_client_waits(request: Request, work: Coroutine[Any, Any, T]) -> T:
    working = asyncio.create_task(work)
    hanging_up = asyncio.create_task(wait_for_disconnect(request.receive))
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(working, hanging_up)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


@router.post("/sandboxes/{sandbox_id}/run")
async def run(node: ThisNode, request: Request, sandbox_id: str, body: RunRequest) -> RunInfo:
    """Run a command, and answer when it has ended. If the client hangs up, it is killed."""
    running = fair_commands.run(node.sandboxes, sandbox_id, body.as_command())
    return describe_result(await _while_client_waits(request, running))


@router.post("/sandboxes/{sandbox_id}/grade")
async def grade(node: ThisNode, request: Request, sandbox_id: str, body: GradeBody) -> GradeInfo:
    """Run a command in a clean sandbox that has only the included changes of this one."""
    found = await _while_client_waits(request, node.grading.grade(sandbox_id, body.as_request()))
    return {
        **describe_result(found.result),
        "patch": found.changes.patch,
        "patchTruncated": found.changes.is_patch_cut,
        "ignored": found.changes.ignored,
        "graderID": found.grader_id,
    }
