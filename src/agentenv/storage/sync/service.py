"""Assembles all that connects a node to its repository, and runs its background work."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Row, exists, select

from agentenv.background import RetryQueue, Tasks
from agentenv.config import Settings
from agentenv.config.storage import Durability
from agentenv.errors import RepositoryAccessDenied, RepositoryUnreachable, prefix_errors
from agentenv.storage.catalog.schema import layers, tags
from agentenv.storage.layers.copies import Source
from agentenv.storage.layers.store import as_storage_errors
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Document, Packed, Trace
from agentenv.storage.repository.maintenance import GarbageCollection
from agentenv.storage.repository.store import Repository
from agentenv.storage.snapshots.names import NamedSnapshot, id_for, split
from agentenv.storage.snapshots.records import UNPUBLISHED, LayerState
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.sync.membership import Membership
from agentenv.storage.sync.shared_names import SharedNames
from agentenv.storage.sync.transfer import PackedSource, SnapshotTransfer, Sources

log = logging.getLogger(__name__)

_JOIN_SECONDS = 15
_EXPIRY_SECONDS = 1
TIDY_SECONDS = 3600
_LAST_COLLECTION = "schedule/collection"
_OFFLOADED_AT_ONCE = 8


def jittered(seconds: float) -> Callable[[], float]:
    """Return a varying interval, so that nodes that were started together do not work in step."""
    return lambda: seconds * random.uniform(0.5, 1)


class RepositorySync:
    """A node's connection to its repository."""

    def __init__(
        self,
        store: SnapshotStore,
        settings: Settings,
        open_in_registry: Callable[[Row[Any]], Source],
    ) -> None:
        self._store = store
        self._settings = settings
        self.repository = Repository.of(settings)
        self.member = Membership(store, self.repository, settings.home_path)
        self.sources = Sources(store, self.repository)
        self.transfer = SnapshotTransfer(store, self.repository, self.member, self.sources)
        self.names = SharedNames(self.transfer)
        self._open_in_registry = open_in_registry
        self._tasks = Tasks()

    def source_for(self, place: Packed | Row[Any]) -> Source:
        """Return the reader of a layer that is in the repository, or in a registry."""
        if isinstance(place, Packed):
            return PackedSource(self.sources, place)
        return self._open_in_registry(place)

    async def open(self) -> None:
        """Join the repository. If it is only unreachable, the node starts without it."""
        if self._settings.p2p.enabled:
            from agentenv.storage.repository.peers import Peers

            self.sources.peers = Peers(self._settings.p2p, self.repository, self.sources.serve)
            self.member.addresses = await self.sources.peers.open(self.member.secret)
        try:
            async with asyncio.timeout(_JOIN_SECONDS):
                await self.member.ready()
        except RepositoryAccessDenied:
            raise
        except (RepositoryUnreachable, TimeoutError) as error:
            log.warning("starting without the repository: %s", str(error) or "it is slow")

    def start(self) -> None:
        """Start publishing, expiring and collecting in the background."""
        for queue in (
            self.names.backlog,
            RetryQueue("unpinning", self.member.needless_pins, self.member.unpin),
            RetryQueue("moving out layer", self._layers_to_offload, self.transfer.upload),
        ):
            self._tasks.supervise(queue.run, queue.name)
        self._tasks.every(jittered(_EXPIRY_SECONDS), self.names.expire, "expiring snapshots")
        for chore in (self.member.join, self.tidy):
            self._tasks.every(jittered(TIDY_SECONDS), chore, "tidying the repository")
        self._tasks.supervise(self._publish_traces, "publishing traces")
        if seconds := self._settings.snapshot.gc_interval_secs:
            self._tasks.every(jittered(seconds), self._collect_if_due, "collecting the repository")

    async def stop(self) -> None:
        """Stop the background work. The next server takes up what is left."""
        await self._tasks.cancel()

    async def close(self) -> None:
        """Stop the background work, and stop serving peers."""
        await self.stop()
        self.member.close()
        if self.sources.peers:
            await self.sources.peers.close()

    async def wait(self, named: NamedSnapshot, goal: Durability | None) -> None:
        """Wait until a snapshot is as safe as `goal`, or else the settings, say."""
        if not goal:
            goal = self._settings.snapshot.wait_for
            # A cluster is expected to outlive any of its nodes.
            goal = "published" if goal == "durable" and self._settings.database_url else goal
        if goal != "usable":
            await self._store.wait_until_durable(named.snapshot_id)
        if goal == "published":
            with prefix_errors("the snapshot is durable but not yet published"):
                await self.names.backlog.finish(named.template_id)

    async def publish_tags(self, reference: str) -> None:
        """Wait until changed tags are published, if a setting or being in a cluster asks for it."""
        if self._settings.snapshot.wait_for == "published" or self._settings.database_url:
            with prefix_errors("it is done on this node, but not yet published"):
                await self.names.backlog.finish(id_for(split(reference)[0]))

    async def tidy(self, days: float | None = None) -> None:
        """Forget other nodes' tags that have not been used for `days`."""
        await self.names.tidy(self._settings.template.cache_days if days is None else days)

    async def _collect_if_due(self) -> None:
        """Collect the repository's garbage, unless another node has just done so."""
        settings = self._settings.snapshot
        await self.member.ready()
        async for entry in self.repository.objects.list("schedule/"):
            if entry.modified > time.time() - settings.gc_interval_secs / 2:
                return
        await self.repository.save(_LAST_COLLECTION, Document())
        await self._collect()

    async def _collect(self) -> None:
        report = await self._collection().run()
        if report.deleted:
            log.info("a collection deleted %d objects of the repository", len(report.deleted))

    def _collection(self) -> GarbageCollection:
        return GarbageCollection(self.repository, self._settings.snapshot.forget_nodes_days)

    async def garbage_bytes(self) -> int:
        """Return how much a collection of the repository would delete."""
        await self.member.ready()
        return sum((await self._collection().garbage()).values())

    async def make_room(self) -> None:
        """Delete what is deleted from the repository too, if that shares the node's disk."""
        settings = self._settings
        if settings.snapshot.repository_backend != "posix_fs" or not self.member.has_joined:
            return
        with as_storage_errors("look at the repository's disk"):
            places = settings.snapshot_store, settings.home_path
            store, home = [await asyncio.to_thread(place.stat) for place in places]
        if store.st_dev == home.st_dev:
            await self.names.publish_deletions()
            for key in await self.member.needless_pins():
                await self.member.unpin(key)
            await self._collect()

    async def _layers_to_offload(self) -> list[str]:
        """Return the largest unpublished layers, named or not, once they crowd the cache."""
        if self._store.cache.unpublished <= self._store.cache.limit / 2:
            return []
        query = select(layers.c.id).where(UNPUBLISHED, layers.c.state == LayerState.DURABLE)
        query = query.order_by(layers.c.stored_bytes.desc()).limit(_OFFLOADED_AT_ONCE)
        return await self._store.database.run(lambda db: list(db.scalars(query)))

    async def _publish_traces(self) -> None:
        while True:
            snapshot_id, units = await self._store.traces.recorded.get()
            is_published = exists().where(tags.c.snapshot_id == snapshot_id, tags.c.edition != "")
            if await self._store.database.run(Connection.scalar, select(is_published)):
                await self.repository.save(documents.TRACES + snapshot_id, Trace(units=units))
