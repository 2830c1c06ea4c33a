"""Gives up nodes whose leases have run out. Every node and gateway tries; the database decides."""

import logging
import time
from functools import partial

from sqlalchemy import Connection, delete, select, update

from agentenv.background import Tasks
from agentenv.cluster import assignments, catalog, scheduler
from agentenv.cluster.nodes import NodeState, lapsed
from agentenv.errors import AenvError
from agentenv.runtime import endings, records
from agentenv.runtime.telemetry import transcript
from agentenv.storage.catalog.schema import endings as ended_sandboxes
from agentenv.storage.catalog.schema import entries, holdings, nodes, now, placements
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit
from agentenv.storage.repository.store import Repository
from agentenv.tasks import map_bounded

log = logging.getLogger(__name__)

_LOOKS_PER_LEASE = 6
_TIDY_SECONDS = 600
_AT_ONCE = 8
# A row whose node has gone without saying that it had published the data.
_ORPHAN = {"node_id": None, "is_published": False}


def give_up(db: Connection, node_id: str) -> None:
    """End a node's running sandboxes. Its paused ones and its tags stay, with no node."""
    db.execute(update(nodes).filter_by(id=node_id).values(state=NodeState.GONE))
    running = select(placements.c.id).filter_by(node_id=node_id, state=records.State.RUNNING)
    for sandbox_id in db.scalars(running).all():
        assignments.end(db, None, sandbox_id, endings.NODE_LOST)
    db.execute(update(placements).filter_by(node_id=node_id).values(node_id=None, is_moving=False))
    db.execute(update(entries).filter_by(node_id=node_id).values(node_id=None))
    db.execute(delete(holdings).filter_by(node_id=node_id))


def _suspect_lapsed(db: Connection) -> set[str]:
    """Return the nodes whose leases have run out, after proving that they could have renewed."""
    node_ids = lapsed(db)
    if node_ids:
        # The write is the proof: a database that is read-only or full refuses it too.
        db.execute(update(nodes).where(nodes.c.id.in_(node_ids)).values(room=0))
    return set(node_ids)


def _give_up_if_lapsed(db: Connection, node_id: str) -> bool:
    is_lapsed = bool(lapsed(db, node_id))
    if is_lapsed:
        give_up(db, node_id)
    return is_lapsed


def _tidy(db: Connection) -> None:
    scheduler.forget_old_holdings(db)
    catalog.delete_stale(db)
    oldest = now() - transcript.RETENTION_MICROSECONDS
    db.execute(delete(ended_sandboxes).where(ended_sandboxes.c.ended_at < oldest))


def _end_expired(db: Connection) -> None:
    """End the paused sandboxes whose retention is over, and that no node looks after."""
    query = select(placements.c.id).filter_by(node_id=None).where(placements.c.expires_at <= now())
    for sandbox_id in db.scalars(query).all():
        assignments.end(db, None, sandbox_id, endings.NOT_RETAINED)


class Reaper:
    """The background work that clears up after lost nodes."""

    def __init__(self, database: SharedDatabase, repository: Repository, lease: float) -> None:
        self._database = database
        self._repository = repository
        self._lease = lease
        # Nodes cannot renew their leases while the database is away, so they get a whole new one.
        self._patient_until = 0.0
        # A node is given up at the second look that finds it silent, so it has had time to renew.
        self._suspects: set[str] = set()
        self._tidied_at = time.monotonic()
        self._may_have_orphans = True

    async def _settle_sandbox(self, sandbox_id: str) -> None:
        history = await self._repository.ownership_records(sandbox_id)
        orphan = {"id": sandbox_id, **_ORPHAN}

        def settle(db: Connection) -> None:
            if history and history[-1].kind == "paused":
                db.execute(update(placements).filter_by(**orphan).values(is_published=True))
            elif db.scalar(select(placements.c.id).filter_by(**orphan).with_for_update()):
                assignments.end(db, None, sandbox_id, endings.NODE_LOST)

        await self._database.run(settle)

    async def _settle_tag(self, tag: tuple[str, str, str]) -> None:
        template_id, name, snapshot_id = tag
        commit = await self._repository.load(documents.tag_key(template_id, name), Commit)
        orphan = {"template_id": template_id, "tag": name, **_ORPHAN}

        def settle(db: Connection) -> None:
            if commit and commit.snapshot_id == snapshot_id:
                db.execute(update(entries).filter_by(**orphan).values(is_published=True))
            elif db.scalar(select(entries.c.tag).filter_by(**orphan).with_for_update()):
                catalog.remove(db, template_id, name)

        await self._database.run(settle)

    async def settle_orphans(self) -> None:
        """Keep what a lost node had published without saying so, and drop its other rows."""
        sandboxes = select(placements.c.id).filter_by(**_ORPHAN)
        columns = entries.c.template_id, entries.c.tag, entries.c.snapshot_id
        tags = select(*columns).filter_by(**_ORPHAN)
        ids = await self._database.run(lambda db: db.scalars(sandboxes).all())
        await map_bounded(self._settle_sandbox, ids, _AT_ONCE)
        found = await self._database.run(lambda db: db.execute(tags).all())
        await map_bounded(self._settle_tag, found, _AT_ONCE)

    async def _give_up_silent_nodes(self) -> None:
        earlier, self._suspects = self._suspects, await self._database.attempt(_suspect_lapsed)
        if time.monotonic() > self._patient_until:
            for node_id in sorted(earlier & self._suspects):
                if await self._database.attempt(partial(_give_up_if_lapsed, node_id=node_id)):
                    log.warning("node %s is lost: its lease has run out", node_id[:12])
                    self._may_have_orphans = True

    async def _reap(self) -> None:
        try:
            await self._give_up_silent_nodes()
        except AenvError:
            self._patient_until, self._suspects = time.monotonic() + self._lease, set()
            raise
        await self._database.run(_end_expired)
        if time.monotonic() > self._tidied_at + _TIDY_SECONDS:
            await self._database.run(_tidy)
            self._tidied_at = time.monotonic()
            self._may_have_orphans = True
        if self._may_have_orphans:
            await self.settle_orphans()
            self._may_have_orphans = False

    async def run(self) -> None:
        """Look for lost nodes several times in each lease, for ever."""
        self._patient_until = time.monotonic() + self._lease
        await Tasks().every(self._lease / _LOOKS_PER_LEASE, self._reap, "looking for lost nodes")
