"""A node's place in a repository: its key, its record there, and the pins on its layers."""

import asyncio
import contextlib
import functools
import logging
import platform
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, delete, exists, insert, select, update

from agentenv.errors import ConfigError, RepositoryUnreachable
from agentenv.host import durable
from agentenv.storage.catalog.schema import facts, layers, offers, pins
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import NodeDocument
from agentenv.storage.repository.store import Repository
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.tasks import gather_all, map_bounded

log = logging.getLogger(__name__)

_AT_ONCE = 16


def _stored_key(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        with durable.creating(path) as partial:
            partial.touch(0o600)
            partial.write_text(f"{secrets.token_hex(32)}\n")
    with contextlib.suppress(ValueError):
        if len(key := bytes.fromhex(path.read_text(encoding="utf-8-sig"))) == 32:
            return key
    raise ConfigError(f"{path} is not 64 hexadecimal digits; delete it to have a new one made")


def _facts(db: Connection) -> dict[str, str]:
    return {row.name: row.value for row in db.execute(select(facts))}


def _note(db: Connection, /, **values: str) -> None:
    db.execute(delete(facts).where(facts.c.name.in_(values)))
    db.execute(insert(facts), [{"name": name, "value": value} for name, value in values.items()])


def _published(db: Connection) -> dict[str, str]:
    query = select(layers.c.id, layers.c.digest).where(layers.c.digest.is_not(None))
    return {row.id: row.digest for row in db.execute(query)}


def _unpublish(db: Connection, layer_ids: list[str]) -> None:
    for layer_id in layer_ids:
        db.execute(update(layers).filter_by(id=layer_id).values(digest=None, packed=None))


class Membership:
    def __init__(self, store: SnapshotStore, repository: Repository, home: Path) -> None:
        self._store, self._database, self._repository = store, store.database, repository
        self._key_path = home / "secrets" / "node-key"
        self.addresses: list[str] = []
        self.has_joined = self._was_there = False
        self._joining: asyncio.Task[None] | None = None
        # Layers that are being pinned, and may not be in the catalog yet.
        self._pinning: Counter[str] = Counter()

    @functools.cached_property
    def secret(self) -> bytes:
        return _stored_key(self._key_path)

    @functools.cached_property
    def node_id(self) -> str:
        return (
            Ed25519PrivateKey.from_private_bytes(self.secret).public_key().public_bytes_raw().hex()
        )

    async def ready(self) -> None:
        """Before anything is written to the repository, or its silence is believed."""
        if not self.has_joined:
            if not self._joining or self._joining.done():
                self._joining = asyncio.create_task(self.join(), name="joining")
                self._joining.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._joining)

    def close(self) -> None:
        if self._joining:
            self._joining.cancel()

    async def join(self) -> None:
        """Repeated now and then, so that collections go on respecting its pins."""
        repository, known = self._repository, await self._database.run(_facts)
        if known.get("repository") not in await repository.identities(create=False):
            if self._was_there:
                self.has_joined = False
                raise RepositoryUnreachable(f"the repository {repository.objects} has gone")
            await self._move()
        self._was_there = True
        key = documents.NODES + self.node_id
        is_known = await repository.objects.exists(key) and known.get("node") == self.node_id
        if not is_known:
            await self._database.run(_note, node="")
        await repository.replace(key, NodeDocument(host=platform.node(), addresses=self.addresses))
        if not is_known:
            await repository.wait_for_collections(None)
            await self._pin_again()
            await self._database.run(_note, node=self.node_id)
        self.has_joined = True

    async def _move(self) -> None:
        published = await self._database.run(_published)
        if not all(map(self._store.cache.is_whole, published)):
            raise ConfigError(
                f"{self._repository.objects} is not the repository that this home has used, and"
                " some of its layers are only in that one; copy that one's content here, into an"
                " empty place"
            )
        identity, *_ = await self._repository.identities(create=True)

        def move(db: Connection) -> None:
            _unpublish(db, list(published))
            db.execute(delete(pins))
            db.execute(delete(offers))
            names.publish_all_again(db)
            _note(db, repository=identity)

        async with self._store.cache.whole(published):
            await self._database.run(move)
            await self._database.sync()
            self._store.cache.disown(published)

    async def _pin_again(self) -> None:
        """For a node that has a new key, or was silent for so long that it was forgotten."""
        published, cache = await self._database.run(_published), self._store.cache
        with self.pinning(published):
            await self.pin(published)

        async def check(layer_id: str) -> None:
            if not await self._repository.objects.exists(documents.LAYERS + published[layer_id]):
                log.warning("layer %s was collected while this node was away", layer_id)
                if cache.is_whole(layer_id):
                    async with cache.whole([layer_id]):
                        await self._database.run(_unpublish, [layer_id])
                        cache.disown([layer_id])

        await map_bounded(check, list(published), _AT_ONCE)

    @contextlib.contextmanager
    def pinning(self, layer_ids: Mapping[str, str]) -> Iterator[None]:
        """Afterwards a pin stays only if the catalog has its layer."""
        self._pinning += (mine := Counter(layer_ids.keys()))
        try:
            yield
        finally:
            self._pinning -= mine

    async def pin(self, digests: Mapping[str, str]) -> None:
        """By their layers' IDs. An object that is there when this returns will stay."""
        keys = {
            documents.pin_key(digest, self.node_id, id_): id_ for id_, digest in digests.items()
        }

        def note(db: Connection) -> None:
            for key, layer_id in keys.items():
                db.execute(delete(pins).filter_by(key=key))
                db.execute(insert(pins), {"key": key, "layer_id": layer_id})

        if keys:
            await self._database.run(note)
            await map_bounded(
                lambda key: self._repository.objects.write(key, b""), list(keys), _AT_ONCE
            )
            await self._repository.wait_for_collections(
                {documents.LAYERS + digest for digest in digests.values()}
            )

    async def needless_pins(self) -> list[str]:
        def find(db: Connection) -> list[str]:
            rows = db.execute(select(pins).where(~exists().where(layers.c.id == pins.c.layer_id)))
            return [row.key for row in rows if row.layer_id not in self._pinning]

        return await self._database.run(find)

    async def unpin(self, key: str) -> None:
        # Or a crash could bring back a layer that has no pin.
        await gather_all(self.ready(), self._database.sync())
        await self._repository.objects.delete(key)
        await self._database.run(lambda db: db.execute(delete(pins).filter_by(key=key)))
