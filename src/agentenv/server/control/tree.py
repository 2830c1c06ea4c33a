"""The tree of snapshots: listing it, pruning it, and reading and comparing its members' files."""

import contextlib
import posixpath
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, Field
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from agentenv.errors import AenvError, NotFound, NotRunning
from agentenv.runtime import endings
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.serialization import raw_body, rfc3339
from agentenv.server.control.template_requests import Name
from agentenv.server.http.bodies import StrictBody, Text
from agentenv.server.http.connection import abandon, transport_of
from agentenv.server.node import Node
from agentenv.storage.snapshots import tree
from agentenv.storage.snapshots.tree import Branch
from agentenv.tasks import log_failure

router = APIRouter()

_TAR = "application/x-tar"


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
    metadata: dict[str, str]


class Pruned(TypedDict):
    """The snapshots that were deleted, or in a dry run would be."""

    deleted: list[str]


class ChangedPath(TypedDict):
    """A file that differs between two snapshots."""

    path: str
    change: Literal["added", "removed", "modified"]
    type: str
    size: int


class Patch(TypedDict):
    """A patch, and the guest's directory that its paths are relative to."""

    patch: str
    directory: str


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
        "metadata": first.metadata,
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
        raise NotFound(
            f"there is no sandbox or snapshot {subject[:200]!r};"
            " `aenv ls` and `aenv snapshot ls` list them"
        ) from None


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


def _normal_path(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise ValueError("must be absolute, as in /home/user")
    return posixpath.normpath(path).replace("//", "/")


Old = Annotated[str, Query(alias="from")]
New = Annotated[str, Query(alias="to")]
Top = Annotated[str, Query(max_length=4095), AfterValidator(_normal_path)]


@router.get("/snapshot-diff")
async def diff(node: ThisNode, old: Old, new: New, path: Top = "/") -> list[ChangedPath]:
    """List the files under a path that differ between two snapshots or sandboxes."""
    return [
        {"path": changed, "change": change, "type": kind, "size": size}
        for changed, change, kind, size in await node.disks.differences(old, new, path)
    ]


@router.get("/snapshot-patch")
async def patch(node: ThisNode, old: Old, new: New, path: Top = "/") -> Patch:
    """Give the same differences as a patch for `git apply`."""
    text, directory = await node.disks.patch(old, new, path)
    return {"patch": text, "directory": directory}


@router.get("/snapshot-files", response_class=Response, responses={200: raw_body(_TAR)})
async def download(node: ThisNode, source: Old, path: Text, user: Text | None = None) -> Response:
    """Stream a file or a directory of a snapshot or a sandbox as a tar archive, named "." in it."""
    chunks = node.disks.archive(source, path, user)
    # Most errors come before the first chunk, while there can still be a status.
    return _Archive(await anext(chunks), chunks)


class _Archive(Response):
    """A stream that breaks its connection if it fails, so that it never looks whole."""

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes]) -> None:
        super().__init__()
        self._first, self._rest = first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._rest):
            headers = [(b"content-type", _TAR.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            chunk = self._first
            try:
                while chunk and not transport_of(scope).is_closing():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    chunk = await anext(self._rest, b"")
            except AenvError as error:
                log_failure("a download from a snapshot", error)
                abandon(scope)
                return
        await send({"type": "http.response.body"})
