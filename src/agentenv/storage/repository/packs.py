"""A layer as one object: its chunks, each compressed, and then a table of their hashes."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import zstandard
from blake3 import blake3
from numpy.typing import NDArray

from agentenv.config import CPUS
from agentenv.errors import ChecksumMismatch, StorageError
from agentenv.storage.layers import lsmt
from agentenv.storage.layers.copies import CHUNK
from agentenv.storage.layers.extents import LENGTH, POSITION, SOURCE, ZERO
from agentenv.storage.repository.documents import CHECKSUM_SIZE, Packed
from agentenv.storage.repository.objects import ObjectStore
from agentenv.tasks import gather_all

T = TypeVar("T")

_ROW = np.dtype([("number", "<u4"), ("length", "<u4"), ("hash", "u1", 32)])
_ZEROS = bytes(CHUNK)
_BATCH = 64
# Fewer bytes than this between two wanted chunks cost less than another request.
_GAP = 512 << 10
_ATTEMPTS = 4
# Guests wait for unpacking, so it has its own threads and never queues behind an upload.
_unpacking = ThreadPoolExecutor(max(2, CPUS), "unpacking")
_packing = ThreadPoolExecutor(max(1, CPUS // 4), "packing")


async def _run_in(threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.wrap_future(threads.submit(work, *arguments))


def _digest(size: int, rows: NDArray[Any]) -> str:
    """Return a layer's digest, which depends on its content and not on its compression."""
    parts = size.to_bytes(8, "little"), rows["number"].tobytes(), rows["hash"].tobytes()
    return blake3(b"".join(parts)).hexdigest()


