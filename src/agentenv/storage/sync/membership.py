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
from agentenv.tasks import gather_all, map_bounded, shield

log = logging.getLogger(__name__)

_AT_ONCE = 16
_PINS_WITHOUT_LAYERS = select(pins).where(~exists().where(layers.c.id == pins.c.layer_id))


def _stored_key(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        with durable.creating(path) as partial:
            partial.touch(0o600)
            partial.write_text(f"{secrets.token_hex(32)}\n")
    with contextlib.suppress(ValueError):
        key = bytes.fromhex(path.read_text(encoding="utf-8-sig"))
        if len(key) == 32:
            return key
    raise ConfigError(f"{path} is not 64 hexadecimal digits; delete it to have a new one made")


def _facts(db: Connection) -> dict[str, str]:
    return {row.name: row.value for row in db.execute(select(facts))}


def _set_facts(db: Connection, /, **values: str) -> None:
    db.execute(delete(facts).where(facts.c.name.in_(values)))
    db.execute(insert(facts), [{"name": name, "value": value} for name, value in values.items()])


def _published(db: Connection) -> dict[str, str]:
    query = select(layers.c.id, layers.c.digest).where(layers.c.digest.is_not(None))
    return {row.id: row.digest for row in db.execute(query)}


def _unpublish(db: Connection, layer_ids: list[str]) -> None:
    for layer_id in layer_ids:
        db.execute(update(layers).filter_by(id=layer_id).values(digest=None, packed=None))


class Membership:
    """This node as a member of the repository. Its pins keep layers from being collected."""

    def __init__(self, store: SnapshotStore, repository: Repository, home: Path) -> None:
        self._store = store
        self._database = store.database
        self._repository = repository
        self._key_path = home / "secrets" / "node-key"
        self.addresses: list[str] = []
        self.has_joined = self._has_seen_repository = False
        self._joining: asyncio.Task[None] | None = None
        # Layers that are being pinned, and may not be in the catalog yet.
        self._pinning: Counter[str] = Counter()

    @functools.cached_property
    def secret(self) -> bytes:
        """The node's private key, which is made on first use."""
        return _stored_key(self._key_path)

    @functools.cached_property
    def node_id(self) -> str:
        """The node's ID: its public key in hexadecimal."""
        key = Ed25519PrivateKey.from_private_bytes(self.secret)
        return key.public_key().public_bytes_raw().hex()

    async def ready(self) -> None:
        """Join, unless that is done. Call it before writing, or believing that a key is absent."""
        if not self.has_joined:
            if not self._joining or self._joining.done():
                self._joining = asyncio.create_task(self.join(), name="joining")
            await shield(self._joining)

    def close(self) -> None:
        """Cancel an attempt to join."""
        if self._joining:
            self._joining.cancel()

    async def join(self) -> None:
        """Write the node's record. This is repeated, so that collections go on heeding its pins."""
        repository = self._repository
        known = await self._database.run(_facts)
        if known.get("repository") not in await repository.identities(create=False):
            if self._has_seen_repository:
                self.has_joined = False
                raise RepositoryUnreachable(f"the repository {repository.objects} has gone")
            await self._switch_repository()
        self._has_seen_repository = True
        key = documents.NODES + self.node_id
        is_known = await repository.objects.exists(key) and known.get("node") == self.node_id
        if not is_known:
            await self._database.run(_set_facts, node="")
        await repository.replace(key, NodeDocument(host=platform.node(), addresses=self.addresses))
        if not is_known:
            await repository.wait_for_collections(None)
            await self._pin_again()
            await self._database.run(_set_facts, node=self.node_id)
        self.has_joined = True

    async def _switch_repository(self) -> None:
        """Forget what was published to another repository, so that all is published again."""
        published = await self._database.run(_published)
        if not all(map(self._store.cache.is_whole, published)):
            raise ConfigError(
                f"{self._repository.objects} is not the repository that this home has used, and"
                " some of its layers are only in that one; copy that one's content here, into an"
                " empty place"
            )
        identity, *_ = await self._repository.identities(create=True)

        def forget_old(db: Connection) -> None:
            _unpublish(db, list(published))
            db.execute(delete(pins))
            db.execute(delete(offers))
            names.publish_all_again(db)
            _set_facts(db, repository=identity)

        async with self._store.cache.whole(published):
            await self._database.run(forget_old)
            await self._database.sync()
            self._store.cache.disown(published)

    async def _pin_again(self) -> None:
        """Pin all published layers, for a node that has a new key or has been forgotten."""
        published = await self._database.run(_published)
        cache = self._store.cache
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
        """Keep the layers' pins during the body. Afterwards only the catalog's layers keep any."""
        mine = Counter(layer_ids.keys())
        self._pinning += mine
        try:
            yield
        finally:
            self._pinning -= mine

    async def pin(self, digests: Mapping[str, str]) -> None:
        """Pin layers, given as digests by ID. An object that exists when this returns will stay."""
        keys = {documents.pin_key(digests[id_], self.node_id, id_): id_ for id_ in digests}

        def record(db: Connection) -> None:
            for key, layer_id in keys.items():
                db.execute(delete(pins).filter_by(key=key))
                db.execute(insert(pins), {"key": key, "layer_id": layer_id})

        if keys:
            await self._database.run(record)
            await map_bounded(
                lambda key: self._repository.objects.write(key, b""), list(keys), _AT_ONCE
            )
            await self._repository.wait_for_collections(
                {documents.LAYERS + digest for digest in digests.values()}
            )

    async def needless_pins(self) -> list[str]:
        """Return the keys of the pins whose layers have left the catalog."""

        def find(db: Connection) -> list[str]:
            rows = db.execute(_PINS_WITHOUT_LAYERS)
            return [row.key for row in rows if row.layer_id not in self._pinning]

        return await self._database.run(find)

    async def unpin(self, key: str) -> None:
        """Delete a pin from the repository and the catalog."""
        # Or a crash could bring back a layer that has no pin.
        await gather_all(self.ready(), self._database.sync())
        await self._repository.objects.delete(key)
        await self._database.run(lambda db: db.execute(delete(pins).filter_by(key=key)))
