"""The node's cache: its copies of layers that can be fetched again, and the room that they take."""

import asyncio
import contextlib
import errno
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Container, Iterable
from typing import Any

from sqlalchemy import Connection, Row, select

from agentenv.errors import StorageError
from agentenv.storage.catalog import schema
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.copies import MAP, CachedLayer, Source
from agentenv.storage.layers.store import LayerStore, as_storage_errors
from agentenv.storage.repository.documents import Packed
from agentenv.tasks import gather_all

_WRITERS = 4
_HIGH_WATER = 0.9


def _places(db: Connection, layer_ids: Iterable[str]) -> dict[str, Packed | Row[Any]]:
    """Where each is kept, if anywhere: its object, or its row in `remote_layers`."""
    layers, remote, found = schema.layers.c, schema.remote_layers, dict[str, Packed | Row[Any]]()
    for layer_id in layer_ids:
        if row := db.execute(select(remote).filter_by(layer_id=layer_id)).first():
            found[layer_id] = row
        elif packed := db.scalar(select(layers.packed).where(layers.id == layer_id)):
            found[layer_id] = Packed(**packed)
    return found


class LayerCache:
    def __init__(self, database: Database, layers: LayerStore, limit: int) -> None:
        self.limit = limit
        self.copies: dict[str, CachedLayer] = {}
        self.used = 0
        # What can be fetched from nowhere, and so is never dropped.
        self.unpublished = 0
        # It asks for a sweep, and the future is given whether waiting for another may help.
        self.pressure = asyncio.Event()
        self.swept: asyncio.Future[bool] = asyncio.Future()
        self.is_open = self.disk_is_full = False
        self.source_for: Callable[[Packed | Row[Any]], Source]
        self._database, self._layers = database, layers
        self._sizes: dict[str, int] = {}
        self._pins: Counter[str] = Counter()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._writers = asyncio.Semaphore(_WRITERS)
        self._reserved = 0

    @property
    def budget(self) -> int:
        """Guests must be able to go on while nothing can be published."""
        return max(self.limit - self.unpublished, self.limit // 4)

    @property
    def is_tight(self) -> bool:
        return self.used > _HIGH_WATER * self.budget

    def _lock(self, layer_id: str) -> asyncio.Lock:
        return self._locks.setdefault(layer_id, asyncio.Lock())

    async def open(self, *, after_a_stop: bool) -> None:
        """If blockd has not been running all along, the host may have restarted."""
        ids = [each for each in self._layers.ids() if self._layers.path(each).exists()]
        for layer_id, place in (await self._database.run(_places, ids)).items():
            copy = self._add(layer_id, self.source_for(place))
            copy.is_dirty = True
            if not copy.count:  # A crash came as it was being made.
                await self._remove(layer_id)
            elif after_a_stop:
                await asyncio.to_thread(copy.forget_unsynced)
        self.is_open = True

    async def close(self) -> None:
        for copy in list(self.copies.values()):
            await copy.close()

    def _add(self, layer_id: str, source: Source) -> CachedLayer:
        copy = self.copies[layer_id] = CachedLayer(self._layers.path(layer_id), source, self._room)
        self._measure(layer_id)
        return copy

    def _measure(self, layer_id: str) -> None:
        self.used -= self._sizes.pop(layer_id, 0)
        if copy := self.copies.get(layer_id):
            self._sizes[layer_id] = copy.allocated
            self.used += self._sizes[layer_id]

    @contextlib.asynccontextmanager
    async def _room(self, copy: CachedLayer, size: int) -> AsyncIterator[None]:
        async with self._writers:
            while self.used + self._reserved + size > self.budget:
                self.pressure.set()
                if not await asyncio.shield(self.swept):
                    break
            self._reserved += size
            try:
                yield
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    self.disk_is_full = True
                    self.pressure.set()
                raise
            finally:
                self._reserved -= size
                self._measure(copy.path.name)
                if self.is_tight:
                    self.pressure.set()

    async def copy_of(self, layer_id: str) -> CachedLayer:
        """Made if the node has none. For a layer that is kept elsewhere."""
        if layer_id in self.copies:
            return self.copies[layer_id]
        async with self._lock(layer_id):
            if layer_id not in self.copies:
                if not (place := (await self._database.run(_places, [layer_id])).get(layer_id)):
                    raise StorageError(f"layer {layer_id} is not here, and was never published")
                source, path = self.source_for(place), self._layers.path(layer_id)
                if not path.exists():
                    await CachedLayer.make_empty(path, source)
                self._add(layer_id, source)
            return self.copies[layer_id]

    def is_whole(self, layer_id: str) -> bool:
        return (
            self._layers.path(layer_id).exists() and not self._layers.path(layer_id + MAP).exists()
        )

    @contextlib.asynccontextmanager
    async def indexed(self, layer_ids: Collection[str]) -> AsyncIterator[None]:
        """While the body runs, each has a file with its index, and loses nothing."""

        async def prepare(layer_id: str) -> None:
            async with self._lock(layer_id):
                is_whole = self.is_whole(layer_id)
            if not is_whole:
                await (await self.copy_of(layer_id)).ensure_index()

        pins = Counter(set(layer_ids))
        self._pins += pins
        try:
            with as_storage_errors("fetch a layer"):
                unsure = [each for each in pins if each in self._locks or not self.is_whole(each)]
                await gather_all(*map(prepare, unsure))
            yield
        finally:
            self._pins -= pins

    @contextlib.asynccontextmanager
    async def whole(self, layer_ids: Collection[str]) -> AsyncIterator[None]:
        """Like `indexed`, with all their data, even past the limit."""
        async with self.indexed(layer_ids):
            for copy in filter(None, map(self.copies.get, layer_ids)):
                with as_storage_errors("fetch a layer"):
                    await copy.bring(range(copy.count))
            yield

    def disown(self, layer_ids: Iterable[str]) -> None:
        """For whole ones that can no longer be fetched."""
        for layer_id in layer_ids:
            self.copies.pop(layer_id, None)
            self._measure(layer_id)

    def may_drop_from(self, layer_id: str) -> bool:
        return layer_id in self.copies and layer_id not in self._pins

    async def drop(self, layer_id: str, blocks: Iterable[int]) -> None:
        async with self._lock(layer_id):
            if self.may_drop_from(layer_id):
                copy, blockd = self.copies[layer_id], self._layers.blockd
                try:
                    await copy.drop(blocks, lambda: blockd.announce_drop(copy.path))
                finally:
                    self._measure(layer_id)

    async def drop_file(self, layer_id: str, viewed: Callable[[], Container[str]]) -> None:
        async with self._lock(layer_id):
            if self.may_drop_from(layer_id) and layer_id not in viewed():
                await self._remove(layer_id)

    async def remove(self, layer_ids: Iterable[str]) -> None:
        """For layers that have left the catalog."""
        for layer_id in layer_ids:
            async with self._lock(layer_id):
                await self._remove(layer_id)

    async def _remove(self, layer_id: str) -> None:
        if copy := self.copies.pop(layer_id, None):
            await copy.close()
        await self._layers.remove([layer_id])
        self._measure(layer_id)
