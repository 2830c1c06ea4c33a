"""Copies the changes in a node's catalog to the cluster's database.

Triggers note each change in the transaction that makes it, so no code can forget to. They and their
table are temporary: after a restart, everything is copied again.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from contextvars import Context
from dataclasses import dataclass, field

from sqlalchemy import Connection, delete, select, text

from agentenv.cluster import assignments, catalog, nodes
from agentenv.cluster.assignments import SandboxStatus
from agentenv.cluster.catalog import Entry
from agentenv.errors import NotFound, NotRunning
from agentenv.runtime import endings, records
from agentenv.runtime.endings import Ending
from agentenv.runtime.records import Sandbox, State
from agentenv.runtime.repository_ownership import is_published
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import homes, volumes
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.snapshots import names, tree
from agentenv.storage.snapshots.records import manifest_of
from agentenv.storage.sync import shared_names
from agentenv.tasks import shield
from agentenv.templates.records import SUMMARY, summarize

_BATCH = 500
# A table, an event, and what to note: its kind, its subject and a tag.
_TRIGGERS = (
    ("sandboxes", "INSERT", "'sandbox', new.id, ''"),
    ("sandboxes", "UPDATE", "'sandbox', new.id, ''"),
    ("sandboxes", "DELETE", "'sandbox', old.id, ''"),
    ("offers", "INSERT", "'sandbox', new.sandbox_id, ''"),
    ("name_changes", "INSERT", "'change', new.template_id, new.tag"),
    ("name_changes", "DELETE", "'published', old.template_id, old.tag"),
    ("volumes", "INSERT", "'volume', new.id, ''"),
    ("volumes", "DELETE", "'volume', old.id, ''"),
)
# A snapshot of a paused sandbox gives its head a name, and so moves it in the tree.
_ON_A_NEW_NAME = "SELECT 'sandbox', id, '' FROM sandboxes WHERE head = new.snapshot_id"
_EVERYTHING = (
    "SELECT 'sandbox', id, '' FROM sandboxes",
    "SELECT 'change', template_id, tag FROM name_changes ORDER BY id",
    "SELECT 'published', template_id, tag FROM tags WHERE borrowed_at IS NULL",
    "SELECT 'volume', id, '' FROM volumes",
)
_OWN_TAGS = (
    "SELECT 'change', template_id, tag FROM tags WHERE borrowed_at IS NULL ORDER BY created_at"
)
_ADD = "INSERT INTO outbox (kind, subject, tag)"
_ADD_SANDBOX = text(f"{_ADD} VALUES ('sandbox', :id, '')")


@dataclass
class _Batch:
    last: int = 0
    # None if the node neither has it nor has ended it.
    sandboxes: dict[str, SandboxStatus | Ending | None] = field(default_factory=dict)
    # A template, a tag, whether the node has changed it, and what it now is.
    tags: list[tuple[str, str, bool, Entry | None]] = field(default_factory=list)
    # The owner of each, unless it has been deleted.
    volumes: dict[str, str | None] = field(default_factory=dict)


def _watch(db: Connection) -> None:
    db.execute(
        text("CREATE TEMP TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, kind, subject, tag)")
    )
    for table, event, values in _TRIGGERS:
        trigger = f"CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table}"
        db.execute(text(f"{trigger} BEGIN {_ADD} VALUES ({values}); END"))
    for event in ("INSERT", "UPDATE OF snapshot_id"):
        trigger = f"CREATE TEMP TRIGGER tags_{event.split()[0]} AFTER {event} ON tags"
        db.execute(text(f"{trigger} BEGIN {_ADD} {_ON_A_NEW_NAME}; END"))


def _note_and_count(db: Connection, sandbox_ids: set[str]) -> int:
    """Add sandboxes to the outbox, and return the number of its last row."""
    if sandbox_ids:
        db.execute(_ADD_SANDBOX, [{"id": sandbox_id} for sandbox_id in sandbox_ids])
    return int(db.scalar(text("SELECT max(id) FROM outbox")) or 0)


def status_of(db: Connection, sandbox: Sandbox, is_moving: bool = False) -> SandboxStatus:
    """Return what the cluster records of a sandbox in this node's catalog."""
    head = sandbox.binding.head
    platform = manifest_of(db, head).platform
    is_free = sandbox.state is State.PAUSED and is_published(db, sandbox.id)
    ancestor = tree.nearest_named(db, head)
    return SandboxStatus(
        sandbox, is_free, is_moving, ancestor, platform.model_dump() if platform else None
    )


