"""E2B's routes for building templates, and for listing and tagging them."""

import contextlib
import functools
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy import Connection
from starlette.responses import JSONResponse

from agentenv.errors import InvalidRequest, NotFound, RepositoryUnreachable
from agentenv.runtime.booting import check_size
from agentenv.server.clustered import gateway
from agentenv.server.control import template_requests as bodies
from agentenv.server.control.keys import FOR_THE_OPERATOR
from agentenv.server.control.serialization import (
    ENVD_VERSION,
    Cursor,
    Limit,
    Several,
    paged,
    rfc3339,
    words_of,
)
from agentenv.server.credentials import Credentials
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.paging import PageRequest
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.templates import records
from agentenv.templates.records import Build, BuildRequest, Status, Summary

_LINES_AT_ONCE = 1000


def describe_template(summary: Summary) -> dict[str, Any]:
    row, tagged, manifest = summary.template, summary.tagged, summary.manifest
    build = {
        "buildID": tagged.build_id,
        "cpuCount": manifest.size.vcpus,
        "memoryMB": manifest.size.memory_mib,
        "diskSizeMB": manifest.disk_size >> 20,
        "envdVersion": ENVD_VERSION,
        "createdAt": rfc3339(tagged.created_at),
        "updatedAt": rfc3339(tagged.created_at),
    }
    is_default = tagged.tag == names.DEFAULT_TAG
    return {
        **build,
        **({"defaultBuild": {**build, "status": Status.READY}} if is_default else {}),
        **{key: [row.name] if row.name else [] for key in ("names", "aliases")},
        "templateID": row.id,
        "public": False,
        "createdAt": rfc3339(row.created_at),
        "createdBy": None,
        "lastSpawnedAt": row.spawned_at and rfc3339(row.spawned_at),
        "spawnCount": row.spawn_count,
        "buildCount": summary.build_count,
        "buildStatus": Status.READY,
        "isDefault": row.name == names.BASE,
    }


def _build(build: Build, tagged: list[names.NamedSnapshot]) -> dict[str, Any]:
    return {
        "buildID": build.id,
        "status": build.status,
        "createdAt": rfc3339(build.created_at),
        "updatedAt": rfc3339(build.updated_at),
        "cpuCount": build.wanted.vcpus,
        "memoryMB": build.wanted.memory_mib,
        "tags": [each.tag for each in tagged if each.build_id == build.id],
    }


def _tags(db: Connection, reference: str) -> list[dict[str, str]]:
    """Also those that unfinished builds will get, which is how Harbor finds a build under way."""
    template_id = names.template(db, reference).id
    found = {
        tag: (build.id, build.created_at)
        for build in records.builds_of(db, template_id, [Status.WAITING, Status.BUILDING])
        for tag in build.wanted.tags
    }
    found |= {each.tag: (each.build_id, each.created_at) for each in names.tags_of(db, template_id)}
    if not found:
        raise NotFound(f"template '{reference}' not found")
    return [
        {"tag": tag, "buildID": build_id, "createdAt": rfc3339(time)}
        for tag, (build_id, time) in found.items()
    ]


def build_routes(node: Node, credentials: Credentials) -> APIRouter:
    router, builds, run = APIRouter(), node.builds, node.store.database.run

    @router.post("/v3/templates")
    async def request_build(body: bodies.BuildRequest) -> Response:
        if not (reference := body.name or body.alias):
            raise InvalidRequest("name is missing")
        (name, tag), machine = names.split(reference), node.settings.machine
        tags = list(dict.fromkeys(filter(None, [tag, *(body.tags or ())]))) or [names.DEFAULT_TAG]
        names.check_tags(tags)
        size = MachineSize(
            vcpus=machine.vcpu_count if body.cpu_count is None else body.cpu_count,
            memory_mib=machine.mem_size_mib if body.memory_mb is None else body.memory_mb,
        )
        check_size(node.runtime, size)
        wanted = BuildRequest(tags, size.vcpus, size.memory_mib, body.min_free_disk_mb)
        # It may be another node's snapshot. If that cannot be known, it is found out later.
        with contextlib.suppress(RepositoryUnreachable):
            await node.runtime.repository_sync.names.refresh_template(name, most=1)
        build = await run(records.add, name, wanted)
        ids = {"templateID": build.template_id, "buildID": build.id, "public": False}
        return JSONResponse({**ids, "names": [name], "aliases": [name], "tags": tags}, 202)

    @router.get("/templates/{template}/files/{key}")
    async def locate_files(template: str, key: str, request: Request) -> Response:
        await run(names.template, template)
        if not key.isalnum() or not key.isascii():
            raise InvalidRequest("a hash of files is letters and digits")
        origin = node.settings.public_url or str(request.base_url).rstrip("/")
        whose = f"&owner={quote(owner)}" if (owner := owners.current.get()) else ""
        if node.cluster and (front := gateway.get()):
            origin, whose = front.url, f"{whose}&node={node.cluster.id}"
        url = f"{origin}/uploads/{key}?token={credentials.upload_token(owners.scoped(key))}{whose}"
        return JSONResponse({"present": bool(builds.uploads.find(key)), "url": url}, 201)

    @router.put("/uploads/{key}")
    async def upload_files(key: str, token: str, request: Request, owner: str = "") -> Response:
        owners.current.set(owner)
        credentials.check_upload_token(owners.scoped(key), token)
        await builds.uploads.add(key, request.stream())
        return Response()

    @router.post("/v2/templates/{template}/builds/{build_id}")
    async def start_build(template: str, build_id: str, body: bodies.StartRequest) -> Response:
        given = body.from_image_registry
        login = await given.login(body.from_image or "") if given else None
        await builds.start(template, build_id, functools.partial(body.recipe, login))
        return Response(status_code=202)

    @router.get("/templates/{template}/builds/{build_id}/status")
    async def build_status(
        template: str, build_id: str, offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0
    ) -> Response:
        build, lines = await builds.status(template, build_id)
        if build.status is Status.READY:
            await node.runtime.repository_sync.publish_tags(build.template_id)
        entries = [
            {"timestamp": rfc3339(line.time), "level": line.level, "message": line.text}
            for line in lines[offset : offset + _LINES_AT_ONCE]
        ]
        logs = {"logEntries": entries, "logs": [entry["message"] for entry in entries]}
        ids = {"templateID": build.template_id, "buildID": build.id, "status": build.status}
        return JSONResponse(ids | logs | ({"reason": build.reason} if build.reason else {}))

    @router.delete("/cache", dependencies=FOR_THE_OPERATOR)
    async def prune(
        days: Annotated[float, Query(alias="unusedDays", ge=0, le=36500)] = 0,
    ) -> Response:
        await node.sandboxes.pools.empty()
        await builds.prune(days)
        await node.runtime.repository_sync.tidy(days)
        await node.sandboxes.ownership.tidy()
        return Response(status_code=204)

    return router


