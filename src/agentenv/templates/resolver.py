"""Finds the snapshot to start from, in the shape that was asked for."""

import contextlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select

from agentenv.config import MAX_DISK_MIB
from agentenv.errors import InvalidRequest, NotFound, prefix_errors
from agentenv.runtime.booting import reboot
from agentenv.runtime.context import RuntimeContext
from agentenv.storage.catalog.schema import variants
from agentenv.storage.snapshots import build_cache, names
from agentenv.storage.snapshots.manifest import Drive, MachineSize, Manifest, Role
from agentenv.tasks import KeyedExecutor
from agentenv.templates.images import Images

# A snapshot's ID, or a tag that only this server gives.
_OURS = re.compile(r"[0-9a-f]{20}(:.*)?|.*:(default|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})")


@dataclass(frozen=True)
class Attachment:
    image: str
    read_only: bool
    sub_path: str
    mount_path: str
    size_mib: int | None


@dataclass(frozen=True)
class ShapeRequest:
    """Whatever is None is as the template has it."""

    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    kernel_arguments: str = ""
    attachments: Sequence[Attachment] = ()


def grown(manifest: Manifest, size_mib: int | None) -> Manifest:
    """A disk never shrinks."""
    if size_mib is None or size_mib << 20 <= manifest.disk_size:
        return manifest
    if size_mib > MAX_DISK_MIB or manifest.boot.drives:
        raise InvalidRequest(f"a disk grows up to {MAX_DISK_MIB} MiB, and only without drives")
    return manifest.with_disk(size=size_mib << 20).with_boot(root_size=size_mib << 20)


def _attached(manifest: Manifest, source: Manifest, wanted: Attachment) -> Manifest:
    """Drives lie past the root on the one disk, so a checkpoint holds all at the same instant."""
    disk, source = manifest.stacks[Role.DISK], grown(source.as_before_boot(), wanted.size_mib)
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
    """For a reference that names no template. A missing tag of a user's own is never pulled."""
    with contextlib.suppress(NotFound):
        return names.template(db, reference).recipe in (names.IMAGE, names.UPLOAD)
    return bool(re.search("[:/]", reference)) and not _OURS.fullmatch(reference)


class TemplateResolver:
    def __init__(self, runtime: RuntimeContext, images: Images) -> None:
        self._runtime, self._store, self._images = runtime, runtime.store, images
        self._boots = KeyedExecutor()

    @contextlib.asynccontextmanager
    async def resolve(
        self, reference: str, shape: ShapeRequest, *, memory: bool = True, is_image: bool = False
    ) -> AsyncIterator[tuple[names.NamedSnapshot, Manifest]]:
        """The snapshot stays for as long as the body runs. Without `memory`, its disk is booted."""
        with contextlib.ExitStack() as holds:
            tagged, manifest = await self.hold(reference, holds, is_image=is_image)
            size = MachineSize(
                vcpus=manifest.size.vcpus if shape.vcpus is None else shape.vcpus,
                memory_mib=manifest.size.memory_mib
                if shape.memory_mib is None
                else shape.memory_mib,
            )
            grows = grown(manifest, shape.disk_mib) is not manifest
            differs = size != manifest.size or grows or shape.kernel_arguments or shape.attachments
            if tagged.recipe is None and manifest.platform and memory:
                if differs:
                    raise InvalidRequest(
                        f"snapshot '{reference}' is a running guest with cpuCount"
                        f" {manifest.size.vcpus} and memoryMB {manifest.size.memory_mib},"
                        " and cannot start at another size but with memory: false"
                    )
            elif (
                differs
                or not tagged.recipe
                or not self._runtime.drivers.can_restore(manifest.platform)
            ):
                manifest = await self._variant(tagged, size, shape, holds)
            yield tagged, manifest

    async def _is_pulled(self, reference: str) -> bool:
        with contextlib.suppress(InvalidRequest):
            return ":" in reference and bool(await self._images.known(reference, refresh=False))
        return False

    async def _find(self, reference: str, is_image: bool) -> names.NamedSnapshot:
        if is_image:
            return await self._images.template(reference)
        shared, run = self._runtime.repository_sync.names, self._store.database.run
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
                    # Its words depend on whether the template has other tags.
                    return await run(names.resolve, reference)
        with prefix_errors(f"template '{reference[:200]}' not found"):
            return await self._images.template(reference)

    async def hold(
        self, reference: str, holds: contextlib.ExitStack, *, is_image: bool = False
    ) -> tuple[names.NamedSnapshot, Manifest]:
        while True:
            tagged = await self._find(reference, is_image)
            holds.enter_context(self._store.refs.take(tagged.snapshot_id))
            # If it went before the hold, the name has moved on or gone too.
            with contextlib.suppress(NotFound):
                return tagged, await self._store.manifest(tagged.snapshot_id)

    async def _variant(
        self,
        tagged: names.NamedSnapshot,
        size: MachineSize,
        shape: ShapeRequest,
        holds: contextlib.ExitStack,
    ) -> Manifest:
        """Boots the template's disk in that shape, once. The result lasts as long as its source."""
        drives = [
            ((await self.hold(each.image, holds, is_image=True))[1], each)
            for each in shape.attachments
        ]
        key = build_cache.key_of(
            *(size, shape.disk_mib, shape.kernel_arguments, self._runtime.drivers.default.platform),
            [(source.id, each) for source, each in drives],
        )
        identity = {"source_id": tagged.snapshot_id, "key": key}

        def change(manifest: Manifest) -> Manifest:
            # Without what its start command wrote, since that runs again.
            manifest = grown(
                manifest.as_before_boot() if tagged.recipe else manifest, shape.disk_mib
            )
            for source, each in drives:
                manifest = _attached(manifest, source, each)
            arguments = shape.kernel_arguments or manifest.boot.kernel_arguments
            return manifest.with_boot(kernel_arguments=arguments)

        def record(db: Connection, snapshot_id: str) -> None:
            db.execute(insert(variants), {**identity, "snapshot_id": snapshot_id})

        async def work() -> str:
            query = select(variants.c.snapshot_id).filter_by(**identity)
            if found := await self._store.database.run(lambda db: db.scalar(query)):
                return str(found)
            with await reboot(
                self._runtime,
                tagged.snapshot_id,
                size,
                record,
                is_template=True,
                online=tagged.recipe is not None,
                change=change,
            ) as snapshot:
                return snapshot.id

        return await self._store.manifest(await self._boots.single_flight(str(identity), work))

    async def close(self) -> None:
        await self._boots.abandon()
