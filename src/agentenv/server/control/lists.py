"""The lists. A node has them from its own catalog, and a gateway from the cluster's."""

from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import AwareDatetime

from agentenv.config.validation import explained
from agentenv.errors import InvalidRequest
from agentenv.runtime import endings, records
from agentenv.runtime.endings import EndedSandbox, EndingFilter, Fault, Reason
from agentenv.runtime.records import Sandbox, SandboxFilter, State
from agentenv.server.control.inspection import EndingInfo, describe_ending
from agentenv.server.control.sandboxes import ListedSandbox, describe_sandbox
from agentenv.server.control.serialization import (
    EVERYTHING,
    Cursor,
    Limit,
    Repeated,
    microseconds_of,
    set_next_token,
    split_commas,
)
from agentenv.server.control.snapshots import ListedSnapshot, describe_snapshot
from agentenv.server.control.templates import ListedTemplate, describe_template
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.paging import Page, PageRequest
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import SnapshotFilter, TaggedSnapshot
from agentenv.templates.records import page_of_templates

router = APIRouter()

Prefix = Annotated[
    str, Query(alias="idPrefix", pattern="^[^\0]*$"), explained("cannot hold a NUL character")
]


class Lists:
    """The lists of a node's own catalog. A gateway's subclass reads the cluster's."""

    def __init__(self, database: Database | SharedDatabase) -> None:
        self._database = database

    async def sandboxes(self, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
        """Read a page of the sandboxes that pass a filter."""
        return await self._database.run(records.search, wanted, request)

    async def endings(self, wanted: EndingFilter, request: PageRequest) -> Page[EndedSandbox]:
        """Read a page of the ended sandboxes that pass a filter."""
        return await self._database.run(endings.search, wanted, request)

    async def snapshots(self, only: SnapshotFilter, request: PageRequest) -> Page[TaggedSnapshot]:
        """Read a page of the snapshots that pass a filter."""
        return await self._database.run(names.list_user_snapshots, only, request)

    async def templates(self, request: PageRequest) -> Page[ListedTemplate]:
        """Read a page of templates, already described."""
        page = await self._database.run(page_of_templates, request)
        return Page(list(map(describe_template, page.items)), page.cursor)


async def _lists(request: Request) -> Lists:
    lists: Lists = request.app.state.lists
    return lists


ListSource = Annotated[Lists, Depends(_lists)]


def _parse_states(values: list[str] | None) -> list[State]:
    try:
        return [State(state) for state in split_commas(values)] or list(State)
    except ValueError:
        raise InvalidRequest("state must be running, paused, or both with a comma") from None


def parse_metadata(text: str) -> dict[str, str]:
    """Parse a query's filter by metadata, which is itself encoded as a query."""
    try:
        pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True, max_num_fields=100)
    except ValueError:
        raise InvalidRequest("metadata must be key=value&key=value, with at most 100") from None
    return {unquote(key): unquote(value) for key, value in pairs}


@router.get("/v2/sandboxes")
async def search(
    lists: ListSource,
    response: Response,
    state: Repeated = None,
    metadata: str = "",
    template: str | None = None,
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Limit = 100,
    cursor: Cursor = None,
    id_prefix: Prefix = "",
) -> list[ListedSandbox]:
    """List a page of the sandboxes that pass every filter, running or paused."""
    since = microseconds_of(started_after) if started_after else None
    states, pairs = _parse_states(state), parse_metadata(metadata)
    wanted = SandboxFilter(states, pairs, template, since, id_prefix)
    page = await lists.sandboxes(wanted, PageRequest(limit, cursor, order == "asc"))
    set_next_token(response, page.cursor)
    return list(map(describe_sandbox, page.items))


@router.get("/sandboxes")
async def list_running(
    lists: ListSource, response: Response, metadata: str = ""
) -> list[ListedSandbox]:
    """List all running sandboxes."""
    return await search(lists, response, [State.RUNNING], metadata, limit=EVERYTHING)


@router.get("/endings")
async def list_endings(
    lists: ListSource,
    response: Response,
    prefix: Prefix = "",
    metadata: str = "",
    reason: Reason | None = None,
    fault: Literal["workload", "platform", "unknown"] | None = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> list[EndingInfo]:
    """List a page of the sandboxes that have ended, with the reasons."""
    faults = [None if fault == "unknown" else Fault(fault)] if fault else []
    wanted = EndingFilter(prefix, parse_metadata(metadata), reason, faults)
    page = await lists.endings(wanted, PageRequest(limit, cursor))
    set_next_token(response, page.cursor)
    return list(map(describe_ending, page.items))


@router.get("/snapshots")
async def list_snapshots(
    lists: ListSource,
    response: Response,
    sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    metadata: str = "",
    limit: Limit = 100,
    cursor: Cursor = None,
) -> list[ListedSnapshot]:
    """List a page of the snapshots that were taken from sandboxes."""
    only = SnapshotFilter(sandbox_id, name, parse_metadata(metadata))
    page = await lists.snapshots(only, PageRequest(limit, cursor))
    set_next_token(response, page.cursor)
    return list(map(describe_snapshot, page.items))


@router.get("/v2/templates")
async def list_templates(
    lists: ListSource, response: Response, limit: Limit = 100, cursor: Cursor = None
) -> list[ListedTemplate]:
    """List a page of the templates."""
    page = await lists.templates(PageRequest(limit, cursor))
    set_next_token(response, page.cursor)
    return page.items


@router.get("/templates")
async def list_all_templates(lists: ListSource, response: Response) -> list[ListedTemplate]:
    """List all templates."""
    return await list_templates(lists, response, EVERYTHING)
