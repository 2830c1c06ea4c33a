"""Keeps the node's cache inside its limit, by dropping what was read longest ago."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict

from sqlalchemy import Connection, func, select

from agentenv.errors import AenvError
from agentenv.storage.cache.layer_cache import LayerCache
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import layers
from agentenv.storage.layers.copies import BLOCK_CHUNKS, CachedLayer
from agentenv.storage.snapshots.records import UNPUBLISHED
from agentenv.storage.snapshots.views import Views

log = logging.getLogger(__name__)

_LOW_WATER = 0.8
# For the fetches that are being written.
_LEAST_ROOM = 24 << 20
_TICK_SECONDS = 1
_SYNC_SECONDS = 5
# In the place of a block: the file itself, which goes after all its blocks.
_FILE = 1 << 62


def _unpublished_bytes(db: Connection) -> int:
    return int(db.scalar(select(func.sum(layers.c.stored_bytes)).where(UNPUBLISHED)) or 0)


def _candidates(
    layer_id: str, copy: CachedLayer, is_viewed: bool
) -> list[tuple[float, int, str, int]]:
    """When each was last used, its block, its layer, and what dropping it would free."""
    sizes, used_at = copy.blocks(), copy.used_at.copy()
    found = [(used_at.get(each, copy.written_at), each, layer_id, sizes[each]) for each in sizes]
    if not is_viewed and (rest := copy.allocated - sizes.total()) > 0:
        found.append((max([copy.written_at, *used_at.values()]), _FILE, layer_id, rest))
    return found


class Evictor:
    def __init__(self, database: Database, cache: LayerCache, views: Views) -> None:
        self._database, self._cache, self._views = database, cache, views
        # Until an earlier server's views have been adopted, blockd may have any file open.
        self.knows_all_views = False

    async def run(self) -> None:
        cache, synced_at = self._cache, time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await cache.pressure.wait()
            is_asked, swept, cache.swept = cache.pressure.is_set(), cache.swept, asyncio.Future()
            cache.pressure.clear()
            has_room = False
            try:
                cache.unpublished = await self._database.run(_unpublished_bytes)
                goal = min(_LOW_WATER * cache.budget, cache.budget - _LEAST_ROOM)
                goal = min(goal, cache.used / 2) if cache.disk_is_full else goal
                has_room, cache.disk_is_full = cache.used <= goal, False
                if not has_room and (is_asked or cache.is_tight):
                    has_room = await self._sweep(goal) > 0
            except (AenvError, OSError) as error:
                log.warning("cannot make room in the cache: %s", error)
            swept.set_result(has_room)
            if time.monotonic() > synced_at + _SYNC_SECONDS:
                await self.sync()
                synced_at = time.monotonic()

    async def sync(self) -> None:
        for copy in [copy for copy in self._cache.copies.values() if copy.is_dirty]:
            # What is not synced is only fetched again.
            with contextlib.suppress(OSError):
                await copy.sync()

    async def _sweep(self, goal: float) -> int:
        cache, views = self._cache, self._views
        async for layer_id, chunks, times in views.reads():
            if copy := cache.copies.get(layer_id):
                blocks = (chunks // BLOCK_CHUNKS).tolist()
                for block, moment in zip(blocks, times.tolist(), strict=True):
                    copy.used_at[block] = max(moment, copy.used_at.get(block, moment))
        copies = {each: copy for each, copy in cache.copies.items() if cache.may_drop_from(each)}
        # Or a crash could bring back a catalog that does not know where the dropped chunks are.
        await self._database.sync()
        viewed = views.layer_ids() if self.knows_all_views else set(copies)

        def choose() -> tuple[dict[str, list[int]], int]:
            everything, chosen, freed = [], defaultdict(list), 0
            for layer_id, copy in copies.items():
                with contextlib.suppress(FileNotFoundError):
                    everything += _candidates(layer_id, copy, layer_id in viewed)
            for _, block, layer_id, size in sorted(everything):
                if cache.used - freed <= goal:
                    break
                chosen[layer_id].append(block)
                freed += size
            return chosen, freed

        chosen, freed = await asyncio.to_thread(choose)
        for layer_id, blocks in chosen.items():
            if _FILE in blocks:
                await cache.drop_file(layer_id, views.layer_ids)
        for layer_id, blocks in chosen.items():
            await cache.drop(layer_id, set(blocks) - {_FILE})
        return freed
