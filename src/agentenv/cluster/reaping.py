"""Gives up nodes whose leases have run out. Every node and gateway tries; the database decides."""

import asyncio
import logging
import time

from sqlalchemy import Connection, delete, select, update

from agentenv.cluster import catalog, ownership, placement
from agentenv.cluster.nodes import NodeState, lapsed
from agentenv.errors import AenvError
from agentenv.runtime import endings, records
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog.cluster_schema import entries, holdings, nodes, placements
from agentenv.storage.catalog.schema import endings as ended_sandboxes
from agentenv.storage.catalog.schema import now
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, OwnershipRecord
from agentenv.storage.repository.store import Repository
from agentenv.tasks import map_bounded

log = logging.getLogger(__name__)

_LOOKS_PER_LEASE = 6
_TIDY_SECONDS = 600
_AT_ONCE = 8


def give_up(db: Connection, node_id: str) -> None:
    """What it had paused or taken stays, with no node, until the repository has been asked."""
    db.execute(update(nodes).filter_by(id=node_id).values(state=NodeState.GONE))
    running = select(placements.c.id).filter_by(node_id=node_id, state=records.State.RUNNING)
    for sandbox_id in db.scalars(running).all():
        ownership.end(db, None, sandbox_id, endings.NODE_LOST)
    db.execute(update(placements).filter_by(node_id=node_id).values(node_id=None, is_moving=False))
    db.execute(update(entries).filter_by(node_id=node_id).values(node_id=None))
    db.execute(delete(holdings).filter_by(node_id=node_id))


def _give_up_if_lapsed(db: Connection, node_id: str) -> bool:
    if is_lapsed := bool(lapsed(db, node_id)):
        give_up(db, node_id)
    return is_lapsed


def _tidy(db: Connection) -> None:
    placement.forget_old_holdings(db)
    catalog.forget_what_has_gone(db)
    db.execute(
        delete(ended_sandboxes).where(
            ended_sandboxes.c.ended_at < now() - journal.RETENTION_MICROSECONDS
        )
    )


def _end_expired(db: Connection) -> None:
    """Those that no node looks after."""
    query = select(placements.c.id).filter_by(node_id=None).where(placements.c.expires_at <= now())
    for sandbox_id in db.scalars(query).all():
        ownership.end(db, None, sandbox_id, endings.NOT_RETAINED)


class Reaper:
    def __init__(self, database: SharedDatabase, repository: Repository, lease: float) -> None:
        self._database, self._repository, self._lease = database, repository, lease

    async def _settle_sandbox(self, sandbox_id: str) -> None:
        keys = await self._repository.keys(f"{documents.SANDBOXES}{sandbox_id}/")
        turns = [turn for key in keys if (turn := OwnershipRecord.of(key))]
        orphan = {"id": sandbox_id, "node_id": None, "is_published": False}

        def work(db: Connection) -> None:
            if turns and turns[-1].kind == "paused":
                db.execute(update(placements).filter_by(**orphan).values(is_published=True))
            elif db.scalar(select(placements.c.id).filter_by(**orphan).with_for_update()):
                ownership.end(db, None, sandbox_id, endings.NODE_LOST)

        await self._database.run(work)

    async def _settle_tag(self, tag: tuple[str, str, str]) -> None:
        template_id, name, snapshot_id = tag
        commit = await self._repository.load(documents.tag_key(template_id, name), Commit)
        orphan = {"template_id": template_id, "tag": name, "node_id": None, "is_published": False}

        def work(db: Connection) -> None:
            if commit and commit.snapshot_id == snapshot_id:
                db.execute(update(entries).filter_by(**orphan).values(is_published=True))
            elif db.scalar(select(entries.c.tag).filter_by(**orphan).with_for_update()):
                catalog.remove(db, template_id, name)

        await self._database.run(work)

    async def settle_orphans(self) -> None:
        """A node may have published something, and not have lived to say so."""
        orphan = {"node_id": None, "is_published": False}
        sandboxes = select(placements.c.id).filter_by(**orphan)
        tags = select(entries.c.template_id, entries.c.tag, entries.c.snapshot_id).filter_by(
            **orphan
        )
        ids = await self._database.run(lambda db: db.scalars(sandboxes).all())
        await map_bounded(self._settle_sandbox, ids, _AT_ONCE)
        found = await self._database.run(lambda db: db.execute(tags).tuples().all())
        await map_bounded(self._settle_tag, found, _AT_ONCE)

    async def run(self) -> None:
        # Nodes could not renew their leases while the database was away, and get a whole new one.
        patient_until = time.monotonic() + self._lease
        tidied_at, has_orphans = time.monotonic(), True
        while True:
            await asyncio.sleep(self._lease / _LOOKS_PER_LEASE)
            try:
                found = await self._database.attempt(lapsed)
            except AenvError:
                patient_until = time.monotonic() + self._lease
                continue
            try:
                for node_id in found if time.monotonic() > patient_until else ():
                    if await self._database.run(_give_up_if_lapsed, node_id):
                        log.warning("node %s is lost: its lease has run out", node_id[:12])
                        has_orphans = True
                await self._database.run(_end_expired)
                if time.monotonic() > tidied_at + _TIDY_SECONDS:
                    await self._database.run(_tidy)
                    tidied_at, has_orphans = time.monotonic(), True
                if has_orphans:
                    await self.settle_orphans()
                    has_orphans = False
            except AenvError as error:
                log.warning("cannot clear up after a node: %s", error)
