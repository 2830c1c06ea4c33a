"""Templates that are simply images, and images that are made of snapshots."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterable, AsyncIterator
from typing import NamedTuple

from agentenv.errors import ImageError, ImageNotFound, NotFound, prefix_errors
from agentenv.host.probes import ARCHITECTURES
from agentenv.runtime.booting import reboot
from agentenv.runtime.context import RuntimeContext
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots import build_cache, names
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.tasks import KeyedExecutor
from agentenv.templates.disks import clean_disk, derive_cached
from agentenv.templates.oci import spec
from agentenv.templates.oci.archives import Archive, Export, Staging, receive
from agentenv.templates.oci.converter import Converter
from agentenv.templates.oci.distribution import Login
from agentenv.templates.oci.references import Reference
from agentenv.templates.oci.registry import Registries
from agentenv.templates.tools import Progress

log = logging.getLogger(__name__)

SCRATCH = "scratch"
_LOOKUP_SECONDS = 60


class _FoundImage(NamedTuple):
    reference: Reference
    source: spec.Source
    image: spec.Image


class Images:
    """The service that pulls, imports and exports images."""

    def __init__(self, runtime: RuntimeContext, registries: Registries, staging: Staging) -> None:
        self.registries = registries
        self._runtime = runtime
        self._store = runtime.store
        self._staging = staging
        machine = runtime.settings.machine
        on_demand = runtime.settings.image.overlaybd == "on_demand"
        self._architecture = ARCHITECTURES[machine.architecture].debian_name
        self._converter = Converter(
            runtime.store, staging, machine.disk_size_mib, on_demand=on_demand
        )
        self._pulls = KeyedExecutor()
        # What `triggers` has just read, for the build that follows. Registries count each read.
        self._looked_up: dict[str, _FoundImage] = {}

    async def close(self) -> None:
        """Cancel the pulls under way."""
        await self._pulls.abandon()

    async def _disk(
        self, image: spec.Image, source: spec.Source | None, progress: Progress
    ) -> SnapshotRef:
        """Convert an image to a disk that has the image's user, directory and variables."""
        defaults = image.config.defaults()
        with await self._converter.convert(image, source, progress) as layers:
            key = build_cache.key_of("image", layers.id, defaults.model_dump())
            return await derive_cached(
                self._store, key, layers.id, lambda manifest: manifest.changed(defaults=defaults)
            )

    async def _look_up(self, name: str, login: Login | None) -> _FoundImage:
        """Read an image's description from the first of the search registries that has it."""

        async def read(reference: Reference) -> _FoundImage:
            with prefix_errors(f"image {reference}"):
                source = self.registries.open(reference, login)
                return _FoundImage(reference, source, await source.image(self._architecture))

        *others, last = self.registries.candidates(name)
        for reference in others:
            with contextlib.suppress(ImageNotFound):
                return await read(reference)
        return await read(last)

    async def _pull(self, found: _FoundImage, progress: Progress) -> SnapshotRef:
        with prefix_errors(f"image {found.reference}"):
            return await self._disk(found.image, found.source, progress)

    async def triggers(self, name: str) -> tuple[str, ...]:
        """Return an image's ONBUILD instructions, without pulling its layers."""
        known = await self.known(name)
        if known and known.recipe == names.UPLOAD:
            return (await self._store.manifest(known.snapshot_id)).defaults.triggers
        found = self._looked_up[owners.scoped(name)] = await self._look_up(name, None)
        loop = asyncio.get_running_loop()
        loop.call_later(_LOOKUP_SECONDS, self._looked_up.pop, owners.scoped(name), None)
        return found.image.config.defaults().triggers

    async def known(self, name: str, *, refresh: bool = True) -> names.NamedSnapshot | None:
        """Find an image's template on this node, or with `refresh`, on any node."""
        for reference in map(str, self.registries.candidates(name)):
            with contextlib.suppress(NotFound):
                if refresh:
                    return await self._runtime.repository_sync.names.resolve(reference)
                return await self._store.database.run(names.resolve, reference)
        return None

    async def disk(self, name: str, login: Login | None, progress: Progress) -> SnapshotRef:
        """Return an image's disk as its registry has it now, or as it was uploaded.

        Its user is empty if the image names none.
        """
        if name == SCRATCH:
            return await self._disk(spec.EMPTY_IMAGE, None, progress)
        known = await self.known(name)
        if known and known.recipe == names.UPLOAD:
            with self._store.refs.take(known.snapshot_id):
                # The snapshot that it was booted from has gone, and this stands in for it.
                key = build_cache.key_of("upload", known.snapshot_id)
                return await derive_cached(
                    self._store,
                    key,
                    known.snapshot_id,
                    lambda manifest: manifest.as_before_boot().with_user({"0": ""}),
                )
        found = None if login else self._looked_up.pop(owners.scoped(name), None)
        return await self._pull(found or await self._look_up(name, login), progress)

    async def _boot_as_template(
        self, disk: SnapshotRef, reference: Reference, recipe: str
    ) -> names.NamedSnapshot:
        with disk, prefix_errors(f"image {reference}"):
            snapshot = await reboot(
                self._runtime,
                disk.id,
                (await self._store.base_manifest()).size,
                lambda db, snapshot_id: names.bind(db, str(reference), snapshot_id, recipe=recipe),
                is_template=True,
                # As a number, so that `disk` can tell it from an image that asks for root.
                change=lambda manifest: manifest.with_user({"": "0"}),
            )
        with snapshot:
            return await self._store.database.run(names.resolve, str(reference))

    async def template(self, name: str) -> names.NamedSnapshot:
        """Return an image's template. It is pulled once, and kept until it is deleted."""

        async def pull() -> names.NamedSnapshot:
            if known := await self.known(name):
                return known
            found = await self._look_up(name, None)
            disk = await self._pull(found, log.info)
            return await self._boot_as_template(disk, found.reference, names.IMAGE)

        subject = owners.scoped(str(self.registries.candidates(name)[0]))
        return await self.known(name) or await self._pulls.single_flight(subject, pull)

    async def upload(
        self, name: str, content: AsyncIterable[bytes], wanted: str | None
    ) -> names.NamedSnapshot:
        """Make a template of the image in an archive. `wanted` chooses among several."""
        reference = self.registries.candidates(name)[0]
        limit = self._runtime.settings.max_upload_bytes
        if reference.is_digest:
            raise ImageError("an uploaded image is named with a tag, and not a digest")
        async with self._staging.directory() as directory:
            await receive(content, directory / "upload", limit)
            with prefix_errors(f"image {reference}"):
                archive = await asyncio.to_thread(Archive, directory / "upload", wanted, limit)
                (directory / "upload").unlink()
                disk = await self._disk(await archive.image(self._architecture), archive, log.info)
        return await self._boot_as_template(disk, reference, names.UPLOAD)

    @contextlib.asynccontextmanager
    async def exported(self, named: names.NamedSnapshot) -> AsyncIterator[Export]:
        """Yield a snapshot's disk as an image. The caller has a reference to the snapshot."""
        async with self._staging.directory() as directory:
            with await clean_disk(self._runtime, named) as disk:
                defaults = (await self._store.manifest(disk.id)).defaults
                view = await self._store.views.open(disk.id, Role.DISK)
                with contextlib.closing(view):
                    export = await Export.of(view.path, defaults, self._architecture, directory)
            yield export
