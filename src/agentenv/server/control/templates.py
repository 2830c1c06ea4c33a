"""The routes that describe, tag and delete templates.

A reference may hold slashes, so the routes that end in one come last.
"""

from fastapi import APIRouter, Response
from sqlalchemy import Connection
from typing_extensions import TypedDict

from agentenv.errors import InvalidRequest, NotFound
from agentenv.server.control import template_requests as bodies
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.serialization import (
    ENVD_VERSION,
    Cursor,
    Limit,
    Repeated,
    optional_rfc3339,
    rfc3339,
    set_next_token,
    split_commas,
)
from agentenv.server.node import Node
from agentenv.storage.catalog.paging import PageRequest
from agentenv.storage.snapshots import names
from agentenv.templates import records
from agentenv.templates.records import Build, Status, Summary

router = APIRouter()


class _BuildBasics(TypedDict):
    buildID: str
    cpuCount: int
    memoryMB: int
    createdAt: str
    updatedAt: str


class _FinishedBuild(_BuildBasics):
    diskSizeMB: int
    envdVersion: str


class DefaultBuild(_FinishedBuild):
    """The build that has a template's default tag."""

    status: Status


class ListedBuild(_BuildBasics):
    """A build in a list, with the tags that point at it."""

    status: Status
    tags: list[str]


class _WithDefaultBuild(TypedDict, total=False):
    defaultBuild: DefaultBuild


class ListedTemplate(_FinishedBuild, _WithDefaultBuild):
    """A template in a list."""

    templateID: str
    names: list[str]
    aliases: list[str]
    public: bool
    createdBy: None
    lastSpawnedAt: str | None
    spawnCount: int
    buildCount: int
    buildStatus: Status
    isDefault: bool
    # The image that it was made from, with its digest.
    image: str | None


class TemplateInfo(ListedTemplate):
    """A template with its builds."""

    builds: list[ListedBuild]


class TagInfo(TypedDict):
    """A tag, and the build that it points at or is promised to."""

    tag: str
    buildID: str
    createdAt: str


class AssignedTags(TypedDict):
    """The build that tags have been pointed at."""

    buildID: str
    tags: list[str]


class TemplateNames(TypedDict):
    """The names of a template."""

    names: list[str]


class AliasTarget(TypedDict):
    """The template that a name stands for."""

    templateID: str
    public: bool


def describe_template(summary: Summary) -> ListedTemplate:
    """Describe a template for a list."""
    row, named, manifest = summary.template, summary.tagged, summary.manifest
    build: _FinishedBuild = {
        "buildID": named.build_id,
        "cpuCount": manifest.size.vcpus,
        "memoryMB": manifest.size.memory_mib,
        "diskSizeMB": manifest.disk_size >> 20,
        "envdVersion": ENVD_VERSION,
        "createdAt": rfc3339(named.created_at),
        "updatedAt": rfc3339(named.created_at),
    }
    default: _WithDefaultBuild = {}
    if named.tag == names.DEFAULT_TAG:
        default["defaultBuild"] = {**build, "status": Status.READY}
    return {
        **build,
        **default,
        "templateID": row.id,
        "names": [row.name] if row.name else [],
        "aliases": [row.name] if row.name else [],
        "public": False,
        "createdAt": rfc3339(row.created_at),
        "createdBy": None,
        "lastSpawnedAt": optional_rfc3339(row.spawned_at),
        "spawnCount": row.spawn_count,
        "buildCount": summary.build_count,
        "buildStatus": Status.READY,
        "image": manifest.image,
        "isDefault": row.name == names.BASE,
    }


def _describe_build(build: Build, tags: list[names.NamedSnapshot]) -> ListedBuild:
    return {
        "buildID": build.id,
        "status": build.status,
        "createdAt": rfc3339(build.created_at),
        "updatedAt": rfc3339(build.updated_at),
        "cpuCount": build.wanted.vcpus,
        "memoryMB": build.wanted.memory_mib,
        "tags": [named.tag for named in tags if named.build_id == build.id],
    }


def _read_tags(db: Connection, reference: str) -> list[TagInfo]:
    """List tags, also those of unfinished builds, which is how Harbor finds a build under way."""
    template_id = names.template(db, reference).id
    found: dict[str, tuple[str, int]] = {}
    for build in records.builds_of(db, template_id, [Status.WAITING, Status.BUILDING]):
        found |= dict.fromkeys(build.wanted.tags, (build.id, build.created_at))
    for named in names.tags_of(db, template_id):
        found[named.tag] = named.build_id, named.created_at
    if not found:
        raise NotFound(f"template '{reference}' not found")
    return [
        {"tag": tag, "buildID": build_id, "createdAt": rfc3339(time)}
        for tag, (build_id, time) in found.items()
    ]


