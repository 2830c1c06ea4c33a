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

# In the map. A chunk that is not yet synced lasts only as long as this boot of the host.
_ABSENT, _DURABLE, _UNSYNCED = 0, 1, 2
_PAGE = 4096
_LARGEST_LAYER = 1 << 43
_SEGMENTS_AT_ONCE = 8
# Not the shared threads, any of which may be waiting for what these bring.
_threads = ThreadPoolExecutor(8, "copies")

# Is entered to write so many bytes.
Room = Callable[["CachedLayer", int], AbstractAsyncContextManager[object]]


class Source(Protocol):
    async def size(self) -> int: ...

    async def fetch(self, numbers: Sequence[int]) -> Mapping[int, bytes]:
        """Some chunks of one segment, in order. Those that are zeros may be left out."""


def runs(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of neighbours."""
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        members = [number for _, number in pairs]
        yield members[0], members[-1] + 1


async def _in_thread(work: Callable[..., T], *arguments: object) -> T:
    """It is never left running, since another file may soon have the same name."""
    future = asyncio.wrap_future(_threads.submit(work, *arguments))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


class CachedLayer:
    """Beside the file lies a map, with a byte for each chunk. A file without one is whole."""

    def __init__(
        self, path: Path, source: Source, room: Room = lambda *_: contextlib.nullcontext()
    ) -> None:
        self.path, self.source, self._room = path, source, room
        self._map_path = path.with_name(path.name + MAP)
        status = path.stat()
        self._size, self.count = status.st_size, -(-status.st_size // CHUNK)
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
        def make(size: int) -> None:
            with open(path.with_name(path.name + MAP), "wb") as file:
                file.truncate(-(-size // CHUNK))
                os.fsync(file.fileno())
            durable.sync(path.parent)
            # Only now, since a file without its map would pass for whole.
            with open(path, "xb") as file:
                file.truncate(size)

        if not 2 * lsmt.HEADER_SIZE <= (size := await source.size()) <= _LARGEST_LAYER:
            raise FormatError(f"a layer's size of {size} bytes is impossible")
        await _in_thread(make, size)

    @classmethod
    async def create(cls, path: Path, source: Source) -> Self:
        """One that has its index, checked, and none of its data."""
        await cls.make_empty(path, source)
        self = cls(path, source)
        async with undone_on_failure(self.close):
            await self.ensure_index()
            await asyncio.to_thread(lsmt.read_index, path)
            await self.sync()
        return self

    @property
    def allocated(self) -> int:
        """What deleting it would free. A file that has another name frees nothing."""
        total = 0
        for path in (self.path, self._map_path):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                total += status.st_blocks * 512 * (status.st_nlink == 1)
        return total

    def _states(self, first: int, end: int) -> bytes:
        try:
            with open(self._map_path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), end - first, first)
        except FileNotFoundError:
            self.path.stat()
            return bytes([_DURABLE]) * (min(end, self.count) - first)

    def absent(self, numbers: Sequence[int]) -> list[int]:
        states = self._states(numbers[0], numbers[-1] + 1) if numbers else b""
        return [number for number in numbers if states[number - numbers[0]] == _ABSENT]

    def _mark(self, numbers: Iterable[int], state: int, *, sync: bool = False) -> None:
        with open(self._map_path, "r+b", buffering=0) as file:
            for first, end in runs(numbers):
                os.pwrite(file.fileno(), bytes([state]) * (end - first), first)
            if sync:
                os.fdatasync(file.fileno())

    async def close(self) -> None:
        self._is_closed = True
        await cancel(*set(self._busy.values()))

    async def ensure_index(self) -> None:
        if not self._has_index:
            last = max(0, self._size - lsmt.HEADER_SIZE - CHUNK) // CHUNK
            await self.bring(sorted({0, *range(last, self.count)}))
            offset, _ = await _in_thread(lsmt.index_range, self.path)
            await self.bring(range(offset // CHUNK, self.count))
            self._has_index = True

    async def complete(self) -> None:
        """Afterwards it is an ordinary layer."""
        await self.bring(range(self.count))
        await _in_thread(self._map_path.unlink)

    async def ensure(self, position: int, length: int) -> None:
        """For a reader, who will probably want as many chunks again as it has come through."""
        first, end = position // CHUNK, min(self.count, -(-(position + length) // CHUNK))
        if not (wanted := self.absent(range(first, end))):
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
        """For numbers in order."""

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
        # Whoever asked may have gone, and another will ask again.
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
        """Those of them that are here."""

        def work() -> dict[int, bytes]:
            with open(self.path, "rb", buffering=0) as file:
                found = {n: os.pread(file.fileno(), CHUNK, n * CHUNK) for n in present}
            return {number: data.ljust(CHUNK, b"\0") for number, data in found.items()}

        drops, present = self._drops, sorted(set(numbers) - set(self.absent(numbers)))
        self.used_at |= dict.fromkeys({n // BLOCK_CHUNKS for n in present}, time.monotonic())
        chunks = await _in_thread(work)
        return chunks if drops == self._drops else {}

    def _unsynced(self) -> list[int]:
        states = np.frombuffer(self._states(0, self.count), np.uint8)
        return list(map(int, np.flatnonzero(states == _UNSYNCED)))

    async def sync(self) -> None:
        """Never during a `drop`."""

        def work() -> None:
            if numbers := self._unsynced():
                durable.sync_gently(self.path)
                self._mark(numbers, _DURABLE)

        self.is_dirty = False
        await asyncio.to_thread(work)

    def forget_unsynced(self) -> None:
        """Blocks. For when the host may have restarted, and nobody is reading."""
        if numbers := self._unsynced():
            self._mark(numbers, _ABSENT, sync=True)
            self._punch(numbers)

    def _punch(self, numbers: Iterable[int]) -> None:
        with open(self.path, "r+b", buffering=0) as file:
            for first, end in runs(numbers):
                punch(file.fileno(), first * CHUNK, (end - first) * CHUNK)

    def _data_chunks(self) -> range:
        """The others are needed to open it, and stay for as long as the file does."""
        with contextlib.suppress(FormatError):
            return range(1, lsmt.index_range(self.path)[0] // CHUNK)
        return range(0)

    def blocks(self) -> Counter[int]:
        """Blocks. How many bytes dropping each block would free."""
        sizes, chunks, size = Counter[int](), self._data_chunks(), BLOCK_CHUNKS * CHUNK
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
        """A reader that found a chunk in the map must have been warned before the chunk goes."""

        def unmark(numbers: list[int]) -> None:
            if not self._map_path.exists():
                with durable.creating(self._map_path) as partial:
                    partial.write_bytes(bytes([_DURABLE]) * self.count)
            self._mark(numbers, _ABSENT, sync=True)

        async def work(numbers: list[int]) -> None:
            await _in_thread(unmark, numbers)
            await warn_readers()
            self._drops += 1
            await _in_thread(self._punch, numbers)

        chunks, blocks = await _in_thread(self._data_chunks), sorted(blocks)
        every = (block * BLOCK_CHUNKS + at for block in blocks for at in range(BLOCK_CHUNKS))
        if numbers := [each for each in every if each in chunks and each not in self._busy]:
            await asyncio.shield(self._begin(numbers, work))
        for block in blocks:
            self.used_at.pop(block, None)
