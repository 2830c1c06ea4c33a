"""Records what a snapshot's first moments read, and fetches that before a guest asks for it."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable

import numpy as np
import zstandard
from numpy.typing import NDArray
from sqlalchemy import Connection, exists, select, update

from agentenv.background import Tasks
from agentenv.config import CPUS
from agentenv.errors import AenvError
from agentenv.host import probes
from agentenv.storage.cache.layer_cache import LayerCache
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import snapshots, tags
from agentenv.storage.layers.blockd import UNIT
from agentenv.storage.layers.copies import CachedLayer
from agentenv.storage.layers.extents import (
    LENGTH,
    OFFSET,
    ZERO,
    Extents,
    join_neighbours,
    make_extents,
)
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.storage.snapshots.records import trace_of
from agentenv.storage.snapshots.views import View, Views
from agentenv.tasks import gather_all

log = logging.getLogger(__name__)

# A trace covers this long after the first command begins.
FIRST_SECONDS = 5

_ROLES = Role.MEMORY, Role.DISK
_ROLE_SHIFT = 40
_MAX_UNITS = (128 << 20) // UNIT
# Chunks between two that must be fetched come too, if there are no more than this.
_GAP = 3
_READ_AHEAD_BYTES = 1 << 20


def _encode(units: NDArray[np.int64]) -> bytes:
    return zstandard.compress(np.diff(np.sort(units), prepend=0).astype("<i8").tobytes())


def _decode(trace: bytes) -> NDArray[np.int64]:
    return np.cumsum(np.frombuffer(zstandard.decompress(trace), "<i8"))


def _units_of(trace: bytes, role: Role) -> NDArray[np.int64]:
    units = _decode(trace) if trace else np.empty(0, np.int64)
    return np.asarray(units[units >> _ROLE_SHIFT == _ROLES.index(role)] % (1 << _ROLE_SHIFT))


def _with_gaps(copy: CachedLayer, chunks: NDArray[np.int64]) -> list[int]:
    """Add the short gaps between absent chunks, where that makes one request of two."""
    absent = np.array(copy.absent(np.unique(chunks).tolist()), np.int64)
    steps = np.diff(absent)
    between = [absent[:-1][(steps > n) & (steps <= _GAP + 1)] + n for n in range(1, _GAP + 1)]
    return list(map(int, np.unique(np.concatenate([chunks, *between]))))


def _read_ahead(view: View, ranges: Extents) -> None:
    """Read ranges of a view into the host's page cache, for as long as it is open. This blocks."""
    with open(view.path, "rb", 0) as file, open(os.devnull, "wb", 0) as sink:
        for start, length in ranges[:, [OFFSET, LENGTH]].tolist():
            for offset in range(start, start + length, _READ_AHEAD_BYTES):
                if not view.is_open:
                    return
                size = min(_READ_AHEAD_BYTES, start + length - offset)
                os.sendfile(sink.fileno(), file.fileno(), offset, size)


def _wants_trace(db: Connection, snapshot_id: str) -> bool:
    """Return whether to record a trace. Unnamed snapshots are restored once, or all at once."""
    is_named = exists().where(tags.c.snapshot_id == snapshot_id)
    query = select(~snapshots.c.has_own_trace & is_named).where(snapshots.c.id == snapshot_id)
    return bool(db.scalar(query))


class Traces:
    """The background work that records traces, and prefetches and warms by them."""

    def __init__(self, database: Database, cache: LayerCache, views: Views) -> None:
        self._database = database
        self._cache = cache
        self._views = views
        # Each new trace with its snapshot's ID, for whoever publishes them.
        self.recorded: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self._under_way: set[str] = set()
        self._tasks = Tasks()
        self._warming = asyncio.Semaphore(max(1, CPUS // 4))

    async def close(self) -> None:
        """Cancel the work that is under way."""
        await self._tasks.cancel()

    def prefetch(self, manifest: Manifest) -> None:
        """Start fetching what a snapshot's guest will read first. Its views must be open."""

        async def fetch() -> None:
            trace = await self._database.run(trace_of, manifest.id)
            await gather_all(*(self._prefetch(manifest, role, trace) for role in _ROLES))
            # It stays under way for a while, so that a burst of restores prefetches once.
            await asyncio.sleep(FIRST_SECONDS)

        if manifest.platform and not all(map(self._cache.is_whole, manifest.layers)):
            self._begin(f"prefetching snapshot {manifest.id}", fetch)

    def warm(self, manifest: Manifest, view: View) -> None:
        """Start reading a memory view into the host's page cache, before its first guest runs.

        Pages that a stopped VMM has just handed over are likelier to be touched than a trace's.
        """

        async def read() -> None:
            ranges = view.frozen_extents()
            if not len(ranges):
                units = _units_of(await self._database.run(trace_of, manifest.id), Role.MEMORY)
                ranges = join_neighbours(make_extents(units * UNIT, UNIT, ZERO, 0))
            async with self._warming:
                # It must not push out what others are using.
                if ranges[:, LENGTH].sum() < await asyncio.to_thread(probes.available_bytes) / 4:
                    await asyncio.to_thread(_read_ahead, view, ranges)

        is_local = all(
            each in self._views.frozen or self._cache.is_whole(each) for each in view.layers
        )
        if view.claim_warming() and is_local:
            self._begin(f"warming snapshot {manifest.id}", read)

    def record_soon(self, snapshot_id: str) -> None:
        """Schedule a trace. Call it at a guest's first command: an idle guest reads too little."""

        async def record() -> None:
            await asyncio.sleep(FIRST_SECONDS)
            if await self._database.run(_wants_trace, snapshot_id):
                await self._record(snapshot_id)

        self._begin(f"tracing snapshot {snapshot_id}", record)

    def _begin(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work()
            except (AenvError, OSError) as error:
                log.info("%s failed: %s", name, error)
            finally:
                self._under_way.remove(name)

        if name not in self._under_way:
            self._under_way.add(name)
            self._tasks.start(run(), name)

    async def _prefetch(self, manifest: Manifest, role: Role, trace: bytes) -> None:
        if trace:
            units = _units_of(trace, role)
        elif role is Role.MEMORY:
            units = np.arange(manifest.size.memory_bytes // UNIT)
        else:
            return
        found = await self._views.chunks_under(manifest.id, role, units)
        total = sum(len(np.unique(chunks)) for _, chunks, _ in found)
        if total > (2 * _MAX_UNITS if trace else _MAX_UNITS):
            # With no trace, the template's memory is the best guess: it has the kernel.
            stack = manifest.stacks[role]
            found = [each for each in found if trace or each[0] in stack.layers[: stack.shared]]
        max_chunks = min(2 * _MAX_UNITS, self._cache.budget // 4 // UNIT)
        await gather_all(
            *(
                copy.bring(_with_gaps(copy, chunks)[:max_chunks])
                for layer_id, chunks, _ in found
                if (copy := self._cache.copies.get(layer_id))
            )
        )

    async def _record(self, snapshot_id: str) -> None:
        reads = [await self._views.units_read(snapshot_id, role) for role in _ROLES]
        units = np.concatenate([each + (n << _ROLE_SHIFT) for n, (each, _) in enumerate(reads)])
        earliest = np.argsort(np.concatenate([times for _, times in reads]))[:_MAX_UNITS]
        if len(units):
            trace = _encode(units[earliest])
            change = update(snapshots).filter_by(id=snapshot_id)
            await self._database.run(
                lambda db: db.execute(change.values(trace=trace, has_own_trace=True))
            )
            self.recorded.put_nowait((snapshot_id, trace))