def _write(db: Connection, node_id: str, batch: _Batch) -> None:
    nodes.require_lease(db, node_id)
    for template_id, tag, is_change, entry in batch.tags:
        if entry:
            catalog.put(db, node_id, entry, is_change=is_change)
        elif is_change:
            catalog.remove(db, template_id, tag)
    for sandbox_id, status in sorted(batch.sandboxes.items()):
        if isinstance(status, SandboxStatus):
            assignments.put(db, node_id, status)
        elif status:
            assignments.end(db, node_id, sandbox_id, status)
        else:
            assignments.release(db, node_id, sandbox_id)
    for volume_id, owner in batch.volumes.items():
        if owner is None:
            db.execute(delete(homes).filter_by(subject=f"volume {volume_id}"))
        else:
            for subject in (f"volume {volume_id}", f"volumes {owner}"):
                nodes.set_home(db, subject, node_id)


class Outbox:
    """The changes in the catalog that the cluster's database does not have yet."""

    def __init__(self, local: Database, shared: SharedDatabase, node_id: str) -> None:
        self._local = local
        self._shared = shared
        self._node_id = node_id
        self._flushed_id = 0
        # Sandboxes that are on their way to another node.
        self.moving: set[str] = set()
        self._claimed: Counter[str] = Counter()
        self._unnoted: set[str] = set()
        self._flushing = asyncio.Lock()
        self._noting = asyncio.Lock()

    async def open(self) -> None:
        """Start noting changes."""
        await self._local.run(_watch)

    def note_later(self, *sandbox_ids: str) -> None:
        """Have the next flush copy these sandboxes, though the catalog may not have changed."""
        self._unnoted.update(sandbox_ids)

    async def note_everything(self, *, is_first_time: bool) -> None:
        """Queue all of the catalog. Only the first time adds tags: others may have deleted them."""

        for query in (_OWN_TAGS, *_EVERYTHING) if is_first_time else _EVERYTHING:
            await self._local.run(Connection.execute, text(f"{_ADD} {query}"))
        self.note_later(*await self._shared.run(assignments.ids, self._node_id))

    @contextlib.asynccontextmanager
    async def withheld(self, sandbox_id: str) -> AsyncIterator[None]:
        """Keep a sandbox out of flushes during the body, in which the cluster knows better."""
        self._claimed[sandbox_id] += 1
        try:
            # A batch that is being written may have been read before now.
            async with self._flushing:
                pass
            yield
        finally:
            self._claimed -= Counter([sandbox_id])
            self.note_later(sandbox_id)

    def _sandbox(self, db: Connection, sandbox_id: str) -> SandboxStatus | Ending | None:
        try:
            return status_of(db, records.get(db, sandbox_id), sandbox_id in self.moving)
        except NotRunning:
            ended = endings.find(db, sandbox_id)
            return ended.ending if ended else None

    def _entry(self, db: Connection, template_id: str, tag: str) -> Entry | None:
        found = [each for each in names.tags_of(db, template_id) if each.tag == tag]
        if not found or found[0].name == names.BASE:
            return None
        named = found[0]
        summary = None
        with contextlib.suppress(NotFound):
            if named.recipe:
                # Its variables may be secrets, and no list shows them.
                hidden = {"manifest": {"defaults": {"environment": {"__all__"}}}}
                summary = SUMMARY.dump_python(
                    summarize(db, template_id), mode="json", exclude=hidden
                )
        platform = manifest_of(db, named.snapshot_id).platform
        return Entry(
            named,
            is_published=not shared_names.is_changed_here(db, template_id, tag),
            platform=platform.model_dump() if platform else None,
            parent_id=tree.named_ancestor(db, named.snapshot_id),
            origin_id=tree.template_under(db, named.snapshot_id),
            summary=summary,
        )

    def _read(self, db: Connection) -> _Batch:
        rows = db.execute(text(f"SELECT * FROM outbox ORDER BY id LIMIT {_BATCH}")).all()
        batch = _Batch(rows[-1].id if rows else 0)
        for kind, subject, tag in dict.fromkeys(row[1:] for row in rows):
            if kind == "volume":
                batch.volumes[subject] = db.scalar(select(volumes.c.owner).filter_by(id=subject))
            elif kind != "sandbox":
                batch.tags.append((subject, tag, kind == "change", self._entry(db, subject, tag)))
            elif subject not in self._claimed:
                batch.sandboxes[subject] = self._sandbox(db, subject)
        return batch

    async def flush(self) -> None:
        """Wait until the cluster has all that was committed before this call."""
        async with self._noting:
            noted, self._unnoted = self._unnoted, set()
            try:
                last = await self._local.run(_note_and_count, noted)
            except BaseException:
                self._unnoted |= noted
                raise
        if last:
            # The empty context makes it act as the node, and not as the owner of this request.
            flushing = self._flush_up_to(last)
            await shield(asyncio.create_task(flushing, name="a flush", context=Context()))

    async def _flush_up_to(self, last: int) -> None:
        async with self._flushing:
            while self._flushed_id < last:
                batch = await self._local.run(self._read)
                if not batch.last:
                    return
                await self._shared.run(_write, self._node_id, batch)
                done = text(f"DELETE FROM outbox WHERE id <= {batch.last}")
                await self._local.run(Connection.execute, done)
                self._flushed_id = batch.last
