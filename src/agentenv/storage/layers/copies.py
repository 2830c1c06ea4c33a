"""The node's file of a layer that is kept elsewhere. It fills as it is read, and can be emptied."""

import asyncio
import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol, Self, TypeVar

import numpy as np

from agentenv.errors import FormatError, StorageError
from agentenv.host import durable
from agentenv.host.durable import allocated_ranges, punch
from agentenv.storage.layers import lsmt
from agentenv.tasks import cancel, gather_all, map_bounded, undone_on_failure

T = TypeVar("T")

# native/blockd/presence.c has these two as well.
CHUNK = 64 * 1024
MAP = ".map"
# No fetch crosses from one segment into the next.
SEGMENT_CHUNKS = 64
# Chunks are dropped a block at a time.
BLOCK_CHUNKS = 16

# The states in the map. A chunk that is not yet synced lasts only as long as this boot of the host.
_ABSENT, _DURABLE, _UNSYNCED = 0, 1, 2
_PAGE = 4096
_MAX_LAYER_BYTES = 1 << 43
_SEGMENTS_AT_ONCE = 8
# Not the shared threads, any of which may be waiting for what these bring.
_threads = ThreadPoolExecutor(8, "copies")

# Gives a context that reserves room in the cache while so many bytes are written.
Room = Callable[["CachedLayer", int], AbstractAsyncContextManager[object]]


class Source(Protocol):
    """Where the chunks of a cached layer come from."""

    async def size(self) -> int:
        """Return the size of the layer's file."""

    async def fetch(self, numbers: Sequence[int]) -> Mapping[int, bytes]:
        """Fetch chunks of one segment, given in order. Those that are zeros may be left out."""


