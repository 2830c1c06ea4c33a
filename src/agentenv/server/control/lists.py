"""The lists. A node has them from its own catalog, and a gateway from the cluster's."""

from typing import Annotated, Any, Literal, Protocol
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime

from agentenv.errors import InvalidRequest
from agentenv.runtime import endings, records
from agentenv.runtime.endings import EndedSandbox
from agentenv.runtime.records import Sandbox, SandboxFilter, State
from agentenv.server.control.inspection import describe_ending
from agentenv.server.control.sandboxes import listed
from agentenv.server.control.serialization import (
    EVERYTHING,
    Cursor,
    Limit,
    Several,
    microseconds_of,
    paged,
    words_of,
)
from agentenv.server.control.snapshots import describe_snapshot
from agentenv.server.control.templates import describe_template
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.paging import Page, PageRequest
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.templates.records import page_of_templates

Prefix = Annotated[str, Query(alias="idPrefix", pattern="^[^\0]*$")]


class Lists(Protocol):
    async def sandboxes(self, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]: ...

    async def endings(self, prefix: str, request: PageRequest) -> Page[EndedSandbox]: ...

    async def snapshots(
        self, sandbox_id: str | None, name: str | None, request: PageRequest
    ) -> Page[NamedSnapshot]: ...

    async def templates(self, request: PageRequest) -> Page[dict[str, Any]]: ...


class OwnLists:
    def __init__(self, database: Database) -> None:
        self._run = database.run

    async def sandboxes(self, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
        return await self._run(records.search, wanted, request)

    async def endings(self, prefix: str, request: PageRequest) -> Page[EndedSandbox]:
        return await self._run(endings.search, prefix, request)

    async def snapshots(
        self, sandbox_id: str | None, name: str | None, request: PageRequest
    ) -> Page[NamedSnapshot]:
        return await self._run(names.list_user_snapshots, sandbox_id, name, request)

    async def templates(self, request: PageRequest) -> Page[dict[str, Any]]:
        page = await self._run(page_of_templates, request)
        return Page(list(map(describe_template, page.items)), page.cursor)


def _parse_states(values: list[str] | None) -> list[State]:
    try:
        return [State(state) for state in words_of(values)] or list(State)
    except ValueError:
        raise InvalidRequest("state must be running, paused, or both with a comma") from None


def _parse_metadata(text: str) -> dict[str, str]:
    try:
        pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True, max_num_fields=100)
    except ValueError:
        raise InvalidRequest("metadata must be key=value&key=value, with at most 100") from None
    return {unquote(key): unquote(value) for key, value in pairs}


def list_routes(lists: Lists) -> APIRouter:
    router = APIRouter()

    @router.get("/v2/sandboxes")
    async def search(
        state: Several = None,
        metadata: str = "",
        template: str | None = None,
        started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
        order: Literal["asc", "desc"] = "desc",
        limit: Limit = 100,
        cursor: Cursor = None,
        id_prefix: Prefix = "",
    ) -> Response:
        since = microseconds_of(started_after) if started_after else None
        wanted = SandboxFilter(
            _parse_states(state), _parse_metadata(metadata), template, since, id_prefix
        )
        page = await lists.sandboxes(wanted, PageRequest(limit, cursor, order == "asc"))
        return paged(page, list(map(listed, page.items)))

    @router.get("/sandboxes")
    async def list_running(metadata: str = "") -> Response:
        return await search([State.RUNNING], metadata, limit=EVERYTHING)

    @router.get("/endings")
    async def list_endings(
        prefix: Prefix = "", limit: Limit = 100, cursor: Cursor = None
    ) -> Response:
        page = await lists.endings(prefix, PageRequest(limit, cursor))
        return paged(page, list(map(describe_ending, page.items)))

    @router.get("/snapshots")
    async def list_snapshots(
        sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
        name: str | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        page = await lists.snapshots(sandbox_id, name, PageRequest(limit, cursor))
        return paged(page, list(map(describe_snapshot, page.items)))

    @router.get("/v2/templates")
    async def list_templates(limit: Limit = 100, cursor: Cursor = None) -> Response:
        page = await lists.templates(PageRequest(limit, cursor))
        return paged(page, page.items)

    @router.get("/templates")
    async def list_all_templates() -> Response:
        return await list_templates(EVERYTHING)

    return router
