"""Lists of all that the repository has, whichever node put it there."""

import contextlib
from typing import Literal

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from agentenv.errors import InvalidRequest
from agentenv.runtime.records import SANDBOX_JSON
from agentenv.server.control.dependencies import OPERATOR_ONLY, ThisNode
from agentenv.server.control.serialization import (
    Cursor,
    Limit,
    optional_rfc3339,
    rfc3339,
    set_next_token,
)
from agentenv.server.node import Node
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.tasks import map_bounded

router = APIRouter(prefix="/repository", dependencies=OPERATOR_ONLY)

_CONCURRENCY = 16


class PublishedTag(TypedDict):
    """A tag of a template or a snapshot in the repository."""

    reference: str
    templateID: str
    kind: Literal["template", "snapshot"]
    createdAt: str
    expiresAt: str | None


class PublishedSandbox(TypedDict):
    """A paused sandbox in the repository."""

    sandboxID: str
    templateID: str
    metadata: dict[str, str]
    pausedAt: str
    expiresAt: str | None


async def _read_page(
    node: Node, response: Response, prefix: str, limit: int, cursor: str | None
) -> list[Commit]:
    """Load a page of the commits under a prefix, and tell the client where the next begins."""
    if cursor and not documents.is_key(cursor, prefix):
        raise InvalidRequest(
            "nextToken is not one that this list gave; leave it out to start from the first page"
        )
    repository = node.runtime.repository_sync.repository
    keys: list[str] = []
    async with contextlib.aclosing(repository.objects.list(prefix, cursor or "")) as entries:
        async for entry in entries:
            if not documents.is_commit(entry.key):
                continue
            if len(keys) == limit:
                set_next_token(response, keys[-1])
                break
            keys.append(entry.key)
    commits = await map_bounded(lambda key: repository.load(key, Commit), keys, _CONCURRENCY)
    return [commit for commit in commits if commit and not commit.has_expired]


def _describe_tag(commit: Commit) -> PublishedTag:
    named = NamedSnapshot(**commit.subject)
    return {
        "reference": named.reference,
        "templateID": named.template_id,
        "kind": "template" if named.recipe else "snapshot",
        "createdAt": rfc3339(named.created_at),
        "expiresAt": optional_rfc3339(commit.expires_at),
    }


def _describe_sandbox(commit: Commit) -> PublishedSandbox:
    sandbox = SANDBOX_JSON.validate_python(commit.subject)
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.spec.template_id,
        "metadata": sandbox.spec.metadata,
        "pausedAt": rfc3339(sandbox.ends_at),
        "expiresAt": optional_rfc3339(commit.expires_at),
    }


@router.get("/templates")
async def list_templates(
    node: ThisNode, response: Response, limit: Limit = 100, cursor: Cursor = None
) -> list[PublishedTag]:
    """List a page of the repository's templates and snapshots."""
    commits = await _read_page(node, response, documents.TEMPLATES, limit, cursor)
    return list(map(_describe_tag, commits))


@router.get("/sandboxes")
async def list_sandboxes(
    node: ThisNode, response: Response, limit: Limit = 100, cursor: Cursor = None
) -> list[PublishedSandbox]:
    """List a page of the repository's paused sandboxes."""
    commits = await _read_page(node, response, documents.SANDBOXES, limit, cursor)
    return list(map(_describe_sandbox, commits))
