"""The tree of snapshots: listing it, pruning it, and comparing two of its members."""

import contextlib
import posixpath
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field
from starlette.responses import JSONResponse

from agentenv.errors import NotFound, NotRunning
from agentenv.runtime import endings
from agentenv.server.control.serialization import rfc3339
from agentenv.server.control.template_requests import Name
from agentenv.server.http.bodies import StrictBody
from agentenv.server.node import Node
from agentenv.storage.snapshots import tree
from agentenv.storage.snapshots.tree import Branch


class PruneRequest(StrictBody):
    snapshot_id: Annotated[Name, Field(alias="snapshotID")]
    keep: list[Name] = Field(default_factory=list, max_length=tree.MAX_LISTED)
    dry_run: bool = False


def describe_branch(branch: Branch) -> dict[str, Any]:
    first = branch.tags[0]
    return {
        "snapshotID": first.reference,
        "names": [each.reference for each in branch.tags if each.name],
        "parentID": branch.parent and branch.parent.tags[0].reference,
        "sandboxID": first.sandbox_id,
        "templateID": branch.template_id,
        "createdAt": rfc3339(first.created_at),
        "sandboxes": branch.sandbox_ids,
    }


def tree_routes(node: Node) -> APIRouter:
    router, run, sharing = APIRouter(), node.store.database.run, node.runtime.repository_sync

    async def around(subject: str) -> list[Branch]:
        with contextlib.suppress(NotRunning):
            head = (await node.sandboxes.get(subject)).binding.head
            return await run(tree.around, head, subject)
        # A sandbox's snapshots outlast it, and the memory of its end too.
        found, ended = await run(tree.around, None, subject), await run(endings.find, subject)
        if found or ended:
            return found
        try:
            return await run(tree.around, (await sharing.names.resolve(subject)).snapshot_id)
        except NotFound:
            raise NotFound(f"there is no sandbox or snapshot {subject[:200]!r}") from None

    @router.get("/snapshot-tree")
    async def list_tree(of: str = "") -> Response:
        return JSONResponse(
            list(map(describe_branch, await (around(of) if of else run(tree.whole))))
        )

    @router.post("/snapshot-tree/prune")
    async def prune_tree(body: PruneRequest) -> Response:
        await sharing.names.resolve(body.snapshot_id)
        doomed = await run(tree.prune, body.snapshot_id, body.keep, dry_run=body.dry_run)
        node.store.schedule_collection()
        for template_id in {each.template_id for each in doomed}:
            await sharing.publish_tags(template_id)
        return JSONResponse({"deleted": [each.reference for each in doomed]})

    @router.get("/snapshot-diff")
    async def diff(
        old: Annotated[str, Query(alias="from")],
        new: Annotated[str, Query(alias="to")],
        path: Annotated[str, Query(pattern="^/[^\0]*$", max_length=4095)] = "/",
    ) -> Response:
        with contextlib.ExitStack() as holds:
            before, after = [(await node.templates.hold(each, holds))[0] for each in (old, new)]
            found = await node.differences.between(before, after, posixpath.normpath(path))
        return JSONResponse(
            [
                {"path": at, "change": how, "type": kind, "size": size}
                for at, how, kind, size in found
            ]
        )

    return router