def _used_chunks(path: Path) -> list[int]:
    size = path.stat().st_size
    extents = lsmt.read_index(path).extents
    extents = extents[extents[:, SOURCE] != ZERO]
    edges = np.zeros(size // CHUNK + 2, np.int64)
    np.add.at(edges, extents[:, POSITION] // CHUNK, 1)
    np.add.at(edges, -(-(extents[:, POSITION] + extents[:, LENGTH]) // CHUNK), -1)
    is_used = np.cumsum(edges)[: -(-size // CHUNK)] > 0
    is_used[0] = is_used[lsmt.index_range(path)[0] // CHUNK :] = True
    return list(map(int, np.flatnonzero(is_used)))


def _batches(items: Sequence[int]) -> Iterator[Sequence[int]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def _read(path: Path, numbers: Sequence[int]) -> list[bytes]:
    with open(path, "rb", buffering=0) as file:
        return [os.pread(file.fileno(), CHUNK, n * CHUNK).ljust(CHUNK, b"\0") for n in numbers]


class Outgoing:
    """A whole layer's file that has been hashed, and is ready to be uploaded."""

    def __init__(self, path: Path, size: int, rows: NDArray[Any]) -> None:
        self._path = path
        self._rows = rows
        self.packed = Packed(digest=_digest(size, rows), size=size, chunks=len(rows))

    @classmethod
    async def of(cls, path: Path) -> Self:
        """Hash the layer at `path`."""

        def measure(numbers: Sequence[int]) -> NDArray[Any]:
            chunks = zip(numbers, _read(path, numbers), strict=True)
            rows = [(n, 0, list(blake3(data).digest())) for n, data in chunks if data != _ZEROS]
            return np.array(rows, _ROW)

        numbers = await _run_in(_packing, _used_chunks, path)
        parts = [await _run_in(_packing, measure, batch) for batch in _batches(numbers)]
        return cls(path, os.stat(path).st_size, np.concatenate(parts))

    def _compress(self, places: Sequence[int]) -> bytes:
        compressor = zstandard.ZstdCompressor(1)
        rows = self._rows[places[0] : places[-1] + 1]
        frames = []
        for row, data in zip(rows, _read(self._path, rows["number"].tolist()), strict=True):
            if blake3(data).digest() != row["hash"].tobytes():
                raise StorageError(f"{self._path} changed while it was being published")
            frames.append(min(data, compressor.compress(data), key=len))
        rows["length"] = list(map(len, frames))
        return b"".join(frames)

    async def upload(self, objects: ObjectStore) -> None:
        """Compress the layer and write it to the repository."""

        async def pieces() -> AsyncIterator[bytes]:
            for places in _batches(range(len(self._rows))):
                yield await _run_in(_packing, self._compress, places)
            yield self._rows.tobytes() + blake3(self._rows.tobytes()).digest()

        max_bytes = len(self._rows) * (CHUNK + _ROW.itemsize) + CHECKSUM_SIZE
        await objects.upload(self.packed.key, pieces(), max_bytes)


class Pack:
    """A reader of a layer's object. All that it returns has been checked against the digest."""

    def __init__(self, objects: ObjectStore, packed: Packed) -> None:
        self.packed = packed
        self._objects = objects
        self._rows: NDArray[Any] | None = None
        self._numbers, self._ends = np.empty(0, np.int64), np.empty(0, np.int64)
        self._loading = asyncio.Lock()

    def _damaged(self, what: str) -> ChecksumMismatch:
        return ChecksumMismatch(f"the repository's {self.packed.key} is damaged: {what}")

    def _parse(self, tail: bytes) -> NDArray[Any] | None:
        table, checksum = tail[:-CHECKSUM_SIZE], tail[-CHECKSUM_SIZE:]
        if len(table) != self.packed.chunks * _ROW.itemsize or blake3(table).digest() != checksum:
            return None
        rows = np.frombuffer(table, _ROW)
        return rows if _digest(self.packed.size, rows) == self.packed.digest else None

    async def load(self, *, instead_of: object = None) -> NDArray[Any]:
        """Return the table of chunks. It is fetched once, or again if `instead_of` is stale."""
        async with self._loading:
            if self._rows is not None and self._rows is not instead_of:
                return self._rows
            length = self.packed.chunks * _ROW.itemsize + CHECKSUM_SIZE
            for _ in range(_ATTEMPTS):
                tail = await self._objects.read(self.packed.key, -length)
                rows = await _run_in(_unpacking, self._parse, tail)
                if rows is not None:
                    self._rows = rows
                    self._numbers = rows["number"].astype(np.int64)
                    self._ends = np.cumsum(rows["length"], dtype=np.int64)
                    return rows
        raise self._damaged("its table's hash is wrong")

    async def stored(self, numbers: Sequence[int] | None = None) -> list[int]:
        """Return which of the chunks (by default all) are stored. The others are zeros."""
        await self.load()
        if numbers is None:
            return list(map(int, self._numbers))
        found = self._numbers[np.minimum(self._places(numbers), len(self._numbers) - 1)]
        return [number for number, there in zip(numbers, found, strict=True) if number == there]

    def _places(self, numbers: Sequence[int]) -> NDArray[np.intp]:
        return np.searchsorted(self._numbers, numbers)

    async def are_sound(self, chunks: Mapping[int, bytes]) -> bool:
        """Return whether chunks that came from elsewhere have the right hashes."""
        hashes = (await self.load())["hash"][self._places(list(chunks))].tobytes()
        digests = (blake3(data).digest() for data in chunks.values())
        return await _run_in(_unpacking, b"".join, digests) == hashes

    async def read(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Fetch stored chunks, given by their numbers in ascending order."""
        found = dict[int, bytes]()
        rows = await self.load()
        for attempt in range(_ATTEMPTS):
            if attempt == _ATTEMPTS // 2:
                # Another node may have uploaded it at the same time, compressed otherwise.
                rows = await self.load(instead_of=rows)
            places = self._places([number for number in numbers if number not in found])
            starts = self._ends[places] - rows["length"][places]
            cuts = np.flatnonzero(starts[1:] - self._ends[places[:-1]] > _GAP) + 1
            reads = [
                self._read_run(rows[places[first:end]], starts[first:end].tolist())
                for first, end in itertools.pairwise([0, *cuts, len(places)])
                if first < end
            ]
            for part in await gather_all(*reads):
                found |= part
            if len(found) == len(numbers):
                return found
        raise self._damaged(f"the hash of chunk {min(set(numbers) - found.keys())} is wrong")

    async def _read_run(self, rows: NDArray[Any], starts: list[int]) -> dict[int, bytes]:
        length = starts[-1] + int(rows["length"][-1]) - starts[0]
        span = await self._objects.read(self.packed.key, starts[0], length)

        def unpack() -> dict[int, bytes]:
            decompressor = zstandard.ZstdDecompressor()
            found = {}
            for row, start in zip(rows, starts, strict=True):
                data = span[start - starts[0] : start - starts[0] + int(row["length"])]
                try:
                    if row["length"] != CHUNK and zstandard.frame_content_size(data) == CHUNK:
                        data = decompressor.decompress(data)
                except zstandard.ZstdError:
                    continue
                if blake3(data).digest() == row["hash"].tobytes():
                    found[int(row["number"])] = data
            return found

        return await _run_in(_unpacking, unpack)
