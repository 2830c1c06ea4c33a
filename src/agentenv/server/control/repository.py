"""Lists of all that the repository has, whichever node put it there."""

import contextlib
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Response

from agentenv.errors import InvalidRequest
from agentenv.runtime.repository_ownership import SANDBOX_JSON
from agentenv.server.control.keys import FOR_THE_OPERATOR
from agentenv.server.control.serialization import Cursor, Limit, paged, rfc3339
from agentenv.server.node import Node
from agentenv.storage.catalog.paging import Page
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.tasks import map_bounded

_AT_ONCE = 16


def _tag(commit: Commit) -> dict[str, Any]:
    tagged = NamedSnapshot(**commit.subject)
    return {
        "reference": tagged.reference,
        "templateID": tagged.template_id,
        "kind": "template" if tagged.recipe else "snapshot",
        "createdAt": rfc3339(tagged.created_at),
    }


def _sandbox(commit: Commit) -> dict[str, Any]:
    sandbox = SANDBOX_JSON.validate_python(commit.subject)
    names = {"sandboxID": sandbox.id, "templateID": sandbox.spec.template_id}
    return {**names, "metadata": sandbox.spec.metadata, "pausedAt": rfc3339(sandbox.ends_at)}


def repository_routes(node: Node) -> APIRouter:
    router = APIRouter(prefix="/repository", dependencies=FOR_THE_OPERATOR)
    repository = node.runtime.repository_sync.repository

    async def page_of(
        prefix: str, describe: Callable[[Commit], dict[str, Any]], limit: int, cursor: str | None
    ) -> Response:
        if cursor and not documents.is_key(cursor, prefix):
            raise InvalidRequest("nextToken is not one that this list gave")
        keys: list[str] = []
        async with contextlib.aclosing(repository.objects.list(prefix, cursor or "")) as entries:
            async for entry in entries:
                keys += [entry.key] * documents.is_commit(entry.key)
                if len(keys) > limit:
                    break
        commits = await map_bounded(
            lambda key: repository.load(key, Commit), keys[:limit], _AT_ONCE
        )
        items = [
            describe(each) | {"expiresAt": each.expires_at and rfc3339(each.expires_at)}
            for each in commits
            if each and not each.has_expired
        ]
        return paged(Page(items, keys[limit - 1] if len(keys) > limit else None), items)

    @router.get("/templates")
    async def list_templates(limit: Limit = 100, cursor: Cursor = None) -> Response:
        return await page_of(documents.TEMPLATES, _tag, limit, cursor)

    @router.get("/sandboxes")
    async def list_sandboxes(limit: Limit = 100, cursor: Cursor = None) -> Response:
        return await page_of(documents.SANDBOXES, _sandbox, limit, cursor)

    return router
