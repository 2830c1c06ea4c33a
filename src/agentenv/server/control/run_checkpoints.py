"""The routes that take, list, restore and delete the checkpoints of whole runs."""

from typing import Annotated

from fastapi import APIRouter, Header
from pydantic import Field
from typing_extensions import TypedDict

from agentenv.runtime.records import State
from agentenv.server.control.dependencies import OPERATOR_ONLY, ThisNode
from agentenv.server.control.lists import parse_metadata
from agentenv.server.control.sandbox_requests import Name, Seconds
from agentenv.server.control.sandboxes import ListedSandbox, describe_sandbox
from agentenv.server.control.serialization import rfc3339
from agentenv.server.http.bodies import StrictBody, Text
from agentenv.training.run_checkpoints import RunCheckpoint, replaced_by

router = APIRouter()


class CheckpointRequest(StrictBody):
    """A request to snapshot every sandbox that has all of some metadata."""

    name: Name
    metadata: Annotated[dict[Text, Text], Field(min_length=1, max_length=100)]


class RestoreRequest(StrictBody):
    """A request to restore a run. Without `timeout`, a sandbox gets the time that it had left."""

    timeout: Seconds | None = None


class CheckpointMember(TypedDict):
    """A sandbox as it was when its run was checkpointed."""

    sandboxID: str
    state: State
    metadata: dict[str, str]


class CheckpointInfo(TypedDict):
    """A run's checkpoint, with the metadata that chose its sandboxes."""

    name: str
    createdAt: str
    metadata: dict[str, str]
    sandboxes: list[CheckpointMember]


class RestoredSandbox(ListedSandbox):
    """A new sandbox, with the ID that it had in the checkpoint."""

    replaces: str


def _describe(checkpoint: RunCheckpoint) -> CheckpointInfo:
    return {
        "name": checkpoint.name,
        "createdAt": rfc3339(checkpoint.created_at),
        "metadata": checkpoint.metadata,
        "sandboxes": [
            {"sandboxID": member.id, "state": member.state, "metadata": member.spec.metadata}
            for member in checkpoint.members
        ],
    }


@router.post("/run-checkpoints", status_code=201)
async def take(
    node: ThisNode, body: CheckpointRequest, key: Annotated[str, Header(alias="x-api-key")] = ""
) -> CheckpointInfo:
    """Snapshot a run's sandboxes, and answer once the repository has all. A failure leaves none."""
    return _describe(await node.run_checkpoints.take(body.name, body.metadata, key))


@router.get("/run-checkpoints")
async def list_checkpoints(node: ThisNode, metadata: str = "") -> list[CheckpointInfo]:
    """List the checkpoints that were taken by all of some metadata, oldest first."""
    return list(map(_describe, await node.run_checkpoints.listed(parse_metadata(metadata))))


@router.post("/run-checkpoints/{name}/restore", status_code=201)
async def restore(
    node: ThisNode, name: Name, body: RestoreRequest | None = None
) -> list[RestoredSandbox]:
    """Replace all of a run's sandboxes by new ones from a checkpoint, or change nothing."""
    restored = await node.run_checkpoints.restore(name, body.timeout if body else None)
    return [{**describe_sandbox(new), "replaces": old_id} for old_id, new in restored.items()]


@router.delete("/run-checkpoints/{name}", status_code=204)
async def delete(node: ThisNode, name: Name) -> None:
    """Delete a checkpoint. Sandboxes that were restored from it stay."""
    await node.run_checkpoints.delete(name)


@router.delete(
    "/run-checkpoints/{name}/replaced/{sandbox_id}", status_code=204, dependencies=OPERATOR_ONLY
)
async def end_replaced(node: ThisNode, name: Name, sandbox_id: str) -> None:
    """End a sandbox for the node that has restored its run."""
    await node.sandboxes.kill(sandbox_id, replaced_by(name))
