"""Keeps the node's tags and the repository's alike: ours are published, and theirs looked up."""

import asyncio
import contextlib
import logging
import math
import re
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

_BUILD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# For a tag that the node has: how long to wait for the repository, and then to do without it.
_CHECK_SECONDS = 2
_OUTAGE_SECONDS = 10
_AT_ONCE = 8
_MOST_BORROWED = 10_000
_BATCH = 1000

# Built once, since every start from a name runs them.
_TAG = select(tags).filter_by(template_id=bindparam("id"), tag=bindparam("tag"))
_ANY_CHANGE = select(name_changes.c.id).filter_by(template_id=bindparam("id")).limit(1)
_TAG_CHANGE = _ANY_CHANGE.where(name_changes.c.tag.in_([bindparam("tag"), names.EVERY_TAG]))

# Whether the caller could do without a name that the catalog lacks.
Fallback = Callable[[], Awaitable[bool]]


def _row(db: Connection, template_id: str, tag: str) -> Row[Any] | None:
    return db.execute(_TAG, {"id": template_id, "tag": tag}).first()


def is_changed_here(db: Connection, template_id: str, tag: str | None = None) -> bool:
    query = _TAG_CHANGE if tag else _ANY_CHANGE
    return db.scalar(query, {"id": template_id, "tag": tag}) is not None


def _is_built_here(db: Connection, tag: str) -> bool:
    if not _BUILD_ID.fullmatch(tag):
        return False
    ready = builds.c.id == tag, builds.c.snapshot_id.is_not(None)
    return bool(db.scalar(select(exists().where(*ready))))


def _drop(db: Connection, template_id: str, tag: str) -> None:
    """From the catalog alone."""
    db.execute(delete(tags).filter_by(template_id=template_id, tag=tag))
    names.delete_if_empty(db, template_id)


def _take_in(db: Connection, tagged: NamedSnapshot, edition: str) -> None:
    template = db.execute(select(templates).filter_by(id=tagged.template_id)).first()
    others = {each.tag for each in names.tags_of(db, tagged.template_id)} - {tagged.tag}
    if template and others and (template.recipe is None) != (tagged.recipe is None):
        raise Conflict(f"'{tagged.name}' is a snapshot on one node, and a template on another")
    if template:
        db.execute(update(templates).filter_by(id=template.id).values(recipe=tagged.recipe))
    else:
        values = {"id": tagged.template_id, "name": tagged.name, "recipe": tagged.recipe}
        values |= {"owner": tagged.owner}
        db.execute(insert(templates), {**values, "created_at": tagged.created_at, "spawn_count": 0})
    names.put_tag(db, tagged, edition=edition, borrowed_at=now())


@dataclass
class _Lookup:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began_at: float = -math.inf


