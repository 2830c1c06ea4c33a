"""The routes that build templates."""

import contextlib
import functools
from typing import Annotated, Literal, NotRequired
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from typing_extensions import TypedDict

from agentenv.errors import (
    InvalidRequest,
    RepositoryUnreachable,
)
from agentenv.runtime.booting import check_size
from agentenv.server.clustered import gateway
from agentenv.server.control import template_requests as bodies
from agentenv.server.control.dependencies import Access, ThisNode
from agentenv.server.control.serialization import Limit, rfc3339
from agentenv.server.http.connection import origin_of
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.templates import records
from agentenv.templates.records import BuildRequest, Status

router = APIRouter()

_MAX_LOG_LINES = 1000
_LEVELS = "debug", "info", "warn", "error"


class NewBuild(TypedDict):
    """A build that has an ID, and waits for its steps."""

    templateID: str
    buildID: str
    public: bool
    names: list[str]
    aliases: list[str]
    tags: list[str]


class UploadLocation(TypedDict):
    """Whether the server has the files of a COPY step, and where to PUT them."""

    present: bool
    url: str


class BuildLogEntry(TypedDict):
    """A line of a build's log."""

    timestamp: str
    level: str
    message: str


class BuildLogs(TypedDict):
    """A part of a build's log."""

    logs: list[BuildLogEntry]


class BuildStatus(TypedDict):
    """How far a build has got. A failed one's `reason` has a `message` and a `step`."""

    templateID: str
    buildID: str
    status: Status
    logEntries: list[BuildLogEntry]
    logs: list[str]
    reason: NotRequired[dict[str, str]]


class RecentBuild(TypedDict):
    """A build of any template, in any state."""

    templateID: str
    buildID: str
    name: str | None
    tags: list[str]
    status: Status
    createdAt: str
    updatedAt: str


@router.get("/builds")
async def list_recent_builds(node: ThisNode, limit: Limit = 100) -> list[RecentBuild]:
    """List the caller's newest builds, also those of templates that have no ready build."""
    return [
        {
            "templateID": build.template_id,
            "buildID": build.id,
            "name": name,
            "tags": list(build.wanted.tags),
            "status": build.status,
            "createdAt": rfc3339(build.created_at),
            "updatedAt": rfc3339(build.updated_at),
        }
        for name, build in await node.store.database.run(records.latest_builds, limit)
    ]


@router.post("/v3/templates", status_code=202)
async def request_build(node: ThisNode, body: bodies.BuildRequest) -> NewBuild:
    """Record a build of a template, which begins once its steps are sent."""
    reference = body.name or body.alias
    if not reference:
        raise InvalidRequest("name is missing; give the template a name, such as my-template")
    name, tag = names.split(reference)
    tags = list(dict.fromkeys(filter(None, [tag, *(body.tags or ())]))) or [names.DEFAULT_TAG]
    names.check_tags(tags)
    default = node.settings.machine
    size = MachineSize(
        vcpus=default.vcpu_count if body.cpu_count is None else body.cpu_count,
        memory_mib=default.mem_size_mib if body.memory_mb is None else body.memory_mb,
    )
    check_size(node.runtime, size)
    wanted = BuildRequest(tags, size.vcpus, size.memory_mib, body.min_free_disk_mb)
    # The name may be another node's snapshot. If that cannot be known now, it is found out later.
    with contextlib.suppress(RepositoryUnreachable):
        await node.runtime.repository_sync.names.refresh_template(name, most=1)
    build = await node.store.database.run(records.add, name, wanted)
    return {
        "templateID": build.template_id,
        "buildID": build.id,
        "public": False,
        "names": [name],
        "aliases": [name],
        "tags": tags,
    }


@router.get("/templates/{template}/files/{key}", status_code=201)
async def locate_files(
    node: ThisNode, access: Access, request: Request, template: str, key: str
) -> UploadLocation:
    """Tell whether the files with this hash have been uploaded, and give a URL for them."""
    await node.store.database.run(names.template, template)
    if not key.isalnum() or not key.isascii():
        raise InvalidRequest("a hash of files is letters and digits")
    origin = node.settings.public_url or origin_of(request)
    query = f"token={access.credentials.upload_token(owners.scoped(key))}"
    if owner := owners.current.get():
        query += f"&owner={quote(owner)}"
    front = gateway.get()
    if node.cluster and front:
        origin = front.url
        query += f"&node={node.cluster.id}"
    return {
        "present": bool(node.builds.uploads.find(key)),
        "url": f"{origin}/uploads/{key}?{query}",
    }


@router.put("/uploads/{key}", response_class=Response)
async def upload_files(
    node: ThisNode, access: Access, request: Request, key: str, token: str, owner: str = ""
) -> None:
    """Receive the archive of a COPY step. The URL's token stands in for an API key."""
    owners.current.set(owner)
    access.credentials.check_upload_token(owners.scoped(key), token)
    await node.builds.uploads.add(key, request.stream())


@router.post("/v2/templates/{template}/builds/{build_id}", status_code=202, response_class=Response)
async def start_build(
    node: ThisNode, template: str, build_id: str, body: bodies.StartRequest
) -> None:
    """Give a build its steps, and start it in the background."""
    registry = body.from_image_registry
    login = registry.login() if registry else None
    await node.builds.start(template, build_id, functools.partial(body.recipe, login))


def _describe_line(line: records.Line) -> BuildLogEntry:
    return {"timestamp": rfc3339(line.time), "level": line.level, "message": line.text}


@router.get("/templates/{template}/builds/{build_id}/logs")
async def build_logs(
    node: ThisNode,
    template: str,
    build_id: str,
    cursor: int | None = None,
    limit: Annotated[int, Query(ge=0, le=_MAX_LOG_LINES)] = 100,
    direction: Literal["forward", "backward"] = "forward",
    level: Literal["debug", "info", "warn", "error"] = "debug",
) -> BuildLogs:
    """Read a build's log, either way from a Unix time in milliseconds."""
    _, lines = await node.builds.status(template, build_id)
    step, levels = 1 if direction == "forward" else -1, _LEVELS[_LEVELS.index(level) :]
    found = [
        line
        for line in lines[::step]
        if line.level in levels and (cursor is None or (line.time // 1000 - cursor) * step >= 0)
    ]
    return {"logs": list(map(_describe_line, found[:limit]))}


@router.get("/templates/{template}/builds/{build_id}/status")
async def build_status(
    node: ThisNode,
    template: str,
    build_id: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
) -> BuildStatus:
    """Return a build's status, and its log from an offset in lines."""
    build, lines = await node.builds.status(template, build_id)
    if build.status is Status.READY:
        await node.runtime.repository_sync.publish_tags(build.template_id)
    shown = lines[offset : offset + _MAX_LOG_LINES]
    status: BuildStatus = {
        "templateID": build.template_id,
        "buildID": build.id,
        "status": build.status,
        "logEntries": list(map(_describe_line, shown)),
        "logs": [line.text for line in shown],
    }
    if build.reason:
        status["reason"] = build.reason
    return status
