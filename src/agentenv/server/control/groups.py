"""The routes for groups of sandboxes, which share a network and are saved at one instant."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from typing_extensions import TypedDict

from agentenv.errors import AenvError, InvalidRequest, Unsupported
from agentenv.runtime.records import Sandbox
from agentenv.server.control import sandbox_requests as bodies
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.sandbox_requests import Name, Seconds
from agentenv.server.control.sandboxes import ListedSandbox, describe_sandbox
from agentenv.server.control.snapshots import ListedSnapshot, describe_snapshot, snapshot_options
from agentenv.server.http.bodies import StrictBody, Text
from agentenv.server.http.errors import ErrorBody, error_body
from agentenv.training.groups import place_of

router = APIRouter(prefix="/groups")


class GroupStartRequest(StrictBody):
    """A request to start a new group from a group's snapshot."""

    name: Name
    snapshot_id: Annotated[Text, Field(alias="snapshotID")]
    timeout: Seconds = 300


class GroupResumeRequest(StrictBody):
    """The seconds that each member is to have left at least."""

    timeout: Seconds = 300


class GroupSnapshotRequest(bodies.SnapshotRequest):
    """A request to snapshot a group. Without `shareVolumes`, one that has a volume is refused."""

    share_volumes: bool = False


class GroupForkRequest(bodies.ForkRequest):
    """A request to start copies of a group. Without `shareVolumes`, a volume is refused."""

    timeout: Seconds = 300
    share_volumes: bool = False


class GroupInfo(TypedDict):
    """A group, with its members by name. It is not `whole` after a rewind that failed halfway."""

    name: str
    closed: bool
    whole: bool
    members: dict[str, ListedSandbox]


class GroupSnapshot(TypedDict):
    """A group's snapshot, with each member's own."""

    snapshotID: str
    members: list[ListedSnapshot]


class ForkedGroup(TypedDict, total=False):
    """One copy of a group, or the reason why it did not start."""

    group: GroupInfo
    error: ErrorBody


def _describe(members: Sequence[Sandbox]) -> GroupInfo:
    places = list(map(place_of, members))
    return {
        "name": places[0].group,
        "closed": all(place.is_closed for place in places),
        "whole": len({place.epoch for place in places}) == 1,
        "members": {place_of(member).name: describe_sandbox(member) for member in members},
    }


@router.get("")
async def list_groups(node: ThisNode) -> list[GroupInfo]:
    """List the caller's own groups, by name."""
    groups = defaultdict(list)
    for member in await node.groups.find(""):
        groups[place_of(member).group].append(member)
    return [_describe(groups[name]) for name in sorted(groups)]


@router.get("/{name}")
async def describe_group(node: ThisNode, name: Name) -> GroupInfo:
    """Describe a group."""
    return _describe(await node.groups.members(name))


@router.post("", status_code=201)
async def start_group(node: ThisNode, body: GroupStartRequest) -> GroupInfo:
    """Start a new group from a group's snapshot, whole or not at all."""
    await node.groups.start(body.name, body.snapshot_id, body.timeout)
    return await describe_group(node, body.name)


@router.delete("/{name}", status_code=204)
async def kill_group(node: ThisNode, name: Name) -> None:
    """End every member of a group."""
    await node.groups.kill(name)


@router.post("/{name}/close", status_code=204)
async def close_group(node: ThisNode, name: Name) -> None:
    """Close a group to the outside. Its members, also later ones, then reach only each other."""
    await node.groups.shut(name)


@router.post("/{name}/pause", status_code=204)
async def pause_group(node: ThisNode, name: Name) -> None:
    """Pause all members at one instant."""
    await node.groups.pause(name)


@router.post("/{name}/resume")
async def resume_group(
    node: ThisNode, name: Name, body: GroupResumeRequest | None = None
) -> GroupInfo:
    """Resume the paused members, and lengthen the timeouts of the others."""
    await node.groups.resume(name, (body or GroupResumeRequest()).timeout)
    return await describe_group(node, name)


@router.post("/{name}/snapshots", status_code=201)
async def snapshot_group(
    node: ThisNode, name: Name, body: GroupSnapshotRequest | None = None
) -> GroupSnapshot:
    """Snapshot all members at one instant. Each member's own is `snapshotID:member`."""
    body = body or GroupSnapshotRequest()
    if not body.memory:
        raise Unsupported("a group's snapshot without memory")
    if ":" in (body.name or ""):
        raise InvalidRequest("a group's snapshot has a tag for each member; leave out the tag")
    options = snapshot_options(node, body)
    taken = await node.groups.snapshot(name, options, shares_volumes=body.share_volumes)
    return {
        "snapshotID": taken[0].handle.name or "",
        "members": list(map(describe_snapshot, taken)),
    }


@router.post("/{name}/fork", status_code=201)
async def fork_group(
    node: ThisNode, name: Name, body: GroupForkRequest | None = None
) -> list[ForkedGroup]:
    """Start copies of a group as it is at one instant. Each starts whole, or fails by itself."""
    body = body or GroupForkRequest()
    copies = await node.groups.fork(
        name, body.children(), body.timeout, shares_volumes=body.share_volumes
    )
    return [
        {"error": error_body(copy)} if isinstance(copy, AenvError) else {"group": _describe(copy)}
        for copy in copies
    ]


@router.post("/{name}/rewind")
async def rewind_group(node: ThisNode, name: Name, body: bodies.RewindRequest) -> GroupInfo:
    """Make a group what a group's snapshot has. Its members keep their IDs."""
    await node.groups.rewind(name, body.snapshot_id, body.timeout)
    return await describe_group(node, name)
