"""Builds in the catalog. Each function is part of a transaction."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, Row, delete, exists, func, insert, select, update

from agentenv.errors import Conflict, NotFound, TooManyRequests
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import builds, now, tags, templates
from agentenv.storage.snapshots import names, records
from agentenv.storage.snapshots.manifest import Manifest

_MOST_OPEN = 20_000
# How long a build waits for its client to upload its files and start it.
_MAX_WAIT_MICROSECONDS = 2 * 3600 * 10**6
_WITHOUT_LOG = select(*(column for column in builds.c if column is not builds.c.log))


class Status(StrEnum):
    """A build's state, as E2B names it."""

    WAITING = "waiting"
    BUILDING = "building"
    READY = "ready"
    ERROR = "error"


class Line(NamedTuple):
    """One line of a build's log."""

    time: int
    level: str
    text: str


@dataclass(frozen=True)
class BuildRequest:
    """What a client has asked of a build."""

    tags: Sequence[str]
    vcpus: int
    memory_mib: int
    free_disk_mib: int


@dataclass(frozen=True)
class Build:
    """A build's row, without its log."""

    id: str
    template_id: str
    status: Status
    wanted: BuildRequest
    created_at: int
    updated_at: int
    # The message and the step of its failure.
    reason: dict[str, str] | None


@dataclass(frozen=True)
class Template:
    """A template's row."""

    id: str
    name: str | None
    created_at: int
    spawn_count: int
    spawned_at: int | None


@dataclass(frozen=True)
class Summary:
    """What the API shows of a template."""

    template: Template
    # Its default tag, or else its newest.
    tagged: names.NamedSnapshot
    manifest: Manifest
    build_count: int


SUMMARY = TypeAdapter(Summary)


def _build(row: Row[Any]) -> Build:
    times = row.created_at, row.updated_at
    return Build(
        row.id, row.template_id, Status(row.status), BuildRequest(**row.wanted), *times, row.reason
    )


def add(db: Connection, name: str, wanted: BuildRequest) -> Build:
    """Add a waiting build, and its template if that is new."""
    names.check_usable(db, name, names.BUILD)
    owners.require_room(db, owners.current.get(), {owners.Quota.STORAGE: 1})
    is_open = builds.c.status.in_([Status.WAITING, Status.BUILDING])
    if db.execute(select(func.count()).where(is_open)).scalar_one() >= _MOST_OPEN:
        raise TooManyRequests(f"{_MOST_OPEN} builds are waiting or running; try again later")
    ids = {"id": str(uuid.uuid4()), "template_id": names.ensure_template(db, name, names.BUILD)}
    values = {"status": Status.WAITING, "wanted": asdict(wanted), "log": []}
    db.execute(insert(builds), {**ids, **values, "created_at": now(), "updated_at": now()})
    return get(db, ids["template_id"], ids["id"])


def get(db: Connection, template: str, build_id: str) -> Build:
    """Return a template's build, or raise NotFound."""
    query = _WITHOUT_LOG.filter_by(id=build_id, template_id=names.template(db, template).id)
    if row := db.execute(query).first():
        return _build(row)
    raise NotFound(f"build {build_id[:100]!r} not found")


def log_of(db: Connection, build_id: str) -> list[Line]:
    """Return the log of a build that has ended."""
    return [Line(*each) for each in db.scalar(select(builds.c.log).filter_by(id=build_id)) or ()]


def _set(db: Connection, build_id: str, **values: object) -> bool:
    change = update(builds).filter_by(id=build_id).values(updated_at=now(), **values)
    return bool(db.execute(change).rowcount)


def begin(db: Connection, template: str, build_id: str) -> Build:
    """Mark a waiting build as running, or raise Conflict."""
    build = get(db, template, build_id)
    if build.status is not Status.WAITING:
        raise Conflict(f"build {build_id} has already been started; request a new build")
    _set(db, build_id, status=Status.BUILDING)
    return build


