"""Keeps the node's tags and the repository's alike: ours are published, and theirs looked up."""

import asyncio
import logging
import math
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exists, func, insert, select, update

from agentenv.background import RetryQueue
from agentenv.errors import Conflict, NotFound, RepositoryUnreachable, SnapshotLost
from agentenv.storage.catalog.schema import builds, name_changes, now, tags, templates
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.storage.sync.transfer import SnapshotTransfer
from agentenv.tasks import map_bounded

log = logging.getLogger(__name__)

# For a tag that the node has: how long to wait for the repository, and then to do without it.
_CHECK_SECONDS = 2
_OUTAGE_SECONDS = 10
_AT_ONCE = 8
_MAX_BORROWED = 10_000
_BATCH = 1000

# Built once, since every start from a name runs them.
_TAG = select(tags).filter_by(template_id=bindparam("id"), tag=bindparam("tag"))
_ANY_CHANGE = select(name_changes.c.id).filter_by(template_id=bindparam("id")).limit(1)
_TAG_CHANGE = _ANY_CHANGE.where(name_changes.c.tag.in_([bindparam("tag"), names.EVERY_TAG]))
_CHANGED = (
    select(name_changes.c.template_id)
    .where(name_changes.c.time <= bindparam("until"))
    .group_by(name_changes.c.template_id)
    .order_by(func.min(name_changes.c.id))
    .limit(_BATCH)
)
_EXPIRED = select(tags).where(tags.c.expires_at <= bindparam("now"))

# Whether the caller could do without a name that the catalog lacks.
Fallback = Callable[[], Awaitable[bool]]


def _row(db: Connection, template_id: str, tag: str) -> Row[Any] | None:
    return db.execute(_TAG, {"id": template_id, "tag": tag}).first()


def is_changed_here(db: Connection, template_id: str, tag: str | None = None) -> bool:
    """Return whether a tag, or any tag of a template, has a change that is not yet published."""
    query = _TAG_CHANGE if tag else _ANY_CHANGE
    return db.scalar(query, {"id": template_id, "tag": tag}) is not None


def _is_built_here(db: Connection, tag: str) -> bool:
    if not names.UUID.fullmatch(tag):
        return False
    ready = builds.c.id == tag, builds.c.snapshot_id.is_not(None)
    return bool(db.scalar(select(exists().where(*ready))))


def _drop(db: Connection, template_id: str, tag: str) -> None:
    """Remove a tag from the catalog, without publishing the removal."""
    db.execute(delete(tags).filter_by(template_id=template_id, tag=tag))
    names.delete_if_empty(db, template_id)


def _import_tag(db: Connection, named: NamedSnapshot, edition: str) -> None:
    template = db.execute(select(templates).filter_by(id=named.template_id)).first()
    others = {each.tag for each in names.tags_of(db, named.template_id)} - {named.tag}
    if template and others and (template.recipe is None) != (named.recipe is None):
        raise Conflict(f"'{named.name}' is a snapshot on one node, and a template on another")
    if template:
        db.execute(update(templates).filter_by(id=template.id).values(recipe=named.recipe))
    else:
        values = {"id": named.template_id, "name": named.name, "recipe": named.recipe}
        values |= {"owner": named.owner}
        db.execute(insert(templates), {**values, "created_at": named.created_at, "spawn_count": 0})
    names.put_tag(db, named, edition=edition, borrowed_at=now())


@dataclass
class _Lookup:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = -math.inf


