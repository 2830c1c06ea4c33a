"""The node's cache: its copies of layers that can be fetched again, and the room that they take."""

import asyncio
import contextlib
import errno
import logging
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Container, Iterable
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, select

from agentenv import wire
from agentenv.background import Tasks
from agentenv.errors import AenvError, RegistryUnreachable, RepositoryUnreachable, StorageError
from agentenv.host.processes import listen_at
from agentenv.storage.catalog import schema
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.copies import MAP, CachedLayer, Source
from agentenv.storage.layers.store import LayerStore, as_storage_errors
from agentenv.storage.repository.documents import Packed
from agentenv.tasks import gather_all

_WRITERS = 4
_HIGH_WATER = 0.9

# Returns the reader of a layer, given the place where it is kept.
SourceFactory = Callable[[Packed | Row[Any]], Source]

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 4096
_OUTAGE_GAP_SECONDS = 600
_RECENT_SECONDS = 30


def _places(db: Connection, layer_ids: Iterable[str]) -> dict[str, Packed | Row[Any]]:
    """Return where each layer can be fetched, if anywhere: an object, or a `remote_layers` row."""
    found: dict[str, Packed | Row[Any]] = {}
    for layer_id in layer_ids:
        if row := db.execute(select(schema.remote_layers).filter_by(layer_id=layer_id)).first():
            found[layer_id] = row
        elif packed := db.scalar(select(schema.layers.c.packed).filter_by(id=layer_id)):
            found[layer_id] = Packed(**packed)
    return found