def succeed(db: Connection, build: Build, snapshot_id: str, log: Sequence[Line]) -> None:
    """Mark a build as ready and give it its tags, unless its template has been deleted."""
    if _set(db, build.id, status=Status.READY, snapshot_id=snapshot_id, log=log):
        for tag in build.wanted.tags:
            names.set_tag(db, build.template_id, tag, snapshot_id, build.id)
        names.note_change(db, build.template_id, build.id)


def fail(db: Connection, build_id: str, reason: dict[str, str], log: Sequence[Line]) -> None:
    """Mark a build as failed."""
    _set(db, build_id, status=Status.ERROR, reason=reason, log=log)


def abandon(db: Connection) -> None:
    """Fail the builds that an earlier server was running."""
    for build_id in db.scalars(select(builds.c.id).filter_by(status=Status.BUILDING)).all():
        fail(db, build_id, {"message": "the server stopped during the build; build again"}, [])


def prune(db: Connection, failed_before: int) -> None:
    """Fail builds that were never started, and remove old failures and empty templates."""
    stale = builds.c.status == Status.WAITING, builds.c.updated_at < now() - _MAX_WAIT_MICROSECONDS
    for build_id in db.scalars(select(builds.c.id).where(*stale)).all():
        fail(db, build_id, {"message": "the build was never started"}, [])
    db.execute(
        delete(builds).filter_by(status=Status.ERROR).where(builds.c.updated_at <= failed_before)
    )
    unused = (~exists().where(table.c.template_id == templates.c.id) for table in (builds, tags))
    db.execute(delete(templates).where(*unused))


def builds_of(db: Connection, template_id: str, statuses: Collection[Status]) -> list[Build]:
    """List a template's builds in these states, newest first."""
    query = _WITHOUT_LOG.filter_by(template_id=template_id).where(builds.c.status.in_(statuses))
    return list(map(_build, db.execute(query.order_by(builds.c.created_at.desc()))))


def latest_builds(db: Connection, limit: int) -> list[tuple[str | None, Build]]:
    """List the current owner's newest builds, each with its template's name."""
    query = _WITHOUT_LOG.add_columns(templates.c.name).join_from(builds, templates)
    query = query.where(templates.c.owner == owners.current.get())
    rows = db.execute(query.order_by(builds.c.created_at.desc()).limit(limit))
    return [(row.name, _build(row)) for row in rows]


def page_of_builds(
    db: Connection,
    template_id: str,
    statuses: Collection[Status],
    tagged: Collection[str],
    request: PageRequest,
) -> Page[Build]:
    """Return a page of a template's builds in these states, with one of the tags if any."""
    query = _WITHOUT_LOG.filter_by(template_id=template_id).where(builds.c.status.in_(statuses))
    if tagged:
        query = query.where(exists().where(tags.c.build_id == builds.c.id, tags.c.tag.in_(tagged)))
    return fetch_page(db, query, (builds.c.created_at, builds.c.id), request, _build)


def summarize(db: Connection, reference: str) -> Summary:
    """Describe a template, or raise NotFound until something can be created from it."""
    row = names.template(db, reference)
    found = names.tags_of(db, row.id)
    if not found:
        raise NotFound(
            f"template '{reference}' not found: none of its builds is ready;"
            " `aenv template watch` follows its newest build"
        )
    named = next((tag for tag in found if tag.tag == names.DEFAULT_TAG), found[0])
    count = db.scalar(select(func.count()).select_from(builds).filter_by(template_id=row.id))
    template = Template(row.id, row.name, row.created_at, row.spawn_count, row.spawned_at)
    return Summary(template, named, records.manifest_of(db, named.snapshot_id), count or len(found))


def page_of_templates(db: Connection, request: PageRequest) -> Page[Summary]:
    """Return a page of the templates that are ready."""
    is_ready = exists().where(tags.c.template_id == templates.c.id)
    query = select(templates).where(templates.c.recipe.is_not(None), is_ready, names.listed())
    order = templates.c.created_at, templates.c.id
    return fetch_page(db, query, order, request, lambda row: summarize(db, row.id))
