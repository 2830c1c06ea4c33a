"""Finds the snapshot to start from, in the shape that was asked for."""

import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select

from agentenv.config import MAX_DISK_MIB
from agentenv.errors import ImageNotFound, InvalidRequest, NotFound, prefix_errors
from agentenv.runtime.booting import reboot
from agentenv.runtime.context import RuntimeContext
from agentenv.storage.catalog.schema import variants
from agentenv.storage.snapshots import build_cache, names
from agentenv.storage.snapshots.manifest import Drive, MachineSize, Manifest, Role
from agentenv.storage.snapshots.records import manifest_of
from agentenv.tasks import KeyedExecutor
from agentenv.templates.images import Images, is_local

# A snapshot's ID, or a tag that only this server gives.
_OURS = re.compile(rf"[0-9a-f]{{20}}(:.*)?|.*:(default|{names.UUID.pattern})")


@dataclass(frozen=True)
class Attachment:
    """An image that is mounted as a drive. Its repr is part of a stored key."""

    image: str
    read_only: bool
    sub_path: str
    mount_path: str
    size_mib: int | None


@dataclass(frozen=True)
class ShapeRequest:
    """The size and drives that a create asks for. What is None is as in the template."""

    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    kernel_arguments: str = ""
    attachments: Sequence[Attachment] = ()


def grown(manifest: Manifest, size_mib: int | None) -> Manifest:
    """Return the manifest with a disk of at least this size. A disk never shrinks."""
    if size_mib is None or size_mib << 20 <= manifest.disk_size:
        return manifest
    if size_mib > MAX_DISK_MIB or manifest.boot.drives:
        raise InvalidRequest(f"a disk grows up to {MAX_DISK_MIB} MiB, and only without drives")
    return manifest.with_disk(size=size_mib << 20).with_boot(root_size=size_mib << 20)


def _attached(manifest: Manifest, source: Manifest, wanted: Attachment) -> Manifest:
    """Append a drive to the one disk, so that a checkpoint holds all at the same instant."""
    disk = manifest.stacks[Role.DISK]
    source = grown(source.as_before_boot(), wanted.size_mib)
    added = source.stacks[Role.DISK].layers
    paths = {"sub_path": wanted.sub_path, "mount_path": wanted.mount_path}
    drive = Drive(offset=disk.size, size=source.disk_size, read_only=wanted.read_only, **paths)
    below = (*disk.offsets, *[0] * (len(disk.layers) - len(disk.offsets)))
    return manifest.with_boot(drives=(*manifest.boot.drives, drive)).with_disk(
        size=disk.size + drive.size,
        layers=disk.layers + added,
        shared=len(disk.layers + added),
        offsets=(*below, *[drive.offset] * len(added)),
    )


def _may_be_an_image(db: Connection, reference: str) -> bool:
    """Tell whether to pull a name that was not found.

    A missing tag of a user's own template is pulled only if that template is named after its image,
    as `aenv pull` does.
    """
    looks_like_one = bool(re.search("[:/]", reference)) and not _OURS.fullmatch(reference)
    try:
        template = names.template(db, reference)
    except NotFound:
        return looks_like_one
    if template.recipe != names.BUILD:
        return template.recipe in (names.IMAGE, names.UPLOAD)
    images = (manifest_of(db, each.snapshot_id).image for each in names.tags_of(db, template.id))
    return looks_like_one and any(f"/{template.name}@" in (image or "") for image in images)


