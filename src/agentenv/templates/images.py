"""Templates that are simply images, and images that are made of snapshots."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterable, AsyncIterator

from sqlalchemy import Connection

from agentenv.errors import AenvError, ImageError, NotFound, prefix_errors
from agentenv.runtime.booting import reboot
from agentenv.runtime.context import RuntimeContext
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots import build_cache, names
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import ManifestChange
from agentenv.tasks import KeyedExecutor
from agentenv.templates.disks import clean_disk, derive_cached
from agentenv.templates.oci import spec
from agentenv.templates.oci.archives import Archive, Export, Staging, receive
from agentenv.templates.oci.logins import Login
from agentenv.templates.oci.references import Reference, parse
from agentenv.templates.oci.registry import Registries
from agentenv.templates.pulls import Pulls
from agentenv.templates.tools import Progress

log = logging.getLogger(__name__)

SCRATCH = "scratch"
# A create waits this long for an image whose tag has moved, and then takes the older one.
_RENEWAL_SECONDS = 30
_LOCAL = {"source": "local"}


def is_local(named: names.NamedSnapshot) -> bool:
    """Tell whether an image's tag was set here, so that no registry's has a say in it."""
    return named.recipe == names.UPLOAD or named.metadata == _LOCAL


def _bind(db: Connection, reference: Reference, snapshot_id: str, recipe: str) -> None:
    metadata = _LOCAL if recipe == names.UPLOAD else None
    # A template has one recipe, and its pulled tags must go on being followed.
    with contextlib.suppress(NotFound):
        if names.template(db, str(reference)).recipe == names.IMAGE:
            recipe = names.IMAGE
    names.bind(db, str(reference), snapshot_id, recipe=recipe, metadata=metadata)


class Images:
    """The service that makes templates of images, and images of snapshots."""

    def __init__(self, runtime: RuntimeContext, registries: Registries, staging: Staging) -> None:
        self.registries = registries
        self._runtime = runtime
        self._store = runtime.store
        self._staging = staging
        self._pulls = Pulls(runtime.store, runtime.settings, registries, staging)
        self._boots = KeyedExecutor()

    async def close(self) -> None:
        """Cancel the pulls under way."""
        await self._boots.abandon()

    async def _uploaded(self, name: str, login: Login | None, must_pull: bool) -> str | None:
        """Return the snapshot of an uploaded image. For another, prepare the pull that follows."""
        known = await self.known(name)
        if known and is_local(known):
            return known.snapshot_id
        if known and not must_pull:
            # Another node may have followed the tag already.
            image = (await self._store.manifest(known.snapshot_id)).image
            must_pull = bool(image) and not self._pulls.is_current(parse(known.reference), image)
        if must_pull:
            self._pulls.forget_checks(name, login)
        return None

    async def triggers(self, name: str, *, must_pull: bool) -> tuple[str, ...]:
        """Return an image's ONBUILD instructions, without pulling its layers."""
        if uploaded := await self._uploaded(name, None, must_pull):
            return (await self._store.manifest(uploaded)).defaults.triggers
        return await self._pulls.triggers(name)

    async def known(self, name: str, *, refresh: bool = True) -> names.NamedSnapshot | None:
        """Find an image's template on this node, or with `refresh`, on any node."""
        for reference in map(str, self.registries.candidates(name)):
            with contextlib.suppress(NotFound):
                if refresh:
                    return await self._runtime.repository_sync.names.resolve(reference)
                return await self._store.database.run(names.resolve, reference)
        return None

    async def disk(
        self, name: str, login: Login | None, progress: Progress, *, must_pull: bool
    ) -> SnapshotRef:
        """Return an image's disk. With `must_pull`, its registry is asked whatever the time.

        Its user is empty if the image names none.
        """
        if name == SCRATCH:
            return await self._pulls.convert(spec.EMPTY_IMAGE, None, progress)
        if uploaded := await self._uploaded(name, login, must_pull):
            with self._store.refs.take(uploaded):
                # The snapshot that it was booted from has gone, and this stands in for it.
                return await derive_cached(
                    self._store,
                    build_cache.key_of("upload", uploaded),
                    uploaded,
                    lambda manifest: manifest.as_before_boot().with_user({"0": ""}),
                )
        return (await self._pulls.disk(name, login, progress))[1]

    async def _boot_as_template(
        self,
        disk: SnapshotRef,
        reference: Reference,
        recipe: str,
        change: ManifestChange = lambda manifest: manifest,
    ) -> names.NamedSnapshot:
        with disk, prefix_errors(f"image {reference}"):
            snapshot = await reboot(
                self._runtime,
                disk.id,
                (await self._store.base_manifest()).size,
                lambda db, snapshot_id: _bind(db, reference, snapshot_id, recipe),
                is_template=True,
                # As a number, so that `disk` can tell it from an image that asks for root.
                change=lambda manifest: change(manifest).with_user({"": "0"}),
            )
        with snapshot:
            return await self._store.database.run(names.resolve, str(reference))

    async def template(self, name: str) -> names.NamedSnapshot:
        """Return an image's template, and pull the image if there is none."""

        async def pull() -> names.NamedSnapshot:
            if known := await self.known(name):
                return known
            reference, disk = await self._pulls.disk(name, None, log.info)
            return await self._boot_as_template(disk, reference, names.IMAGE)

        subject = owners.scoped(str(self.registries.candidates(name)[0]))
        return await self.known(name) or await self._boots.single_flight(subject, pull)

    async def pull(self, name: str, login: Login | None) -> names.NamedSnapshot:
        """Ask an image's registry now, and make the image's template if it is new or has moved."""

        async def pull() -> names.NamedSnapshot:
            self._pulls.forget_checks(name, login)
            reference, disk = await self._pulls.disk(name, login, log.info)
            with disk:
                known = await self.known(str(reference))
                if known and not is_local(known):
                    had, wanted = map(self._store.manifest, (known.snapshot_id, disk.id))
                    if (await had).image == (await wanted).image:
                        return known
                return await self._boot_as_template(disk.clone(), reference, names.IMAGE)

        subject = owners.scoped(str(self.registries.candidates(name)[0]))
        return await self._boots.run(subject, pull)

    def _own_name(self, name: str) -> Reference:
        reference = self.registries.candidates(name)[0]
        if reference.is_digest:
            raise ImageError("an uploaded image is named with a tag, and not a digest")
        return reference

    async def tag(
        self, source: names.NamedSnapshot, name: str, config: spec.Runtime | None
    ) -> names.NamedSnapshot:
        """Give a template an image's name too, or make an image of a snapshot's disk.

        The caller has a reference to the source.
        """
        reference, run = self._own_name(name), self._store.database.run
        if source.recipe and not config:
            await run(_bind, reference, source.snapshot_id, names.UPLOAD)
            return await run(names.resolve, str(reference))

        def as_image(manifest: Manifest) -> Manifest:
            defaults = config.defaults() if config else manifest.defaults
            plain = manifest.with_boot(start_command=None, ready_command=None)
            return plain.changed(defaults=defaults, inheritance=None)

        disk = await clean_disk(self._runtime, source.snapshot_id, is_template=bool(source.recipe))
        return await self._boot_as_template(disk, reference, names.UPLOAD, as_image)

    async def renew(self, named: names.NamedSnapshot, image: str | None) -> bool:
        """Follow a pulled template's tag if that has moved. Tell whether the template has changed.

        `image` is what the template was made of. If the new one fails, the template stays.
        """
        is_pulled = named.recipe == names.IMAGE and named.owner == owners.current.get()
        reference = parse(named.reference) if is_pulled and not is_local(named) else None
        if not reference or self._pulls.is_current(reference, image):
            return False

        async def follow() -> bool:
            if not await self._pulls.has_moved(reference, None, image):
                return False
            try:
                _, disk = await self._pulls.disk(str(reference), None, log.info)
                if (await self._store.manifest(disk.id)).image == image:
                    disk.release()
                    return False
                await self._boot_as_template(disk, reference, names.IMAGE)
            except AenvError as error:
                self._pulls.keep(reference, image, error)
                return False
            self._store.schedule_collection()
            return True

        with contextlib.suppress(TimeoutError):
            # The pull goes on after the timeout.
            async with asyncio.timeout(_RENEWAL_SECONDS):
                return await self._boots.single_flight(f"renew {named.snapshot_id}", follow)
        return False

    async def upload(
        self, name: str, content: AsyncIterable[bytes], wanted: str | None
    ) -> names.NamedSnapshot:
        """Make a template of the image in an archive. `wanted` chooses among several."""
        reference, limit = self._own_name(name), self._runtime.settings.max_upload_bytes
        async with self._staging.directory() as directory:
            await receive(content, directory / "upload", limit)
            with prefix_errors(f"image {reference}"):
                archive = await asyncio.to_thread(Archive, directory / "upload", wanted, limit)
                (directory / "upload").unlink()
                image = await archive.image(self._pulls.architecture)
                disk = await self._pulls.convert(image, archive, log.info)
        return await self._boot_as_template(disk, reference, names.UPLOAD)

    @contextlib.asynccontextmanager
    async def exported(self, named: names.NamedSnapshot) -> AsyncIterator[Export]:
        """Yield a snapshot's disk as an image. The caller has a reference to the snapshot."""
        async with self._staging.directory() as directory:
            is_template = named.recipe is not None
            with await clean_disk(
                self._runtime, named.snapshot_id, is_template=is_template
            ) as disk:
                defaults = (await self._store.manifest(disk.id)).defaults
                view = await self._store.views.open(disk.id, Role.DISK)
                with contextlib.closing(view):
                    architecture = self._pulls.architecture
                    export = await Export.of(view.path, defaults, architecture, directory)
            yield export
