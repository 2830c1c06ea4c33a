"""Turns an image into a disk, with a layer for each of its own. Common bases are converted once."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from sqlalchemy import Connection

from agentenv.config import CPUS
from agentenv.errors import FormatError, ImageError, prefix_errors
from agentenv.storage.layers.blobs import Blob
from agentenv.storage.layers.copies import CachedLayer
from agentenv.storage.layers.store import new_layer_id
from agentenv.storage.snapshots import build_cache
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.tasks import KeyedExecutor, cancel
from agentenv.templates.oci import spec, workers
from agentenv.templates.oci.archives import Staging
from agentenv.templates.oci.registry import Repository, record_origin
from agentenv.templates.tools import Progress

# Raise it when a change should reach images that are already converted.
_REVISION = 1
_DOWNLOADS_AT_ONCE = 3


def _is_overlaybd(layer: spec.Descriptor) -> bool:
    if "turbo" in layer.annotation(f"{spec.OVERLAYBD}version"):
        raise ImageError("it is a TurboOCI image; use the ordinary one that it was made from")
    named = layer.annotation(f"{spec.OVERLAYBD}blob-digest")
    if named and named != layer.digest:
        raise ImageError(f"its layer {layer.digest} only points to another overlaybd blob")
    kind = layer.annotation(f"{spec.OVERLAYBD}blob-fs-type")
    if kind not in ("", "ext4"):
        raise ImageError(f"its file system is {kind[:50]!r}, and only ext4 is supported")
    return bool(named) or "overlaybd" in layer.media_type or "zfile" in layer.media_type


class Converter:
    """The maker of disks from images, which caches each chain of layers."""

    def __init__(
        self, store: SnapshotStore, staging: Staging, disk_mib: int, *, on_demand: bool
    ) -> None:
        self._store = store
        self._staging = staging
        self._disk_mib = disk_mib
        self._on_demand = on_demand
        self._keys = KeyedExecutor()
        self._unpack_slots = asyncio.Semaphore(CPUS)

    async def convert(
        self, image: spec.Image, source: spec.Source | None, progress: Progress
    ) -> SnapshotRef:
        """Convert the layers that are not cached, and return a snapshot that is only a disk.

        An image with no layers needs no source.
        """
        # Acceleration layers are only traces for prefetching.
        pairs = [
            (layer, diff_id)
            for layer, diff_id in zip(image.layers, image.diff_ids, strict=True)
            if not layer.annotation(f"{spec.OVERLAYBD}acceleration-layer")
        ]
        kinds = {_is_overlaybd(layer) for layer, _ in pairs}
        if len(kinds) > 1:
            raise ImageError("it mixes overlaybd layers with ordinary ones")
        layers: list[spec.Descriptor | None] = [layer for layer, _ in pairs]
        is_native = True in kinds
        if is_native:
            origin = source if self._on_demand and isinstance(source, Repository) else None
            # Later reads are the node's own, and could be led to any address.
            origin = None if origin and origin.is_restricted else origin
            # Nothing proves that a registry's blob is what its digest says, so none shares it.
            place = origin and (origin.reference.registry, origin.login)
            facts: list[object] = [(layer.digest, place) for layer, _ in pairs]
        else:
            origin = None
            # The bottom layer is an empty file system, and has no blob.
            layers = [None, *layers]
            facts = [(_REVISION, self._disk_mib), *(diff_id for _, diff_id in pairs)]
        keys = list(itertools.accumulate(facts, build_cache.key_of, initial="layers"))[1:]

        async with contextlib.AsyncExitStack() as stack:
            directory = await stack.enter_async_context(self._staging.directory())
            top, locks = await self._claim(keys, stack)
            missing = range(len(keys) - len(locks), len(keys))
            wanted = {at: blob for at, blob in enumerate(layers) if blob and at in missing}
            downloads = self._download(source, {} if origin else wanted, directory, stack)
            for at, lock in zip(missing, locks, strict=True):
                blob = layers[at]
                number = at + 1 if is_native else at
                with prefix_errors(f"layer {number} of {len(pairs)}"), lock:
                    if blob:
                        progress(f"Layer {number} of {len(pairs)}: {blob.size / 1e6:.1f} MB")
                    file = await downloads[at] if at in downloads else None
                    if blob and is_native:
                        make = functools.partial(self._copy_overlaybd, blob, origin, file)
                    else:
                        make = functools.partial(self._unpack, top, file, str(facts[at]))
                    top = stack.enter_context(await self._add(top, keys[at], make, origin, blob))
                    if file:
                        file.unlink()
            assert top
            return top.clone()

    async def _claim(
        self, keys: Sequence[str], stack: contextlib.AsyncExitStack
    ) -> tuple[SnapshotRef | None, list[contextlib.ExitStack]]:
        """Return the longest chain that is cached, and a held lock for each layer after it."""
        top = None
        locks: list[contextlib.ExitStack] = []
        for key in keys:
            lock = self._keys.lock(key)
            await lock.acquire()
            locks.append(stack.enter_context(contextlib.ExitStack()))
            locks[-1].callback(lock.release)
            found = await build_cache.find(self._store, key) if len(locks) == 1 else None
            if found:
                top = stack.enter_context(found)
                locks.pop().close()
        return top, locks

    @staticmethod
    def _download(
        source: spec.Source | None,
        blobs: dict[int, spec.Descriptor],
        directory: Path,
        stack: contextlib.AsyncExitStack,
    ) -> dict[int, asyncio.Task[Path]]:
        slots = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

        async def download(blob: spec.Descriptor, path: Path) -> Path:
            assert source
            async with slots:
                await source.download(blob, path)
            return path

        tasks = {at: asyncio.create_task(download(blobs[at], directory / str(at))) for at in blobs}
        for task in tasks.values():
            # Only the first failure is reported.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        stack.push_async_callback(cancel, *tasks.values())
        return tasks

    async def _add(
        self,
        parent: SnapshotRef | None,
        key: str,
        make: Callable[[Path], Awaitable[None]],
        origin: Repository | None,
        blob: spec.Descriptor | None,
    ) -> SnapshotRef:
        layer_id = new_layer_id()

        def record(db: Connection, snapshot_id: str) -> None:
            build_cache.put(db, key, snapshot_id)
            if origin and blob:
                record_origin(db, layer_id, origin, blob)

        try:
            await make(self._store.layers.path(layer_id))
        except BaseException:
            await self._store.layers.remove([layer_id])
            raise
        return await self._store.add_disk_layer(parent.id if parent else None, layer_id, record)

    async def _unpack(
        self, parent: SnapshotRef | None, archive: Path | None, diff_id: str, path: Path
    ) -> None:
        if parent is None or archive is None:
            await asyncio.to_thread(workers.make_empty, path, self._disk_mib)
            return
        lower = (await self._store.manifest(parent.id)).stacks[Role.DISK]
        # The worker reads the files themselves.
        async with self._unpack_slots, self._store.cache.whole(lower.layers):
            table = await self._store.views.flatten(lower.layers)
            actual = await workers.unpack(archive, table, lower.size, path)
            if actual != diff_id:
                raise ImageError(f"it is damaged: it unpacks to {actual}, and not to {diff_id}")

    @staticmethod
    async def _copy_overlaybd(
        blob: spec.Descriptor, origin: Repository | None, file: Path | None, path: Path
    ) -> None:
        def read_file(offset: int, length: int) -> bytes:
            assert file
            with open(file, "rb") as opened:
                return os.pread(opened.fileno(), length, offset)

        async def read(offset: int, length: int) -> bytes:
            if origin:
                return await origin.read(blob.digest, offset, length)
            return await asyncio.to_thread(read_file, offset, length)

        try:
            copy = await CachedLayer.create(path, await Blob.open(read, blob.size))
            if not origin:
                await copy.complete()
        except FormatError as error:
            raise ImageError(str(error).replace(str(path), "it")) from error
