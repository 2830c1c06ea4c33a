"""The route that runs a command to its end, under a timeout that is fair on a crowded node."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from agentenv.runtime import fair_commands
from agentenv.runtime.fair_commands import FairCommand, RunResult
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.sandbox_requests import MAX_TIMEOUT_SECONDS
from agentenv.server.http.bodies import Environment, StrictBody, Text
from agentenv.server.http.connection import wait_for_disconnect
from agentenv.tasks import cancel

router = APIRouter()

_MAX_OUTPUT_BYTES = 64 << 20


class RunRequest(StrictBody):
    """A request to run a script in a shell that reads no profile, or a program and arguments."""

    command: Text | Annotated[list[Text], Field(min_length=1)]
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


@router.post("/sandboxes/{sandbox_id}/run")
async def run(node: ThisNode, request: Request, sandbox_id: str, body: RunRequest) -> RunInfo:
    """Run a command, and answer when it has ended. If the client hangs up, it is killed."""
    running = asyncio.create_task(fair_commands.run(node.sandboxes, sandbox_id, body.as_command()))
    hanging_up = asyncio.create_task(wait_for_disconnect(request.receive))
    try:
        await asyncio.wait([running, hanging_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(running, hanging_up)
    if running.cancelled():
        raise ClientDisconnect
    return describe_result(running.result())
