"""Keeps the node's cache inside its limit, by dropping what was read longest ago."""

import asyncio
import contextlib
import time
from collections import defaultdict

from sqlalchemy import Connection, func, select

from agentenv.storage.cache.layer_cache import LayerCache
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import layers
from agentenv.storage.layers.copies import BLOCK_CHUNKS, CachedLayer
from agentenv.storage.snapshots.records import UNPUBLISHED
from agentenv.storage.snapshots.views import Views
from agentenv.tasks import logging_failure

_LOW_WATER = 0.8
# Kept free for the fetches that are being written.
_MIN_ROOM_BYTES = 24 << 20
_TICK_SECONDS = 1
_SYNC_SECONDS = 5
# A block number that stands for the file itself, which is dropped after all its blocks.
_WHOLE_FILE = 1 << 62
_UNPUBLISHED_BYTES = select(func.sum(layers.c.stored_bytes)).where(UNPUBLISHED)


def _unpublished_bytes(db: Connection) -> int:
    return int(db.scalar(_UNPUBLISHED_BYTES) or 0)


def _candidates(
    layer_id: str, copy: CachedLayer, is_viewed: bool
) -> list[tuple[float, int, str, int]]:
    """List a layer's blocks, each as its last use, its number, the layer and its size."""
    sizes = copy.blocks()
    used_at = copy.used_at.copy()
    found = [(used_at.get(n, copy.written_at), n, layer_id, size) for n, size in sizes.items()]
    rest = 0 if is_viewed else copy.allocated - sizes.total()
    if rest > 0:
        found.append((max([copy.written_at, *used_at.values()]), _WHOLE_FILE, layer_id, rest))
    return found


class Evictor:
    """The background work that drops cached blocks, and syncs newly fetched ones."""

    def __init__(self, database: Database, cache: LayerCache, views: Views) -> None:
        self._database = database
        self._cache = cache
        self._views = views
        # Until an earlier server's views have been adopted, blockd may have any file open.
        self.knows_all_views = False

    async def run(self) -> None:
        """Make room whenever the cache asks for it or is nearly full, for ever."""
        cache = self._cache
        synced_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await cache.pressure.wait()
            is_asked = cache.pressure.is_set()
            swept = cache.swept
            cache.swept = asyncio.Future()
            cache.pressure.clear()
            has_room = False
            with logging_failure("making room in the cache"):
                cache.unpublished = await self._database.run(_unpublished_bytes)
                goal = min(_LOW_WATER * cache.budget, cache.budget - _MIN_ROOM_BYTES)
                goal = min(goal, cache.used / 2) if cache.disk_is_full else goal
                has_room = cache.used <= goal
                cache.disk_is_full = False
                if not has_room and (is_asked or cache.is_tight):
                    has_room = await self._sweep(goal) > 0
            swept.set_result(has_room)
            if time.monotonic() > synced_at + _SYNC_SECONDS:
                await self.sync()
                synced_at = time.monotonic()

    async def sync(self) -> None:
        """Make the chunks that have been fetched durable."""
        for copy in [copy for copy in self._cache.copies.values() if copy.is_dirty]:
            # What is not synced is only fetched again.
            with contextlib.suppress(OSError):
                await copy.sync()

    async def _sweep(self, goal: float) -> int:
        """Drop the least recently read blocks down to `goal` bytes, and return the bytes freed."""
        cache = self._cache
        views = self._views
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
            everything = []
            chosen = defaultdict(list)
            freed = 0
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
            if _WHOLE_FILE in blocks:
                await cache.drop_file(layer_id, views.layer_ids)
        for layer_id, blocks in chosen.items():
            await cache.drop(layer_id, set(blocks) - {_WHOLE_FILE})
        return freed