class LayerCache:
    """The local copies of layers that are kept elsewhere, and the count of their bytes."""

    def __init__(self, database: Database, layers: LayerStore, limit: int) -> None:
        self.limit = limit
        self.copies: dict[str, CachedLayer] = {}
        self.used = 0
        # Bytes of layers that exist only here, and so are never dropped.
        self.unpublished = 0
        # Setting `pressure` asks the evictor for a sweep. `swept` then says whether it made room.
        self.pressure = asyncio.Event()
        self.swept: asyncio.Future[bool] = asyncio.Future()
        self.is_open = self.disk_is_full = False
        self._source_for: SourceFactory
        self._database = database
        self._layers = layers
        self._sizes: dict[str, int] = {}
        self._pins: Counter[str] = Counter()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._writers = asyncio.Semaphore(_WRITERS)
        self._reserved = 0

    @property
    def budget(self) -> int:
        """The bytes that copies may take. A quarter is kept even while nothing can be published."""
        return max(self.limit - self.unpublished, self.limit // 4)

    @property
    def is_tight(self) -> bool:
        """Whether the copies have nearly used up the budget."""
        return self.used > _HIGH_WATER * self.budget

    def _lock(self, layer_id: str) -> asyncio.Lock:
        return self._locks.setdefault(layer_id, asyncio.Lock())

    async def open(self, source_for: SourceFactory, *, after_a_stop: bool) -> None:
        """Find the copies on disk. `after_a_stop` of blockd, unsynced chunks are not trusted."""
        self._source_for = source_for
        ids = [each for each in self._layers.ids() if self._layers.path(each).exists()]
        for layer_id, place in (await self._database.run(_places, ids)).items():
            copy = self._add(layer_id, source_for(place))
            copy.is_dirty = True
            if not copy.count:  # A crash came as it was being made.
                await self._remove(layer_id)
            elif after_a_stop:
                await asyncio.to_thread(copy.forget_unsynced)
        self.is_open = True

    async def close(self) -> None:
        """Cancel all fetches."""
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
        """Reserve room for a write to a copy, waiting for the evictor while that helps."""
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
        """Return the copy of a layer that is kept elsewhere, making an empty one if needed."""
        if layer_id in self.copies:
            return self.copies[layer_id]
        async with self._lock(layer_id):
            if layer_id not in self.copies:
                places = await self._database.run(_places, [layer_id])
                if not places:
                    raise StorageError(f"layer {layer_id} is not here, and was never published")
                source = self._source_for(places[layer_id])
                path = self._layers.path(layer_id)
                if not path.exists():
                    await CachedLayer.make_empty(path, source)
                self._add(layer_id, source)
            return self.copies[layer_id]

    def is_whole(self, layer_id: str) -> bool:
        """Return whether a layer's file is here with no chunk missing."""
        return (
            self._layers.path(layer_id).exists() and not self._layers.path(layer_id + MAP).exists()
        )

    @contextlib.asynccontextmanager
    async def indexed(self, layer_ids: Collection[str]) -> AsyncIterator[None]:
        """Fetch the layers' indexes, and keep the layers from eviction while the body runs."""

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
        """Fetch all the layers' data, even past the limit, and keep it while the body runs."""
        async with self.indexed(layer_ids):
            for copy in filter(None, map(self.copies.get, layer_ids)):
                with as_storage_errors("fetch a layer"):
                    await copy.bring(range(copy.count))
            yield

    def disown(self, layer_ids: Iterable[str]) -> None:
        """Stop treating whole layers as copies, because they can no longer be fetched."""
        for layer_id in layer_ids:
            self.copies.pop(layer_id, None)
            self._measure(layer_id)

    def may_drop_from(self, layer_id: str) -> bool:
        """Return whether a layer is a copy that nothing keeps from eviction."""
        return layer_id in self.copies and layer_id not in self._pins

    async def drop(self, layer_id: str, blocks: Iterable[int]) -> None:
        """Evict some blocks of a layer, if it may be evicted."""
        async with self._lock(layer_id):
            if self.may_drop_from(layer_id):
                copy = self.copies[layer_id]
                blockd = self._layers.blockd
                try:
                    await copy.drop(blocks, lambda: blockd.announce_drop(copy.path))
                finally:
                    self._measure(layer_id)

    async def drop_file(self, layer_id: str, viewed: Callable[[], Container[str]]) -> None:
        """Evict a layer's whole file, if it may be evicted and is not among the `viewed`."""
        async with self._lock(layer_id):
            if self.may_drop_from(layer_id) and layer_id not in viewed():
                await self._remove(layer_id)

    async def remove(self, layer_ids: Iterable[str]) -> None:
        """Delete the files of layers that have left the catalog."""
        for layer_id in layer_ids:
            async with self._lock(layer_id):
                await self._remove(layer_id)

    async def _remove(self, layer_id: str) -> None:
        if copy := self.copies.pop(layer_id, None):
            await copy.close()
        await self._layers.remove([layer_id])
        self._measure(layer_id)


class Fetcher:
    """Answers blockd when a guest reads a part of a layer that the node does not have.

    During an outage the guest waits for up to `patience` seconds, and then its read fails.
    """

    def __init__(self, cache: LayerCache, patience: float) -> None:
        self._cache = cache
        self._patience = patience
        # For each layer that cannot be fetched: when that was first seen, and last.
        self._outages: dict[str, tuple[float, float]] = {}
        # The last read of each layer that was failed: when, and why.
        self._failures: dict[str, tuple[float, str]] = {}
        # How many requests are open for each layer.
        self._open: Counter[str] = Counter()
        self._tasks = Tasks()
        self._server: asyncio.Server | None = None

    async def start(self, socket_path: Path) -> None:
        """Listen for blockd's requests."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._answer(reader, writer), "a request of blockd's")

        self._server = await asyncio.start_unix_server(accept, sock=listen_at(socket_path))

    async def close(self) -> None:
        """Stop listening, and abandon the requests that are open."""
        if self._server:
            self._server.close()
        await self._tasks.cancel()

    def recent_failure(self, layer_ids: Iterable[str]) -> str | None:
        """Return why a read of one of these layers has just failed, if one has."""
        found = max(filter(None, map(self._failures.get, layer_ids)), default=None)
        return found[1] if found and found[0] > time.monotonic() - _RECENT_SECONDS else None

    def is_fetching(self, layer_ids: Iterable[str]) -> bool:
        """Return whether a guest is waiting for one of these layers."""
        return not self._open.keys().isdisjoint(layer_ids)

    def _is_past_patience(self, layer_id: str, cause: str) -> bool:
        now = time.monotonic()
        first, last = self._outages.get(layer_id, (now, now))
        # Nobody asked for a while, so this is another outage.
        first = now if now - last > _OUTAGE_GAP_SECONDS else first
        if first == now:
            log.warning("cannot fetch a part of layer %s, and its guests wait: %s", layer_id, cause)
        self._outages[layer_id] = first, now
        return now - first >= self._patience

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one request. With no answer blockd asks again; an error loses the sandbox."""
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            fields = wire.Fields((await wire.read_frame(reader, _MAX_REQUEST_BYTES))[1])
            layer_id = fields.text()
            answer = wire.OK
            self._open[layer_id] += 1
            try:
                await (await self._cache.copy_of(layer_id)).ensure(fields.number(), fields.number())
                self._outages.pop(layer_id, None)
            except (AenvError, OSError) as error:
                cause = str(error)
                if isinstance(error, OSError):
                    cause = str(StorageError.from_errno(error.errno, f"cannot cache: {error}"))
                is_transient = isinstance(
                    error, RegistryUnreachable | RepositoryUnreachable | OSError
                )
                if is_transient and not self._is_past_patience(layer_id, cause):
                    return
                log.warning("cannot fetch a part of layer %s: %s", layer_id, cause)
                self._failures[layer_id] = (time.monotonic(), cause)
                answer = wire.ERROR
            finally:
                self._open -= Counter([layer_id])
            if not writer.is_closing():
                writer.write(wire.frame(answer))
