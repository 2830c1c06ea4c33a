"""Snapshots' stacks as read-only devices in blockd, shared by all who use them."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from agentenv.errors import SnapshotLost, StorageError, VmmError
from agentenv.host.jail import Jail
from agentenv.storage.cache.layer_cache import LayerCache
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.blockd import UNIT
from agentenv.storage.layers.copies import CHUNK
from agentenv.storage.layers.extents import (
    LENGTH,
    POSITION,
    SOURCE,
    ZERO,
    Extents,
    ExtentTable,
    data_size,
    no_extents,
    stack,
    subtract,
)
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.refs import SnapshotRef, SnapshotRefs

# An unused view keeps its cached pages, so the next sandbox from a busy template starts warm.
_MAX_IDLE_VIEWS = 48


@dataclass
class _Device:
    snapshot_id: str
    role: Role
    layers: tuple[str, ...] = ()
    table: ExtentTable = field(default_factory=lambda: ExtentTable((), no_extents()))
    users: set["View"] = field(default_factory=set)
    is_warmed: bool = False

    @property
    def name(self) -> str:
        return f"{self.snapshot_id}.{self.role}"


# A layer's ID, chunks of its file, and for each the place of the unit that it lies under.
Chunks = tuple[str, NDArray[np.int64], NDArray[np.intp]]


def _chunks_under(table: ExtentTable, units: NDArray[np.int64]) -> list[Chunks]:
    pieces, owners = table.under(units * UNIT, UNIT)
    ends = pieces[:, POSITION], pieces[:, POSITION] + pieces[:, LENGTH] - 1
    chunks = np.concatenate(ends) // CHUNK
    sources = np.tile(pieces[:, SOURCE], 2)
    return [
        (Path(path).name, chunks[sources == number], np.tile(owners, 2)[sources == number])
        for number, path in enumerate(table.sources)
    ]


class StoppedVm(Protocol):
    """What storage needs of a stopped VMM whose memory is a snapshot's newest layer."""

    jail: Jail

    async def changed_memory(self) -> ExtentTable:
        """Return every page that may differ from the memory file that the VMM has mapped."""

    async def kill(self) -> None:
        """End the process and remove its directory."""


class FrozenPages:
    """The pages of a frozen layer. Finding them is slow, so it is left to their first user."""

    def __init__(self, vm: StoppedVm, table: ExtentTable | None = None) -> None:
        self._vm = vm
        self._table = table
        self._lock = asyncio.Lock()

    async def table(self) -> ExtentTable:
        """Return where the stopped VMM has the pages."""
        async with self._lock:
            try:
                self._table = self._table or await self._vm.changed_memory()
            except VmmError as error:
                raise StorageError(f"cannot read a paused guest's memory: {error}") from error
            return self._table


class View:
    """One use of a shared device. It keeps a ref to its snapshot."""

    def __init__(self, device: _Device, path: Path, ref: SnapshotRef) -> None:
        self.name = device.name
        self.snapshot_id = device.snapshot_id
        self.path = path
        self._device = device
        self._ref = ref
        device.users.add(self)

    @property
    def layers(self) -> tuple[str, ...]:
        """The IDs of the layers that the device reads."""
        return self._device.layers

    @property
    def is_open(self) -> bool:
        """Whether it has not been closed."""
        return self in self._device.users

    def claim_warming(self) -> bool:
        """Return True to only the first of the device's users that asks."""
        was_warmed = self._device.is_warmed
        self._device.is_warmed = True
        return not was_warmed

    def frozen_extents(self) -> Extents:
        """Return the extents that are read from a stopped VMM."""
        table = self._device.table
        frozen = [n for n, path in enumerate(table.sources) if path.startswith("/proc/")]
        return table.extents[np.isin(table.extents[:, SOURCE], frozen)]

    def bytes_beyond(self, layers: Container[str]) -> int:
        """Return how much of the view's data comes from other layers than these."""
        table = self._device.table
        others = [n for n, path in enumerate(table.sources) if Path(path).name not in layers]
        return data_size(table.extents[np.isin(table.extents[:, SOURCE], others)])

    def data_within(self, ranges: Extents) -> Extents:
        """Return the parts of these ranges in which the view has anything but zeros."""
        extents = self._device.table.extents
        return subtract(ranges, subtract(ranges, extents[extents[:, SOURCE] != ZERO]))

    def close(self) -> None:
        """End this use. The device stays for the next user."""
        self._device.users.discard(self)
        self._ref.release()