async def _publish_change(node: Node, reference: str) -> None:
    """Tell the repository of a template's tags, and free what they no longer keep."""
    node.store.schedule_collection()
    await node.runtime.repository_sync.publish_tags(reference)


@router.post("/templates/tags", status_code=201)
async def assign_tags(node: ThisNode, body: bodies.AssignTags) -> AssignedTags:
    """Point tags at the build that another tag has."""

    def assign(db: Connection) -> str:
        template_id = names.changeable(db, body.target)
        target = names.resolve(db, body.target)
        for tag in body.tags:
            names.set_tag(db, template_id, tag, target.snapshot_id, target.build_id)
        return target.build_id

    names.check_tags(body.tags)
    await node.runtime.repository_sync.names.resolve(body.target)
    build_id = await node.store.database.run(assign)
    await _publish_change(node, body.target)
    return {"buildID": build_id, "tags": body.tags}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(node: ThisNode, body: bodies.RemoveTags) -> None:
    """Remove tags from a template."""
    await node.runtime.repository_sync.names.refresh_template(body.name)
    run = node.store.database.run
    await run(lambda db: names.remove_tags(db, names.changeable(db, body.name), body.tags))
    await _publish_change(node, body.name)


@router.get("/default-templates")
async def default_templates(node: ThisNode) -> list[ListedTemplate]:
    """List the templates that every key has, which is only `base`."""
    return [describe_template(await node.store.database.run(records.summarize, names.BASE))]


@router.get("/templates/aliases/{name:path}")
async def find_alias(node: ThisNode, name: str) -> AliasTarget:
    """Find the template that has a name."""
    _, tag = names.split(name)
    if tag:
        await node.runtime.repository_sync.names.resolve(name)
    else:
        await node.runtime.repository_sync.names.refresh_template(name)
    summary = await node.store.database.run(records.summarize, name)
    return {"templateID": summary.template.id, "public": False}


@router.get("/templates/{reference:path}/tags")
async def list_tags(node: ThisNode, reference: str) -> list[TagInfo]:
    """List a template's tags."""
    await node.runtime.repository_sync.names.refresh_template(reference)
    return await node.store.database.run(_read_tags, reference)


@router.get("/templates/{reference:path}/builds")
async def list_builds(
    node: ThisNode,
    response: Response,
    reference: str,
    statuses: Repeated = None,
    tags: Repeated = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> list[ListedBuild]:
    """List a page of a template's builds."""
    try:
        wanted = list(map(Status, split_commas(statuses) or Status))
    except ValueError:
        raise InvalidRequest(f"statuses must be among {', '.join(Status)}") from None
    await node.runtime.repository_sync.names.refresh_template(reference)
    run, request = node.store.database.run, PageRequest(limit, cursor)
    template_id = (await run(names.template, reference)).id
    page = await run(records.page_of_builds, template_id, wanted, split_commas(tags), request)
    all_tags = await run(names.tags_of, template_id)
    set_next_token(response, page.cursor)
    return [_describe_build(build, all_tags) for build in page.items]


@router.get("/v2/templates/{reference:path}")
@router.get("/templates/{reference:path}")
async def describe(node: ThisNode, reference: str) -> TemplateInfo:
    """Describe a template, with all its builds."""
    await node.runtime.repository_sync.names.refresh_template(reference)
    run = node.store.database.run
    summary = await run(records.summarize, reference)
    tags = await run(names.tags_of, summary.template.id)
    builds = await run(records.builds_of, summary.template.id, list(Status))
    described = [_describe_build(build, tags) for build in builds]
    return {**describe_template(summary), "builds": described}


@router.patch("/v2/templates/{reference:path}")
@router.patch("/templates/{reference:path}")
async def update(node: ThisNode, reference: str, body: bodies.TemplateUpdate) -> TemplateNames:
    """Confirm that a template is private. None can be made public."""
    info = await describe(node, reference)
    if body.public:
        raise InvalidRequest(
            "a template cannot be published: on this server each key has only its own; share it"
            " as an image, with `aenv export`"
        )
    return {"names": info["names"]}


@router.delete("/templates/{reference:path}", status_code=204)
async def delete_template(node: ThisNode, reference: str) -> None:
    """Delete a template or a snapshot, or only the tag that the reference names."""
    _, tag = names.split(reference)
    if tag:
        await node.runtime.repository_sync.names.resolve_whole(reference)
    else:
        await node.runtime.repository_sync.names.refresh_template(reference, most=1)
    await node.store.database.run(names.remove, reference)
    await _publish_change(node, reference)