def runs(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield the first number and the end of each run of consecutive numbers."""
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        members = [number for _, number in pairs]
        yield members[0], members[-1] + 1


async def _in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Run `work` to its end even if cancelled, since another file may soon have the same name."""
    future = asyncio.wrap_future(_threads.submit(work, *arguments))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


class CachedLayer:
    """A sparse layer file, beside a map with a byte for each chunk. With no map it is whole."""

    def __init__(
        self, path: Path, source: Source, room: Room = lambda *_: contextlib.nullcontext()
    ) -> None:
        self.path = path
        self.source = source
        self._room = room
        self._map_path = path.with_name(path.name + MAP)
        status = path.stat()
        self._size = status.st_size
        self.count = -(-status.st_size // CHUNK)
        # Monotonic seconds: for each block that has been used, and for all the others.
        self.used_at: dict[int, float] = {}
        self.written_at = time.monotonic() - (time.time() - status.st_mtime)
        self.is_dirty = False
        self._has_index = self._is_closed = False
        self._drops = 0
        # What is being done to a chunk: a fetch, or a drop.
        self._busy: dict[int, asyncio.Task[None]] = {}

    @staticmethod
    async def make_empty(path: Path, source: Source) -> None:
        """Create the file and its map, with every chunk absent."""

        def make() -> None:
            with open(path.with_name(path.name + MAP), "wb") as file:
                file.truncate(-(-size // CHUNK))
                os.fsync(file.fileno())
            durable.sync(path.parent)
            # Only now, since a file without its map would pass for whole.
            with open(path, "xb") as file:
                file.truncate(size)

        size = await source.size()
        if not 2 * lsmt.HEADER_SIZE <= size <= _MAX_LAYER_BYTES:
            raise FormatError(f"a layer's size of {size} bytes is impossible")
        await _in_thread(make)

    @classmethod
    async def create(cls, path: Path, source: Source) -> Self:
        """Create a copy that has its index, checked, and none of its data."""
        await cls.make_empty(path, source)
        self = cls(path, source)
        async with undone_on_failure(self.close):
            await self.ensure_index()
            await asyncio.to_thread(lsmt.read_index, path)
            await self.sync()
        return self

    @property
    def allocated(self) -> int:
        """The bytes that deleting it would free. A file that has another link frees none."""
        total = 0
        for path in (self.path, self._map_path):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                total += status.st_blocks * 512 if status.st_nlink == 1 else 0
        return total

    def _states(self, first: int, end: int) -> bytes:
        try:
            with open(self._map_path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), end - first, first)
        except FileNotFoundError:
            self.path.stat()
            return bytes([_DURABLE]) * (min(end, self.count) - first)

    def absent(self, numbers: Sequence[int]) -> list[int]:
        """Return those of the chunks, given in order, that are not here."""
        states = self._states(numbers[0], numbers[-1] + 1) if numbers else b""
        return [number for number in numbers if states[number - numbers[0]] == _ABSENT]

    def _mark(self, numbers: Iterable[int], state: int, *, sync: bool = False) -> None:
        with open(self._map_path, "r+b", buffering=0) as file:
            for first, end in runs(numbers):
                os.pwrite(file.fileno(), bytes([state]) * (end - first), first)
            if sync:
                os.fdatasync(file.fileno())

    async def close(self) -> None:
        """Cancel all fetches, and refuse new ones."""
        self._is_closed = True
        await cancel(*set(self._busy.values()))

    async def ensure_index(self) -> None:
        """Fetch the header, the index and the trailer, unless they are here."""
        if not self._has_index:
            last = max(0, self._size - lsmt.HEADER_SIZE - CHUNK) // CHUNK
            await self.bring(sorted({0, *range(last, self.count)}))
            offset, _ = await _in_thread(lsmt.index_range, self.path)
            await self.bring(range(offset // CHUNK, self.count))
            self._has_index = True

    async def complete(self) -> None:
        """Fetch everything and delete the map, which leaves an ordinary layer."""
        await self.bring(range(self.count))
        await _in_thread(self._map_path.unlink)

    async def ensure(self, position: int, length: int) -> None:
        """Fetch a range for a reader, and as many chunks ahead as it has just read in a row."""
        first, end = position // CHUNK, min(self.count, -(-(position + length) // CHUNK))
        wanted = self.absent(range(first, end))
        if not wanted:
            return
        behind = self._states(max(0, wanted[0] - 2 * SEGMENT_CHUNKS), wanted[0])
        streak = len(behind) - 1 - behind.rfind(_ABSENT)
        ahead = self.absent(range(wanted[0], min(self.count, max(end, wanted[0] + streak))))
        for _, numbers in itertools.groupby(ahead, lambda number: number // SEGMENT_CHUNKS):
            self._begin_fetch(list(numbers))
        try:
            await self.bring(wanted)
        except FormatError:
            # The damage may be in what was only fetched ahead.
            await self.bring(wanted)

    async def bring(self, numbers: Iterable[int]) -> None:
        """Fetch those of the chunks, given in order, that are absent."""

        async def bring_segment(wanted: list[int]) -> None:
            self.used_at |= dict.fromkeys({n // BLOCK_CHUNKS for n in wanted}, time.monotonic())
            while missing := self.absent(wanted):
                self._begin_fetch(missing)
                await gather_all(*map(asyncio.shield, {self._busy[each] for each in missing}))

        segments = itertools.groupby(numbers, lambda number: number // SEGMENT_CHUNKS)
        await map_bounded(bring_segment, [list(each) for _, each in segments], _SEGMENTS_AT_ONCE)

    def _begin_fetch(self, numbers: list[int]) -> None:
        if numbers := [number for number in numbers if number not in self._busy]:
            self._begin(numbers, self._fetch)

    def _begin(
        self, numbers: list[int], work: Callable[[list[int]], Awaitable[None]]
    ) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await work(numbers)
            finally:
                for number in numbers:
                    del self._busy[number]

        if self._is_closed:
            raise StorageError(f"{self.path} has left the cache")
        task = asyncio.create_task(run(), name="a layer's chunks")
        self._busy |= dict.fromkeys(numbers, task)
        # Waiters get its error. A fetch ahead has none, and is repeated by the read that needs it.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _fetch(self, numbers: list[int]) -> None:
        chunks = await self.source.fetch(numbers)
        async with self._room(self, len(chunks) * CHUNK):
            self.used_at |= dict.fromkeys({n // BLOCK_CHUNKS for n in chunks}, time.monotonic())
            await _in_thread(self._store, numbers, chunks)
            self.is_dirty = True

    def _store(self, numbers: list[int], chunks: Mapping[int, bytes]) -> None:
        with open(self.path, "r+b") as file:
            for first, end in runs(sorted(chunks)):
                data = b"".join(chunks[number].ljust(CHUNK, b"\0") for number in range(first, end))
                pages = np.frombuffer(data, np.uint64).reshape(-1, _PAGE // 8).any(axis=1)
                content = memoryview(data)[: self._size - first * CHUNK]
                for start, stop in runs(np.flatnonzero(pages).tolist()):
                    file.seek(first * CHUNK + start * _PAGE)
                    file.write(content[start * _PAGE : stop * _PAGE])
        self._mark(numbers, _UNSYNCED)

    async def read(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Read those of the chunks that are here."""

        def read_chunks() -> dict[int, bytes]:
            with open(self.path, "rb", buffering=0) as file:
                found = {n: os.pread(file.fileno(), CHUNK, n * CHUNK) for n in present}
            return {number: data.ljust(CHUNK, b"\0") for number, data in found.items()}

        drops = self._drops
        present = sorted(set(numbers) - set(self.absent(numbers)))
        self.used_at |= dict.fromkeys({n // BLOCK_CHUNKS for n in present}, time.monotonic())
        chunks = await _in_thread(read_chunks)
        return chunks if drops == self._drops else {}

    def _unsynced(self) -> list[int]:
        states = np.frombuffer(self._states(0, self.count), np.uint8)
        return list(map(int, np.flatnonzero(states == _UNSYNCED)))

    async def sync(self) -> None:
        """Make the fetched chunks durable. Never call it during a `drop`."""

        def flush() -> None:
            if numbers := self._unsynced():
                durable.sync_gently(self.path)
                self._mark(numbers, _DURABLE)

        self.is_dirty = False
        await asyncio.to_thread(flush)

    def forget_unsynced(self) -> None:
        """Drop the chunks that a host's restart may have lost. It blocks, and nobody may read."""
        if numbers := self._unsynced():
            self._mark(numbers, _ABSENT, sync=True)
            self._punch(numbers)

    def _punch(self, numbers: Iterable[int]) -> None:
        with open(self.path, "r+b", buffering=0) as file:
            for first, end in runs(numbers):
                punch(file.fileno(), first * CHUNK, (end - first) * CHUNK)

    def _data_chunks(self) -> range:
        """Return the chunks that may be dropped. The others are needed to open the layer."""
        with contextlib.suppress(FormatError):
            return range(1, lsmt.index_range(self.path)[0] // CHUNK)
        return range(0)

    def blocks(self) -> Counter[int]:
        """Return how many bytes dropping each block would free. This call blocks."""
        sizes = Counter[int]()
        chunks = self._data_chunks()
        size = BLOCK_CHUNKS * CHUNK
        with open(self.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_nlink > 1:
                return sizes
            for start, end in allocated_ranges(file.fileno()):
                start, end = max(start, chunks.start * CHUNK), min(end, chunks.stop * CHUNK)
                for block in range(start // size, -(-end // size) if start < end else 0):
                    sizes[block] += min(end, (block + 1) * size) - max(start, block * size)
        return sizes

    async def drop(
        self, blocks: Iterable[int], warn_readers: Callable[[], Awaitable[None]]
    ) -> None:
        """Free some blocks, after `warn_readers` has told all who found them in the map."""

        def unmark(numbers: list[int]) -> None:
            if not self._map_path.exists():
                with durable.creating(self._map_path) as partial:
                    partial.write_bytes(bytes([_DURABLE]) * self.count)
            self._mark(numbers, _ABSENT, sync=True)

        async def drop_chunks(numbers: list[int]) -> None:
            await _in_thread(unmark, numbers)
            await warn_readers()
            self._drops += 1
            await _in_thread(self._punch, numbers)

        chunks = await _in_thread(self._data_chunks)
        blocks = sorted(blocks)
        every = (block * BLOCK_CHUNKS + at for block in blocks for at in range(BLOCK_CHUNKS))
        if numbers := [each for each in every if each in chunks and each not in self._busy]:
            await asyncio.shield(self._begin(numbers, drop_chunks))
        for block in blocks:
            self.used_at.pop(block, None)