class Views:
    """The read-only devices that this server has made in blockd."""

    def __init__(
        self, database: Database, layers: LayerStore, cache: LayerCache, refs: SnapshotRefs
    ) -> None:
        self._cache = cache
        self._database = database
        self._layers = layers
        self._refs = refs
        # Least recently opened first.
        self._devices: dict[tuple[str, Role], _Device] = {}
        # Held from reading a stack until blockd has opened its sources, so they cannot go between.
        self._lock = asyncio.Lock()
        # Layers that have no file yet, and are read from a stopped VMM.
        self.frozen: dict[str, FrozenPages] = {}

    @property
    def names(self) -> set[str]:
        """The devices' names in blockd."""
        return {device.name for device in self._devices.values()}

    async def open(self, snapshot_id: str, role: Role) -> View:
        """Open one stack of a snapshot, making its device if there is none."""
        with contextlib.ExitStack() as undo:
            ref = undo.enter_context(self._refs.take(snapshot_id))
            key = snapshot_id, role
            if key not in self._devices:
                manifest = await self._database.run(records.intact_manifest_of, snapshot_id)
                # Not under the lock, which no fetch may hold up.
                async with self._indexed(manifest.stacks[role].layers), self._lock:
                    if key not in self._devices:
                        device = _Device(*key)
                        await self._put(device)
                        self._devices[key] = device
            device = self._devices[key] = self._devices.pop(key)
            undo.pop_all()
        return View(device, self._layers.blockd.path(device.name), ref)

    def _indexed(self, layers: Sequence[str]) -> contextlib.AbstractAsyncContextManager[None]:
        return self._cache.indexed([layer for layer in layers if layer not in self.frozen])

    def layer_ids(self) -> set[str]:
        """Return the layers whose files blockd has open."""
        return {layer for device in self._devices.values() for layer in device.layers}

    async def units_read(
        self, snapshot_id: str, role: Role
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the units of a view that have been read, and when each last was."""
        return await self._layers.blockd.reads(_Device(snapshot_id, role).name)

    async def chunks_under(
        self, snapshot_id: str, role: Role, units: NDArray[np.int64]
    ) -> list[Chunks]:
        """Return the chunks of layers that hold these units of a view."""
        device = self._devices.get((snapshot_id, role))
        return await asyncio.to_thread(_chunks_under, device.table, units) if device else []

    async def reads(self) -> AsyncIterator[tuple[str, NDArray[np.int64], NDArray[np.float64]]]:
        """Yield each cached layer with its chunks that have been read through a view, and when."""
        for key, device in list(self._devices.items()):
            if not self._cache.copies.keys().isdisjoint(device.layers):
                units, times = await self.units_read(*key)
                for layer_id, chunks, places in await self.chunks_under(*key, units):
                    yield layer_id, chunks, times[places]

    async def flatten(self, layers: Sequence[str], offsets: Sequence[int] = ()) -> ExtentTable:
        """Merge the extents of layers that the cache keeps `indexed`, or that a view has."""
        pages = {layer: self.frozen[layer] for layer in layers if layer in self.frozen}
        tables = {layer: await each.table() for layer, each in pages.items()}
        placed = zip(layers, itertools.chain(offsets, itertools.repeat(0)), strict=False)

        def merge() -> ExtentTable:
            return stack(
                [(tables.get(name) or self._layers.table(name)).moved(at) for name, at in placed]
            )

        return await asyncio.to_thread(merge)

    async def _put(self, device: _Device) -> None:
        manifest = await self._database.run(records.intact_manifest_of, device.snapshot_id)
        wanted = manifest.stacks[device.role]
        table = await self.flatten(wanted.layers, wanted.offsets)
        is_memory = device.role is Role.MEMORY
        await self._layers.blockd.put_view(device.name, wanted.size, table, is_memory=is_memory)
        device.layers = wanted.layers
        device.table = table

    async def repoint(self, layer_id: str) -> None:
        """Make all views stop reading the old source of a layer that was drained or merged."""
        async with self._lock:
            self.frozen.pop(layer_id, None)
            for key, device in list(self._devices.items()):
                if layer_id not in device.layers:
                    continue
                if device.users:
                    with contextlib.suppress(SnapshotLost):
                        await self._put(device)
                else:
                    await self._remove(key)

    async def trim(self, deleted: Container[str]) -> None:
        """Remove the views of deleted snapshots, and the longest unused if there are too many."""
        async with self._lock:
            idle = [key for key, device in self._devices.items() if not device.users]
            for number, key in enumerate(reversed(idle)):
                is_unwanted = key[0] in deleted or number >= _MAX_IDLE_VIEWS
                # It may have been opened while an earlier one was being removed.
                if is_unwanted and not self._devices[key].users:
                    await self._remove(key)

    async def _remove(self, key: tuple[str, Role]) -> None:
        await self._layers.blockd.remove(self._devices.pop(key).name)

    async def restart_blockd(self) -> None:
        """Start a new blockd with no devices. Views that are open stay broken."""
        async with self._lock:
            self._devices.clear()
            await self._layers.blockd.start()
