"""The routes that give a sandbox's transcript, and what that says of its origin."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Query
from pydantic import AwareDatetime
from typing_extensions import TypedDict

from agentenv.errors import InvalidRequest
from agentenv.runtime.endings import Fault, Reason
from agentenv.runtime.telemetry import origins, transcript
from agentenv.runtime.telemetry.transcript import Kind, Step
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.serialization import (
    Repeated,
    microseconds_of,
    optional_rfc3339,
    rfc3339,
    split_commas,
)
from agentenv.server.node import Node

router = APIRouter()

_MAX_ORIGINS = 200

Until = Annotated[AwareDatetime | None, Query()]


class _Facts(TypedDict, total=False):
    # Of a command. It has no status unless a client waited for its end.
    pid: int
    command: list[str]
    user: str
    status: Literal["exited", "signalled", "timed_out"]
    exitCode: int | None
    endedAt: str | None
    stalledSeconds: float
    stdout: str
    stderr: str
    # Of a file's write, removal or move, and of a connection.
    path: str
    size: int
    destination: str
    outcome: Literal["refused", "failed"]
    count: int
    # Of a fork, a restore, a grade and an end.
    parentID: str
    checkpoint: str
    graderID: str
    reason: Reason
    fault: Fault | None
    message: str


class StepInfo(_Facts):
    """One step of a transcript. `snapshotID` is the latest that it had taken or come from."""

    kind: Kind
    time: str
    sandboxID: str
    snapshotID: str | None


class StoredStep(TypedDict):
    """A step as one node has it. `time` is in Unix microseconds."""

    kind: Kind
    time: int
    facts: dict[str, Any]


class OriginInfo(TypedDict):
    """Where a sandbox's state comes from, and the exit code of its last grade.

    `snapshotID` is the latest that it, or the sandbox that it was forked from, had taken or come
    from. `parentID` is that sandbox, unless this one has been rewound or snapshotted since.
    """

    sandboxID: str
    snapshotID: str | None
    parentID: str | None
    gradeExitCode: int | None
    updatedAt: str


def ids_for_origins(values: list[str] | None) -> list[str]:
    """Parse the IDs that `/sandbox-origins` is asked about."""
    ids = split_commas(values)
    if len(ids) > _MAX_ORIGINS:
        raise InvalidRequest(f"sandbox_ids has {len(ids)} IDs; ask for {_MAX_ORIGINS} at a time")
    return ids


async def describe_transcript(
    read_steps: Callable[[str], Awaitable[list[Step]]], sandbox_id: str, branch: bool, until: Until
) -> list[StepInfo]:
    """Describe a sandbox's steps, after those of the sandboxes that it comes from."""
    end = microseconds_of(until) if until else None
    steps = await transcript.assemble(read_steps, sandbox_id, until=end, only_branch=branch)
    described, snapshot_id = [], None
    for subject, step in steps:
        snapshot_id = step.facts.get("snapshotID", snapshot_id)
        info = {"kind": step.kind, "time": rfc3339(step.time), "sandboxID": subject, **step.facts}
        info["snapshotID"] = snapshot_id
        info.pop("source", None)
        if step.kind == "command":
            info["endedAt"] = optional_rfc3339(info.pop("ended", None))
        described.append(cast(StepInfo, info))
    return described


async def _read_steps(node: Node, sandbox_id: str) -> list[Step]:
    if instance := node.sandboxes.find_instance(sandbox_id):
        await instance.observer.record()
    return await node.runtime.recorder.read(sandbox_id)


@router.get("/sandboxes/{sandbox_id}/transcript")
async def read_transcript(
    node: ThisNode, sandbox_id: str, branch: bool = False, until: Until = None
) -> list[StepInfo]:
    """List what a sandbox has done, also after its end. `branch` leaves out what was rewound."""
    if not await node.runtime.recorder.read(sandbox_id, limit=1):
        # This raises if there never was such a sandbox.
        await node.sandboxes.ending_of(sandbox_id)
    return await describe_transcript(
        lambda subject: _read_steps(node, subject), sandbox_id, branch, until
    )


@router.get("/sandboxes/{sandbox_id}/steps")
async def read_own_steps(node: ThisNode, sandbox_id: str) -> list[StoredStep]:
    """Give a gateway the part of a sandbox's transcript that this node has, if any."""
    steps = await _read_steps(node, sandbox_id)
    return [{"kind": step.kind, "time": step.time, "facts": step.facts} for step in steps]


@router.get("/sandbox-origins")
async def list_origins(node: ThisNode, sandbox_ids: Repeated = None) -> list[OriginInfo]:
    """Place the caller's own sandboxes, live or ended, in the tree of snapshots and forks."""
    await node.runtime.recorder.flush()
    found = await node.store.database.run(origins.find, ids_for_origins(sandbox_ids))
    return [
        {
            "sandboxID": sandbox_id,
            "snapshotID": origin.snapshot_id,
            "parentID": origin.parent_id,
            "gradeExitCode": origin.grade_exit_code,
            "updatedAt": rfc3339(origin.time),
        }
        for sandbox_id, origin in found.items()
    ]
