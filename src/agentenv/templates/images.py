"""Templates that are simply images, and images that are made of snapshots."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterable, AsyncIterator, Callable

from agentenv.catalog import owners
from agentenv.errors import ImageError, ImageNotFound, NotFound, naming
from agentenv.images import oci
from agentenv.images.archives import Archive
from agentenv.images.converter import Converter
from agentenv.images.export import Export
from agentenv.images.logins import Login
from agentenv.images.references import Reference
from agentenv.images.registry import Registries
from agentenv.images.staging import Staging, receive
from agentenv.programs import ARCHITECTURES
from agentenv.sandboxes.booting import reboot
from agentenv.sandboxes.host import Host
from agentenv.sandboxes.operations import Operations
from agentenv.snapshots import cache, names
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.manifest import Role
from agentenv.templates.workshop import clean_disk

log = logging.getLogger(__name__)


class Images:
    def __init__(self, host: Host, registries: Registries, staging: Staging) -> None:
        self.registries = registries
        self._host, self._store, self._staging = host, host.store, staging
        machine, on_demand = host.settings.machine, host.settings.image.overlaybd == "on_demand"
        self._architecture = ARCHITECTURES[machine.architecture].debian_name
        self._converter = Converter(host.store, staging, machine.disk_size_mib, on_demand=on_demand)
        self._pulls = Operations()

    async def close(self) -> None:
        await self._pulls.abandon()

    async def _disk(self, source: oci.Source, say: Callable[[str], None]) -> Hold:
        image = await source.image(self._architecture)
        defaults = image.config.defaults()
        with await self._converter.convert(image, source, say) as layers:
            key = cache.key_of("image", layers.id, defaults.model_dump())
            return await cache.find(self._store, key) or await self._store.derive(
                layers.id,
                lambda manifest: manifest.changed(defaults=defaults),
                lambda db, snapshot_id: cache.put(db, key, snapshot_id),
            )

    async def _search(
        self, name: str, login: Login | None, say: Callable[[str], None]
    ) -> tuple[Reference, Hold]:
        async def pull(reference: Reference) -> tuple[Reference, Hold]:
            with naming(f"image {reference}"):
                return reference, await self._disk(self.registries.open(reference, login), say)

        *others, last = self.registries.candidates(name)
        for reference in others:
            with contextlib.suppress(ImageNotFound):
                return await pull(reference)
        return await pull(last)

    async def known(self, name: str, *, refresh: bool = True) -> names.Tagged | None:
        """Here, or with `refresh`, to any node."""
        for reference in map(str, self.registries.candidates(name)):
            with contextlib.suppress(NotFound):
                if refresh:
                    return await self._host.sharing.names.resolve(reference)
                return await self._store.database.run(names.resolve, reference)
        return None

    async def disk(self, name: str, login: Login | None, say: Callable[[str], None]) -> Hold:
        """As the registry has it now. Its user is empty if the image names none."""
        known = await self.known(name)
        if known and known.recipe == names.UPLOAD:
            with self._store.holds.take(known.snapshot_id):
                # The snapshot that it was booted from has gone, and this stands in for it.
                key = cache.key_of("upload", known.snapshot_id)
                return await cache.find(self._store, key) or await self._store.derive(
                    known.snapshot_id,
                    lambda manifest: manifest.as_before_boot().with_user({"0": ""}),
                    lambda db, snapshot_id: cache.put(db, key, snapshot_id),
                )
        return (await self._search(name, login, say))[1]

    async def _publish(self, disk: Hold, reference: Reference, recipe: str) -> names.Tagged:
        with disk, naming(f"image {reference}"):
            snapshot = await reboot(
                self._host,
                disk.id,
                (await self._store.base_manifest()).size,
                lambda db, snapshot_id: names.bind(db, str(reference), snapshot_id, recipe=recipe),
                is_template=True,
                # As a number, so that `disk` can tell it from an image that asks for root.
                change=lambda manifest: manifest.with_user({"": "0"}),
            )
        with snapshot:
            return await self._store.database.run(names.resolve, str(reference))

    async def template(self, name: str) -> names.Tagged:
        """Pulled once, however many ask, and then kept until it is deleted."""

        async def pull() -> names.Tagged:
            if known := await self.known(name):
                return known
            reference, disk = await self._search(name, None, log.info)
            return await self._publish(disk, reference, names.IMAGE)

        subject = owners.scoped(str(self.registries.candidates(name)[0]))
        return await self.known(name) or await self._pulls.share(subject, pull)

    async def upload(
        self, name: str, content: AsyncIterable[bytes], wanted: str | None
    ) -> names.Tagged:
        reference, limit = self.registries.candidates(name)[0], self._host.settings.largest_upload
        if reference.is_digest:
            raise ImageError("an uploaded image is named with a tag, and not a digest")
        async with self._staging.room() as room:
            await receive(content, room / "upload", limit)
            with naming(f"image {reference}"):
                archive = await asyncio.to_thread(Archive.split, room / "upload", wanted, limit)
                (room / "upload").unlink()
                disk = await self._disk(archive, log.info)
        return await self._publish(disk, reference, names.UPLOAD)

    @contextlib.asynccontextmanager
    async def exported(self, tagged: names.Tagged) -> AsyncIterator[Export]:
        """The caller holds the snapshot."""
        async with self._staging.room() as room:
            with await clean_disk(self._host, tagged) as disk:
                defaults = (await self._store.manifest(disk.id)).defaults
                view = await self._store.views.open(disk.id, Role.DISK)
                with contextlib.closing(view):
                    export = await Export.of(view.path, defaults, self._architecture, room)
            yield export