class SharedNames:
    def __init__(self, exchange: SnapshotTransfer) -> None:
        self._transfer, self._repository = exchange, exchange.repository
        self._store, self._database = exchange.store, exchange.store.database
        self.backlog = RetryQueue("publishing template", self._due, self._publish)
        self._lookups: weakref.WeakValueDictionary[str, _Lookup] = weakref.WeakValueDictionary()
        self._away_until = 0.0

    async def publish_all(self) -> None:
        while due := await self._due(is_urgent=True):
            await map_bounded(self._publish, due, _AT_ONCE)

    async def finish_all(self) -> None:
        """Like `publish_all`, while the backlog runs."""
        while due := await self._due(is_urgent=True):
            await map_bounded(self.backlog.finish, due, _AT_ONCE)

    async def _due(self, *, is_urgent: bool = False) -> list[str]:
        changes = name_changes.c
        delay = 0 if is_urgent else self._store.settings.publish_delay_secs * 10**6
        query = select(changes.template_id).where(changes.time <= now() - delay)
        query = query.group_by(changes.template_id).order_by(func.min(changes.id)).limit(_BATCH)
        return await self._database.run(lambda db: list(db.scalars(query)))

    async def is_published(self, tagged: NamedSnapshot) -> bool:
        is_changed = await self._database.run(is_changed_here, tagged.template_id, tagged.tag)
        return tagged.name != names.BASE and not is_changed

    async def _publish(self, template_id: str) -> None:
        query = select(name_changes).filter_by(template_id=template_id).order_by(name_changes.c.id)
        for change in await self._database.run(lambda db: db.execute(query).all()):
            await self._transfer.member.ready()
            if change.tag == names.EVERY_TAG:
                keys = await self._repository.keys(f"{documents.TEMPLATES}{template_id}/")
                await map_bounded(self._repository.objects.delete, keys, _AT_ONCE)
            else:
                await self._publish_tag(template_id, change.tag)
            done = delete(name_changes).filter_by(id=change.id)
            await self._database.run(lambda db, done=done: db.execute(done))  # type: ignore[misc]

    async def _publish_tag(self, template_id: str, tag: str) -> None:
        """As it is now."""
        key, tagged = documents.tag_key(template_id, tag), None
        with contextlib.suppress(NotFound):
            tagged = await self._database.run(names.resolve_in, template_id, tag)
        if not tagged:
            return await self._repository.objects.delete(key)
        with self._store.refs.take(tagged.snapshot_id):
            try:
                commit = await self._transfer.export(tagged.snapshot_id)
            except (NotFound, SnapshotLost):
                # If it has changed again, a later entry says so.
                return None
            subject = asdict(tagged) | {"tag": tag}
            if not tagged.owner:
                # Nodes of the first release can then still read it.
                del subject["owner"]
            changes = {"subject": subject, "expires_at": tagged.expires_at}
            edition = await self._repository.replace(key, commit.model_copy(update=changes))
        mark = update(tags).filter_by(template_id=template_id, tag=tag).values(edition=edition)
        await self._database.run(lambda db: db.execute(mark))
        return None

    async def refresh(
        self, reference: str, *, has_fallback: Fallback | None = None
    ) -> RepositoryUnreachable | None:
        """Before a name is resolved. If the repository is away, the catalog is left as it is, and
        the caller raises the result unless the catalog has the name, or it has a fallback."""
        name, tag = names.split(reference)
        try:
            if name != names.BASE:
                await self._refresh(names.id_for(name), tag or names.DEFAULT_TAG, has_fallback)
        except RepositoryUnreachable as error:
            return error
        return None

    async def resolve(self, reference: str) -> NamedSnapshot:
        outage = await self.refresh(reference)
        try:
            return await self._database.run(names.resolve, reference)
        except NotFound as error:
            raise outage or error from None

    async def _refresh(
        self, template_id: str, tag: str, has_fallback: Fallback | None = None
    ) -> None:
        """Those who ask at once share a look, if it began after they came."""
        key, arrived = documents.tag_key(template_id, tag), time.monotonic()
        lookup = self._lookups.setdefault(key, _Lookup())
        async with lookup.lock:
            if lookup.began_at < arrived:
                began = time.monotonic()
                await self._compare(template_id, tag, key, has_fallback)
                lookup.began_at = began

    async def _edition(self, key: str) -> str | None:
        if time.monotonic() < self._away_until:
            raise RepositoryUnreachable(f"the repository {self._repository.objects} is away")
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._transfer.member.ready()
                return await self._repository.edition(key)
        except (TimeoutError, RepositoryUnreachable) as error:
            self._away_until = time.monotonic() + _OUTAGE_SECONDS
            cause = str(error) or f"the repository {self._repository.objects} is slow"
            log.warning("names are taken as this node last knew them: %s", cause)
            raise RepositoryUnreachable(cause) from None

    async def _compare(
        self, template_id: str, tag: str, key: str, has_fallback: Fallback | None
    ) -> None:
        def look(db: Connection) -> tuple[bool, str | None]:
            """Whether the node's word stands, and the edition that it has."""
            row = _row(db, template_id, tag)
            if _is_built_here(db, tag) or (row and not row.edition):
                return True, None
            return is_changed_here(db, template_id, tag), row and row.edition

        stands, ours = before = await self._database.run(look)
        if stands:
            return
        if (ours or (has_fallback and await has_fallback())) and await self._edition(key) == ours:
            return
        await self._transfer.member.ready()
        found = await self._repository.load_edition(key, Commit)

        def record(db: Connection, _: str = "") -> None:
            if look(db) != before:
                return
            if found and not found[0].has_expired:
                _take_in(db, NamedSnapshot(**found[0].subject), found[1])
            elif ours:
                _drop(db, template_id, tag)

        if found and not found[0].has_expired:
            (await self._transfer.adopt(found[0], record)).release()
        elif ours:
            await self._database.run(record)
            self._store.schedule_collection()

    async def refresh_template(self, reference: str, most: int | None = None) -> None:
        """All its tags, for a route that lists them. If the repository is away and the catalog has
        the template, that will do."""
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
            if tag and (most or key in known or not _BUILD_ID.fullmatch(tag)):
                await self._refresh(template_id, tag)

        try:
            await self._transfer.member.ready()
            keys = await self._repository.keys(f"{documents.TEMPLATES}{template_id}/")
            await map_bounded(refresh, list(dict.fromkeys([*known, *keys]))[:most], _AT_ONCE)
        except RepositoryUnreachable:
            if not known:
                raise

    async def expire(self) -> None:
        def work(db: Connection) -> bool:
            rows = db.execute(select(tags).where(tags.c.expires_at <= now())).all()
            for row in rows:
                _drop(db, row.template_id, row.tag)
            return bool(rows)

        if await self._database.run(work):
            self._store.schedule_collection()

    async def tidy(self, days: float) -> None:
        """Forgets the other nodes' tags that are not used here, and checks the rest."""

        def forget(db: Connection) -> list[tuple[str, str]]:
            used_at = func.max(tags.c.borrowed_at, func.coalesce(templates.c.spawned_at, 0))
            query = select(tags, used_at.label("used_at")).join(templates).order_by(used_at.desc())
            borrowed = db.execute(query.where(tags.c.borrowed_at.is_not(None))).all()
            for number, row in enumerate(borrowed):
                is_idle = number >= _MOST_BORROWED or row.used_at <= now() - days * 86400 * 10**6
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
        untagged = ~exists().where(tags.c.template_id == templates.c.id)
        query = select(templates.c.id).where(untagged)
        for template_id in await self._database.run(lambda db: db.scalars(query).all()):
            if not await self._repository.keys(f"{documents.TEMPLATES}{template_id}/"):
                await self._database.run(forget_builds, template_id)
        self._store.schedule_collection()