def catalog_routes(node: Node) -> APIRouter:
    """A reference may hold slashes, so the routes that end in one come last."""
    router, run, shared = APIRouter(), node.store.database.run, node.runtime.repository_sync.names

    async def spread(reference: str) -> None:
        node.store.schedule_collection()
        await node.runtime.repository_sync.publish_tags(reference)

    @router.post("/templates/tags")
    async def assign_tags(body: bodies.AssignTags) -> Response:
        def assign(db: Connection) -> str:
            template_id, target = names.changeable(db, body.target), names.resolve(db, body.target)
            for tag in body.tags:
                names.set_tag(db, template_id, tag, target.snapshot_id, target.build_id)
            return target.build_id

        names.check_tags(body.tags)
        await shared.resolve(body.target)
        build_id = await run(assign)
        await spread(body.target)
        return JSONResponse({"buildID": build_id, "tags": body.tags}, 201)

    @router.delete("/templates/tags")
    async def remove_tags(body: bodies.RemoveTags) -> Response:
        await shared.refresh_template(body.name)
        await run(lambda db: names.remove_tags(db, names.changeable(db, body.name), body.tags))
        await spread(body.name)
        return Response(status_code=204)

    @router.get("/templates/aliases/{name:path}")
    async def find_alias(name: str) -> Response:
        if names.split(name)[1]:
            await shared.resolve(name)
        else:
            await shared.refresh_template(name)
        template_id = (await run(records.summarize, name)).template.id
        return JSONResponse({"templateID": template_id, "public": False})

    @router.get("/templates/{reference:path}/tags")
    async def list_tags(reference: str) -> Response:
        await shared.refresh_template(reference)
        return JSONResponse(await run(_tags, reference))

    @router.get("/templates/{reference:path}/builds")
    async def list_builds(
        reference: str,
        statuses: Several = None,
        tags: Several = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        if not set(wanted := words_of(statuses)) <= set(Status):
            raise InvalidRequest(f"statuses must be among {', '.join(Status)}")
        await shared.refresh_template(reference)
        template_id, request = (await run(names.template, reference)).id, PageRequest(limit, cursor)
        kinds = list(map(Status, wanted or Status))
        page = await run(records.page_of_builds, template_id, kinds, words_of(tags), request)
        tagged = await run(names.tags_of, template_id)
        return paged(page, [_build(build, tagged) for build in page.items])

    @router.get("/v2/templates/{reference:path}")
    @router.get("/templates/{reference:path}")
    async def describe(reference: str) -> Response:
        await shared.refresh_template(reference)
        summary = await run(records.summarize, reference)
        tagged = await run(names.tags_of, summary.template.id)
        builds = await run(records.builds_of, summary.template.id, list(Status))
        return JSONResponse(
            describe_template(summary) | {"builds": [_build(b, tagged) for b in builds]}
        )

    @router.delete("/templates/{reference:path}")
    async def delete_template(reference: str) -> Response:
        if names.split(reference)[1]:
            await shared.resolve(reference)
        else:
            await shared.refresh_template(reference, most=1)
        await run(names.remove, reference)
        await spread(reference)
        return Response(status_code=204)

    return router