class TemplateResolver:
    """The service that finds, pulls or boots the snapshot that a create starts from."""

    def __init__(self, runtime: RuntimeContext, images: Images) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._images = images
        self._boots = KeyedExecutor()

    @contextlib.asynccontextmanager
    async def resolve(
        self, reference: str, shape: ShapeRequest, *, memory: bool = True, is_image: bool = False
    ) -> AsyncIterator[tuple[names.NamedSnapshot, Manifest]]:
        """Yield a name's snapshot, and the manifest to start from in this shape.

        Both stay for as long as the body runs. Without `memory`, the snapshot's disk is booted.
        """
        with contextlib.ExitStack() as refs:
            named, manifest = await self._hold_current(reference, refs, is_image)
            usual = manifest.size
            size = MachineSize(
                vcpus=usual.vcpus if shape.vcpus is None else shape.vcpus,
                memory_mib=usual.memory_mib if shape.memory_mib is None else shape.memory_mib,
            )
            grows = grown(manifest, shape.disk_mib) is not manifest
            differs = size != manifest.size or grows or shape.kernel_arguments or shape.attachments
            if named.recipe is None and manifest.platform and memory:
                if differs:
                    raise InvalidRequest(
                        f"snapshot '{reference}' is a running guest with cpuCount"
                        f" {manifest.size.vcpus} and memoryMB {manifest.size.memory_mib},"
                        " and cannot start at another size but with memory: false"
                    )
            elif (
                differs
                or not named.recipe
                or not self._runtime.drivers.can_restore(manifest.platform)
            ):
                manifest = await self._variant(named, size, shape, refs)
            yield named, manifest

    async def _is_pulled(self, reference: str) -> bool:
        with contextlib.suppress(InvalidRequest):
            return ":" in reference and bool(await self._images.known(reference, refresh=False))
        return False

    async def _find(self, reference: str, is_image: bool) -> names.NamedSnapshot:
        if is_image:
            return await self._images.template(reference)
        shared = self._runtime.repository_sync.names
        run = self._store.database.run
        if "@" not in reference:
            outage = await shared.refresh(
                reference, has_fallback=lambda: self._is_pulled(reference)
            )
            try:
                return await run(names.resolve, reference)
            except NotFound:
                with contextlib.suppress(InvalidRequest):
                    if known := await self._images.known(reference, refresh=not outage):
                        return known
                if outage:
                    raise outage from None
                await shared.refresh_template(reference, most=1)
                if not await run(_may_be_an_image, reference):
                    # This raises an error whose text depends on the template's other tags.
                    return await run(names.resolve, reference)
        with prefix_errors(f"template '{reference[:200]}' not found"):
            return await self._images.template(reference)

    async def built(self, image: str) -> names.NamedSnapshot | None:
        """Find the caller's own built template that has an image's name. No tag means `latest`."""
        try:
            name, tag = names.split(image)
        except InvalidRequest:
            return None
        if "@" in image:
            return None
        wanted = (names.DEFAULT_TAG, "latest") if tag is None else (tag,)
        for each in (*wanted, names.DEFAULT_TAG) if tag == "latest" else wanted:
            # In an outage of the repository, only this node's templates are found.
            await self._runtime.repository_sync.names.refresh(f"{name}:{each}")
            with contextlib.suppress(NotFound):
                named = await self._store.database.run(names.resolve, f"{name}:{each}")
                if named.recipe == names.BUILD:
                    return named
        return None

    async def local_image(self, name: str) -> names.NamedSnapshot:
        """Find the template that `docker run` means by a name, without pulling anything."""
        known = await self._images.known(name)
        found = known if known and is_local(known) else await self.built(name) or known
        if name in (names.BASE, f"{names.BASE}:latest") and not found:
            return await self._store.database.run(names.resolve, names.BASE)
        if not found:
            raise ImageNotFound(f"no template is called {name[:200]!r}; pull or build it first")
        return found

    async def hold(
        self, reference: str, refs: contextlib.ExitStack, *, is_image: bool = False
    ) -> tuple[names.NamedSnapshot, Manifest]:
        """Find or pull a name's snapshot, and add a reference to it to `refs`."""
        while True:
            named = await self._find(reference, is_image)
            refs.enter_context(self._store.refs.take(named.snapshot_id))
            # If it was collected before the reference was taken, the name has moved on or gone too.
            with contextlib.suppress(NotFound):
                return named, await self._store.manifest(named.snapshot_id)

    async def _hold_current(
        self, reference: str, refs: contextlib.ExitStack, is_image: bool
    ) -> tuple[names.NamedSnapshot, Manifest]:
        """Do as `hold` does, but follow an image's tag that has moved in its registry."""
        named, manifest = await self.hold(reference, refs, is_image=is_image)
        is_pinned = reference.endswith(named.build_id)
        if not is_pinned and await self._images.renew(named, manifest.image):
            return await self.hold(reference, refs, is_image=is_image)
        return named, manifest

    async def _variant(
        self,
        named: names.NamedSnapshot,
        size: MachineSize,
        shape: ShapeRequest,
        refs: contextlib.ExitStack,
    ) -> Manifest:
        """Boot the template's disk in another shape, once for as long as the template lasts."""
        drives = [
            ((await self._hold_current(wanted.image, refs, True))[1], wanted)
            for wanted in shape.attachments
        ]
        key = build_cache.key_of(
            *(size, shape.disk_mib, shape.kernel_arguments, self._runtime.drivers.default.platform),
            [(source.id, wanted) for source, wanted in drives],
        )
        identity = {"source_id": named.snapshot_id, "key": key}

        def change(manifest: Manifest) -> Manifest:
            # Without what its start command wrote, since that runs again.
            manifest = grown(
                manifest.as_before_boot() if named.recipe else manifest, shape.disk_mib
            )
            for source, wanted in drives:
                manifest = _attached(manifest, source, wanted)
            arguments = shape.kernel_arguments or manifest.boot.kernel_arguments
            return manifest.with_boot(kernel_arguments=arguments)

        def record(db: Connection, snapshot_id: str) -> None:
            db.execute(insert(variants), {**identity, "snapshot_id": snapshot_id})

        async def find_or_boot() -> str:
            query = select(variants.c.snapshot_id).filter_by(**identity)
            if found := await self._store.database.run(lambda db: db.scalar(query)):
                return str(found)
            with await reboot(
                self._runtime,
                named.snapshot_id,
                size,
                record,
                is_template=True,
                online=named.recipe is not None,
                change=change,
            ) as snapshot:
                return snapshot.id

        return await self._store.manifest(
            await self._boots.single_flight(str(identity), find_or_boot)
        )

    async def close(self) -> None:
        """Cancel the boots under way."""
        await self._boots.abandon()
