"""The directory of layer files, and the ways that a file in it comes to be."""

import asyncio
import contextlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentenv import failpoints
from agentenv.errors import StorageError
from agentenv.host import durable
from agentenv.storage.layers import lsmt
from agentenv.storage.layers.blockd import Blockd, Changes
from agentenv.storage.layers.copies import MAP
from agentenv.storage.layers.extents import ExtentTable, data_size

_CACHED_INDEXES = 512


@dataclass(frozen=True)
class Layer:
    """A layer's ID, and how many bytes of data it has."""

    id: str
    stored_bytes: int


def new_layer_id() -> str:
    """Return a random ID for a layer."""
    return secrets.token_hex(16)


@contextlib.contextmanager
def as_storage_errors(action: str) -> Iterator[None]:
    """Turn an OSError in the body into a StorageError that says "cannot `action`"."""
    try:
        yield
    except OSError as error:
        raise StorageError.from_errno(error.errno, f"cannot {action}: {error}") from error


class LayerStore:
    """The directory of layer files, each named by its ID."""

    def __init__(self, directory: Path, blockd: Blockd) -> None:
        directory.mkdir(exist_ok=True)
        self.blockd = blockd
        self.directory = directory
        # Least recently used first.
        self._indexes: dict[str, lsmt.Index] = {}
        self._indexes_lock = threading.Lock()

    def path(self, layer_id: str) -> Path:
        """Return the path of a layer's file."""
        return self.directory / layer_id

    def allocated_bytes(self, layer_id: str) -> int:
        """Return how much of the disk a layer's file takes, or 0 if it has gone. It blocks."""
        with contextlib.suppress(FileNotFoundError):
            return self.path(layer_id).stat().st_blocks * 512
        return 0

    def ids(self) -> set[str]:
        """Return the IDs of all layers that have a file or a map."""
        return {name.removesuffix(MAP) for name in os.listdir(self.directory)}

    def index(self, layer_id: str) -> lsmt.Index:
        """Return a layer's index. The first call for a layer blocks."""
        with as_storage_errors("read a layer"):
            index = self._indexes.get(layer_id) or lsmt.read_index(self.path(layer_id))
        with self._indexes_lock:
            self._indexes.pop(layer_id, None)
            self._indexes[layer_id] = index
            if len(self._indexes) > _CACHED_INDEXES:
                del self._indexes[next(iter(self._indexes))]
        return index

    def table(self, layer_id: str) -> ExtentTable:
        """Return a layer's extents with its path. The first call for a layer blocks."""
        return ExtentTable((str(self.path(layer_id)),), self.index(layer_id).extents)

    async def create(self, layer_id: str) -> None:
        """Create a new, empty file, even if an abandoned copy still writes to one of that name."""

        def create_file() -> None:
            self.path(layer_id).unlink(missing_ok=True)
            self.path(layer_id).touch(0o600)

        with failpoints.step("layer.create"), as_storage_errors("create a layer"):
            await asyncio.to_thread(create_file)

    async def seal_upper(self, layer_id: str, size: int, changes: Changes) -> Layer:
        """Add an index past a disk's data. Until the disk moves on, that can be repeated."""
        with failpoints.step("layer.seal_upper"):
            index = lsmt.Index(size, changes.extents)
            with as_storage_errors("seal a layer"):
                await asyncio.to_thread(
                    lsmt.seal, self.path(layer_id), index, lsmt.HEADER_SIZE + size
                )
            return Layer(layer_id, data_size(changes.extents))

    async def pack(
        self,
        layer_id: str,
        size: int,
        table: ExtentTable,
        *,
        baseline: str | None = None,
        background: bool = False,
    ) -> Layer:
        """Copy what `table` covers into a layer, less what equals the view `baseline`."""
        with failpoints.step("layer.pack"):
            await self.create(layer_id)
            path = self.path(layer_id)
            try:
                extents = await self.blockd.copy(
                    table, path, baseline=baseline, background=background
                )
                with as_storage_errors("seal a layer"):
                    await asyncio.to_thread(lsmt.seal, path, lsmt.Index(size, extents))
            except BaseException:
                await self.remove([layer_id])
                raise
            return Layer(layer_id, data_size(extents))

    async def add_file(self, source: Path) -> Layer:
        """Take in a finished layer file that will never change."""
        layer_id = new_layer_id()

        def link_or_copy() -> Layer:
            try:
                os.link(source, self.path(layer_id))
            except OSError:
                shutil.copyfile(source, self.path(layer_id))
            return Layer(layer_id, data_size(self.index(layer_id).extents))

        with as_storage_errors("add a layer"):
            return await asyncio.to_thread(link_or_copy)

    async def sync(self, layer_id: str) -> None:
        """Make a layer's file durable."""
        with failpoints.step("layer.sync"), as_storage_errors("sync a layer"):
            with contextlib.suppress(FileNotFoundError):
                await asyncio.to_thread(durable.sync, self.path(layer_id + MAP))
            await asyncio.to_thread(durable.sync_gently, self.path(layer_id))
            await asyncio.to_thread(durable.sync, self.directory)

    async def remove(self, layer_ids: Iterable[str]) -> None:
        """Delete the layers' files, if they exist."""

        def unlink(layer_id: str) -> None:
            # In this order, since a file without its map would pass for whole.
            self.path(layer_id).unlink(missing_ok=True)
            self.path(layer_id + MAP).unlink(missing_ok=True)
            with self._indexes_lock:
                self._indexes.pop(layer_id, None)

        with failpoints.step("layer.remove"):
            for layer_id in layer_ids:
                await asyncio.to_thread(unlink, layer_id)
