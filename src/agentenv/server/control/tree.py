"""The tree of snapshots: listing it, pruning it, and comparing two of its members."""

import contextlib
import posixpath
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from typing_extensions import TypedDict

from agentenv.errors import NotFound, NotRunning
from agentenv.runtime import endings
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.serialization import rfc3339
from agentenv.server.control.template_requests import Name
from agentenv.server.http.bodies import StrictBody
from agentenv.server.node import Node
from agentenv.storage.snapshots import tree
from agentenv.storage.snapshots.tree import Branch

router = APIRouter()


class PruneRequest(StrictBody):
    """A request to delete a snapshot and its descendants, but for those in `keep`."""

    snapshot_id: Annotated[Name, Field(alias="snapshotID")]
    keep: list[Name] = Field(default_factory=list, max_length=tree.MAX_LISTED)
    dry_run: bool = False


class BranchInfo(TypedDict):
    """A snapshot in the tree, with the live `sandboxes` whose nearest ancestor it is."""

    snapshotID: str
    names: list[str]
    parentID: str | None
    sandboxID: str | None
    templateID: str | None
    createdAt: str
    sandboxes: list[str]


class Pruned(TypedDict):
    """The snapshots that were deleted, or in a dry run would be."""

    deleted: list[str]


class ChangedPath(TypedDict):
    """A file that differs between two snapshots."""

    path: str
    change: Literal["added", "removed", "modified"]
    type: str
    size: int


def describe_branch(branch: Branch) -> BranchInfo:
    """Describe a snapshot in the tree."""
    first = branch.handle
    return {
        "snapshotID": first.reference,
        "names": branch.names,
        "parentID": branch.parent.handle.reference if branch.parent else None,
        "sandboxID": first.sandbox_id,
        "templateID": branch.template_id,
        "createdAt": rfc3339(first.created_at),
        "sandboxes": branch.sandbox_ids,
    }


async def _tree_around(node: Node, subject: str) -> list[Branch]:
    """Return the part of the tree that a sandbox or a snapshot belongs to."""
    run = node.store.database.run
    with contextlib.suppress(NotRunning):
        head = (await node.sandboxes.get(subject)).binding.head
        return await run(tree.around, head, subject)
    # A sandbox's snapshots outlast it, and even the record of its end.
    found = await run(tree.around, None, subject)
    ended = await run(endings.find, subject)
    if found or ended:
        return found
    try:
        named = await node.runtime.repository_sync.names.resolve(subject)
        return await run(tree.around, named.snapshot_id)
    except NotFound:
        raise NotFound(f"there is no sandbox or snapshot {subject[:200]!r}") from None


@router.get("/snapshot-tree")
async def list_tree(node: ThisNode, of: str = "") -> list[BranchInfo]:
    """List the tree of all snapshots, or the part around one sandbox or snapshot."""
    branches = await _tree_around(node, of) if of else await node.store.database.run(tree.whole)
    return list(map(describe_branch, branches))


@router.post("/snapshot-tree/prune")
async def prune_tree(node: ThisNode, body: PruneRequest) -> Pruned:
    """Delete a snapshot and its descendants, but for those that are to be kept."""
    run, sync = node.store.database.run, node.runtime.repository_sync
    await sync.names.resolve(body.snapshot_id)
    deleted = await run(tree.prune, body.snapshot_id, body.keep, dry_run=body.dry_run)
    node.store.schedule_collection()
    for template_id in {named.template_id for named in deleted}:
        await sync.publish_tags(template_id)
    return {"deleted": tree.handles_among(deleted)}


@router.get("/snapshot-diff")
async def diff(
    node: ThisNode,
    old: Annotated[str, Query(alias="from")],
    new: Annotated[str, Query(alias="to")],
    path: Annotated[str, Query(pattern="^/[^\0]*$", max_length=4095)] = "/",
) -> list[ChangedPath]:
    """List the files under a path that differ between two snapshots."""
    with contextlib.ExitStack() as refs:
        before, _ = await node.templates.hold(old, refs)
        after, _ = await node.templates.hold(new, refs)
        found = await node.differences.between(before, after, posixpath.normpath(path))
    return [
        {"path": changed, "change": change, "type": kind, "size": size}
        for changed, change, kind, size in found
    ]
