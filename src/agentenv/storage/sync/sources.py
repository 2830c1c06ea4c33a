"""Where the chunks of published layers come from: peers if there are any, then the repository."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sqlalchemy import select

from agentenv.storage.catalog.schema import layers
from agentenv.storage.repository.documents import Packed
from agentenv.storage.repository.packs import Pack
from agentenv.storage.repository.store import Repository
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.tasks import logging_failure

if TYPE_CHECKING:
    from agentenv.storage.repository.peers import Peers

_OPEN_PACKS = 512


class Sources:
    """Fetches chunks of published layers for the cache."""

    def __init__(self, store: SnapshotStore, repository: Repository) -> None:
        self._store = store
        self._repository = repository
        self.peers: Peers | None = None
        # Uncompressed bytes that have been fetched, by where they came from.
        self.fetched: Counter[str] = Counter(repository=0, peers=0)
        # Least recently used first.
        self._packs: OrderedDict[str, Pack] = OrderedDict()
        self._downloading: Counter[tuple[str, int]] = Counter()

    def pack(self, packed: Packed) -> Pack:
        """Return the reader of a layer's object, which is kept for reuse."""
        pack = self._packs.pop(packed.digest, None) or Pack(self._repository.objects, packed)
        self._packs[packed.digest] = pack
        if len(self._packs) > _OPEN_PACKS:
            self._packs.popitem(last=False)
        return pack

    async def open(self, packed: Packed) -> None:
        """Load a layer's table of chunks, or raise NotFound if the repository lacks the layer."""
        self._packs.pop(packed.digest, None)
        loading = asyncio.ensure_future(self.pack(packed).load())
        if self.peers:
            await self.peers.holders(packed.digest)
        await loading

    async def fetch(self, packed: Packed, numbers: Sequence[int]) -> dict[int, bytes]:
        """Fetch chunks of one segment, from peers first. Chunks of zeros are left out."""
        pack = self.pack(packed)
        numbers = await pack.stored(numbers)
        found = await self.peers.fetch(pack, numbers) if self.peers and numbers else {}
        self.fetched["peers"] += sum(map(len, found.values()))
        if rest := [number for number in numbers if number not in found]:
            mine = Counter((packed.digest, number) for number in rest)
            self._downloading += mine
            try:
                chunks = await pack.read(rest)
            finally:
                # Until they have been written to the cache, a peer's request should wait for them.
                asyncio.get_running_loop().call_later(1, self._downloading.__isub__, mine)
            self.fetched["repository"] += sum(map(len, chunks.values()))
            found |= chunks
        return found

    async def serve(self, digest: str, numbers: Sequence[int], may_fetch: bool) -> dict[int, bytes]:
        """Read chunks for a peer. Without `may_fetch`, wait only for downloads under way."""
        cache = self._store.cache
        query = select(layers.c.id).filter_by(digest=digest)
        layer_id = await self._store.database.run(lambda db: db.scalar(query))
        if not layer_id or not cache.is_open or not (may_fetch or layer_id in cache.copies):
            return {}
        copy = await cache.copy_of(layer_id)
        numbers = [number for number in numbers if 0 <= number < copy.count]
        with logging_failure("fetching chunks for a peer"):
            await copy.bring([n for n in numbers if may_fetch or (digest, n) in self._downloading])
        return await copy.read(numbers)


class PackedSource:
    """The `Source` of a layer that is in the repository."""

    def __init__(self, sources: Sources, packed: Packed) -> None:
        self._sources = sources
        self._packed = packed

    async def size(self) -> int:
        """Return the size of the layer's file."""
        return self._packed.size

    async def fetch(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Fetch chunks of one segment."""
        return await self._sources.fetch(self._packed, numbers)