class SharedNames:
    """Publishes this node's tags, and looks up those of other nodes."""

    def __init__(self, transfer: SnapshotTransfer) -> None:
        self._transfer = transfer
        self._repository = transfer.repository
        self._store = transfer.store
        self._database = transfer.store.database
        self.backlog = RetryQueue("publishing template", self._due, self._publish)
        self._lookups: weakref.WeakValueDictionary[str, _Lookup] = weakref.WeakValueDictionary()
        self._outage_until = 0.0

    async def publish_all(self) -> None:
        """Publish every change to a tag now."""
        while due := await self._due(is_urgent=True):
            await map_bounded(self.backlog.finish, due, _AT_ONCE)

    async def publish_deletions(self) -> None:
        """Publish now the changes to templates that have no tag left."""
        is_empty = ~exists().where(tags.c.template_id == name_changes.c.template_id)
        query = select(name_changes.c.template_id).where(is_empty).distinct()
        emptied = await self._database.run(lambda db: db.scalars(query).all())
        await map_bounded(self.backlog.finish, emptied, _AT_ONCE)

    async def _due(self, *, is_urgent: bool = False) -> list[str]:
        delay = 0 if is_urgent else self._store.settings.publish_delay_secs * 10**6
        until = {"until": now() - delay}
        return await self._database.run(lambda db: list(db.scalars(_CHANGED, until)))

    async def is_published(self, named: NamedSnapshot) -> bool:
        """Return whether the repository has a tag as the catalog has it."""
        is_changed = await self._database.run(is_changed_here, named.template_id, named.tag)
        return named.name != names.BASE and not is_changed

    async def _publish(self, template_id: str) -> None:
        query = select(name_changes).filter_by(template_id=template_id).order_by(name_changes.c.id)
        for change in await self._database.run(lambda db: db.execute(query).all()):
            await self._transfer.member.ready()
            if change.tag == names.EVERY_TAG:
                keys = await self._repository.keys(f"{documents.TEMPLATES}{template_id}/")
                await map_bounded(self._repository.objects.delete, keys, _AT_ONCE)
            else:
                await self._publish_tag(template_id, change.tag)
            await self._database.run(
                Connection.execute, delete(name_changes).filter_by(id=change.id)
            )

    async def _publish_tag(self, template_id: str, tag: str) -> None:
        """Write a tag's present state to the repository, or delete it there."""
        key = documents.tag_key(template_id, tag)
        try:
            named = await self._database.run(names.resolve_in, template_id, tag)
        except NotFound:
            await self._repository.objects.delete(key)
            return
        with self._store.refs.take(named.snapshot_id):
            try:
                commit = await self._transfer.export(named.snapshot_id)
            except (NotFound, SnapshotLost):
                # If it has changed again, a later entry says so.
                return
            changes = {"subject": asdict(named) | {"tag": tag}, "expires_at": named.expires_at}
            edition = await self._repository.replace(key, commit.model_copy(update=changes))
        mark = update(tags).filter_by(template_id=template_id, tag=tag).values(edition=edition)
        await self._database.run(lambda db: db.execute(mark))

    async def refresh(
        self, reference: str, *, has_fallback: Fallback | None = None
    ) -> RepositoryUnreachable | None:
        """Update a name from the repository, and return the error if that is unreachable.

        The caller raises the error unless the catalog has the name, or it has a fallback.
        """
        name, tag = names.split(reference)
        try:
            if name != names.BASE:
                await self._refresh(names.id_for(name), tag or names.DEFAULT_TAG, has_fallback)
        except RepositoryUnreachable as error:
            return error
        return None

    async def resolve(self, reference: str) -> NamedSnapshot:
        """Return the snapshot that a name refers to, on whichever node it was made."""
        outage = await self.refresh(reference)
        try:
            return await self._database.run(names.resolve, reference)
        except NotFound as error:
            raise outage or error from None

    async def resolve_whole(self, reference: str) -> NamedSnapshot:
        """Resolve a name, and for a user's snapshot also update its handle and its bare name."""
        named = await self.resolve(reference)
        if named.name and named.recipe is None:
            for tag in (named.build_id, names.DEFAULT_TAG):
                await self.refresh(f"{named.template_id}:{tag}")
        return named

    async def _refresh(
        self, template_id: str, tag: str, has_fallback: Fallback | None = None
    ) -> None:
        """Update one tag. Concurrent callers share a lookup, if it began after they came."""
        key = documents.tag_key(template_id, tag)
        arrived = time.monotonic()
        lookup = self._lookups.setdefault(key, _Lookup())
        async with lookup.lock:
            if lookup.began_at < arrived:
                began = time.monotonic()
                await self._compare(template_id, tag, key, has_fallback)
                lookup.began_at = began

    async def _edition(self, key: str) -> str | None:
        if time.monotonic() < self._outage_until:
            raise RepositoryUnreachable(f"the repository {self._repository.objects} is away")
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._transfer.member.ready()
                return await self._repository.edition(key)
        except (TimeoutError, RepositoryUnreachable) as error:
            self._outage_until = time.monotonic() + _OUTAGE_SECONDS
            cause = str(error) or f"the repository {self._repository.objects} is slow"
            log.warning("names are taken as this node last knew them: %s", cause)
            raise RepositoryUnreachable(cause) from None

    async def _compare(
        self, template_id: str, tag: str, key: str, has_fallback: Fallback | None
    ) -> None:
        def local_state(db: Connection) -> tuple[bool, str | None]:
            """Return whether the catalog has the last word on the tag, and else its edition."""
            row = _row(db, template_id, tag)
            if _is_built_here(db, tag) or (row and not row.edition):
                return True, None
            return is_changed_here(db, template_id, tag), row and row.edition

        before = await self._database.run(local_state)
        is_settled_here, ours = before
        if is_settled_here:
            return
        if (ours or (has_fallback and await has_fallback())) and await self._edition(key) == ours:
            return
        await self._transfer.member.ready()
        commit, edition = await self._repository.load_edition(key, Commit) or (None, "")

        def record(db: Connection, _: str = "") -> None:
            if local_state(db) != before:
                return
            if commit and not commit.has_expired:
                _import_tag(db, NamedSnapshot(**commit.subject), edition)
            elif ours:
                # A name that has moved on elsewhere would keep a deleted handle alive here.
                for each in names.tags_of(db, template_id):
                    if each.tag == tag or (each.recipe is None and each.build_id == tag):
                        _drop(db, template_id, each.tag)

        if commit and not commit.has_expired:
            (await self._transfer.adopt(commit, record)).release()
        elif ours:
            await self._database.run(record)
            self._store.schedule_collection()

    async def refresh_template(self, reference: str, most: int | None = None) -> None:
        """Update up to `most` tags of a template. In an outage, those in the catalog will do."""
        if (name := names.split(reference)[0]) == names.BASE:
            return
        template_id = names.id_for(name)
        known = {
            documents.tag_key(template_id, each.tag): each.tag
            for each in await self._database.run(names.tags_of, template_id)
        }

        async def refresh(key: str) -> None:
            commit = None if key in known else await self._repository.load(key, Commit)
            tag = commit.subject["tag"] if commit else known.get(key)
            # A build stays under its ID, which is no tag.
            if tag and (most or key in known or not names.UUID.fullmatch(tag)):
                await self._refresh(template_id, tag)

        try:
            await self._transfer.member.ready()
            keys = await self._repository.keys(f"{documents.TEMPLATES}{template_id}/")
            await map_bounded(refresh, list(dict.fromkeys([*known, *keys]))[:most], _AT_ONCE)
        except RepositoryUnreachable:
            if not known:
                raise

    async def expire(self) -> None:
        """Drop the tags that have expired."""

        def drop_expired(db: Connection) -> bool:
            rows = db.execute(_EXPIRED, {"now": now()}).all()
            for row in rows:
                _drop(db, row.template_id, row.tag)
            return bool(rows)

        if await self._database.run(drop_expired):
            self._store.schedule_collection()

    async def tidy(self, days: float) -> None:
        """Forget other nodes' tags that have not been used for `days`, and update the rest."""

        def forget(db: Connection) -> list[tuple[str, str]]:
            used_at = func.max(tags.c.borrowed_at, func.coalesce(templates.c.spawned_at, 0))
            query = select(tags, used_at.label("used_at")).join(templates).order_by(used_at.desc())
            borrowed = db.execute(query.where(tags.c.borrowed_at.is_not(None))).all()
            for number, row in enumerate(borrowed):
                is_idle = number >= _MAX_BORROWED or row.used_at <= now() - days * 86400 * 10**6
                if is_idle and not is_changed_here(db, row.template_id):
                    _drop(db, row.template_id, row.tag)
            shared = select(tags.c.template_id, tags.c.tag).where(tags.c.edition.is_not(None))
            return [(row.template_id, row.tag) for row in db.execute(shared)]

        def forget_builds(db: Connection, template_id: str) -> None:
            if not names.tags_of(db, template_id) and not is_changed_here(db, template_id):
                ready = builds.c.template_id == template_id, builds.c.snapshot_id.is_not(None)
                db.execute(delete(builds).where(*ready))
                names.delete_if_empty(db, template_id)

        shared = await self._database.run(forget)
        await map_bounded(lambda each: self._refresh(*each), shared, _AT_ONCE)
        # Another node may have deleted a template that was built here.
        unnamed = ~exists().where(tags.c.template_id == templates.c.id)
        query = select(templates.c.id).where(unnamed)
        for template_id in await self._database.run(lambda db: db.scalars(query).all()):
            if not await self._repository.keys(f"{documents.TEMPLATES}{template_id}/"):
                await self._database.run(forget_builds, template_id)
        self._store.schedule_collection()
