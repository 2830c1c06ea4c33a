"""One running guest and all that it holds: a VMM, a disk, a network slot and views."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from sqlalchemy import Connection

from agentenv.config import Settings
from agentenv.errors import AenvError, IncompatibleSnapshot, StorageError, VmmError
from agentenv.guest.link import Link
from agentenv.host.tasks import gather_all
from agentenv.layers.extents import data_size
from agentenv.layers.store import Layer, new_layer_id
from agentenv.network.egress import Egress
from agentenv.network.hub import Hub
from agentenv.network.slot import Slot
from agentenv.sandboxes import outfitting
from agentenv.sandboxes.options import Options
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.manifest import Manifest, Role
from agentenv.snapshots.settling import Frozen
from agentenv.snapshots.sharing import Sharing
from agentenv.snapshots.store import Checkpoint, SnapshotStore
from agentenv.snapshots.views import FrozenPages, View
from agentenv.vmm.drivers import Drivers
from agentenv.vmm.interface import BootFiles, Driver, Hardware, Platform, Vm
from agentenv.volumes.nfs import Exports
from agentenv.volumes.store import Volumes


@dataclass(frozen=True)
class Host:
    """What microVMs are made from."""

    store: SnapshotStore
    sharing: Sharing
    drivers: Drivers
    boot_files: BootFiles
    settings: Settings
    hub: Hub
    volumes: Volumes


@dataclass(frozen=True)
class Placement:
    """Enough to find a microVM again. The catalog's columns of the same names explain them."""

    head: str
    origin: str | None = None
    upper: str | None = None
    vm_id: str | None = None


# Runs in the transaction that adds a snapshot. It is told what the microVM will then be, and how
# much of each command's output has been received.
Record = Callable[[Connection, Placement, dict[int, int]], None]


class Stranded(AenvError):
    """The checkpoint was committed, but the guest could not go on. All of it is in its head."""


class MicroVm:
    def __init__(self, host: Host, name: str, manifest: Manifest) -> None:
        self.defaults = manifest.defaults
        self.disk_name = f"{name}.upper"
        self._host = host
        self._store = host.store
        self._layers = host.store.layers
        self._size = manifest.size
        self._disk_size = manifest.stacks[Role.DISK].size
        self._head = manifest.id
        self._resources = contextlib.AsyncExitStack()
        # Each of these two is None once a snapshot has taken it over.
        self._vm: Vm | None = None
        # The last that a snapshot took over.
        self._frozen: Vm | None = None
        self._upper: str | None = None
        self._views: dict[Role, View] = {}
        # None for an adopted VMM whose like this host can no longer start.
        self._driver: Driver | None = None
        self._platform: Platform
        self._disk_path: Path
        self._slot: Slot | None = None
        self._has_certificates = False
        # What it was restored from, until its first command.
        self._untraced: str | None = None
        # For the last look at its VMM and its network.
        self.last_look: Callable[[], Awaitable[None]] | None = None
        self.link: Link
        self.egress: Egress | None = None

    @property
    def vm(self) -> Vm:
        if self._vm is None:
            raise VmmError("the sandbox has no VMM")
        return self._vm

    @property
    def placement(self) -> Placement:
        origin = self._views[Role.MEMORY].snapshot_id
        return Placement(self._head, origin, self._upper, self.vm.jail.directory.name)

    @classmethod
    async def start(cls, host: Host, name: str, snapshot_id: str, received: dict[int, int]) -> Self:
        """Restores a snapshot, or boots one that is only a disk. It runs after `vm.proceed`."""
        manifest = await host.store.manifest(snapshot_id)
        saved = manifest.platform
        driver = host.drivers.for_snapshot(saved) if saved else host.drivers.default
        self = cls(host, name, manifest)
        self._driver, self._platform, self._upper = driver, driver.platform, new_layer_id()
        async with self._assembling():
            await self._layers.create(self._upper)
            # At once, since each may have to be fetched.
            await gather_all(*(self._switch(self._head, role) for role in Role))
            host.store.traces.prefetch(manifest)
            self._untraced = manifest.id if saved else None
            await self._attach_disk(0)
            self._disk_path = await self._layers.blockd.expose(
                self.disk_name, patient=driver.passes_on_io_errors
            )
            await self._launch(None if saved else manifest.kernel_arguments)
            self._join_slot(received)
        return self

    @classmethod
    async def adopt(cls, host: Host, name: str, placement: Placement, vm: Vm) -> Self:
        """Takes over from an earlier server, and finishes a checkpoint that it had committed."""
        manifest, blockd = await host.store.manifest(placement.head), host.store.layers.blockd
        assert manifest.platform
        self = cls(host, name, manifest)
        self._vm, self._upper, self._platform = vm, placement.upper, manifest.platform
        with contextlib.suppress(IncompatibleSnapshot):
            self._driver = host.drivers.for_snapshot(manifest.platform)
        async with self._assembling():
            self._join_slot({})
            await self._switch(placement.origin or self._head, Role.MEMORY, Role.MODULES)
            self._disk_path = await blockd.exposed_at(self.disk_name)
            await self._attach_disk(
                (await blockd.changes(self.disk_name, self._disk_path)).revision
            )
        return self

    @contextlib.asynccontextmanager
    async def _assembling(self) -> AsyncIterator[None]:
        self._resources.push_async_callback(self._release_storage)
        try:
            yield
        except BaseException:
            await self.close(VmmError("the sandbox did not start"))
            raise

    def _join_slot(self, received: dict[int, int]) -> None:
        self._slot = Slot.of_process(self.vm.jail.process.pid)
        self._resources.callback(self._slot.close)
        self.link = Link(self._slot, self._host.settings.envd.init_timeout_secs, received)

    async def connect(self, options: Options) -> None:
        """Until then, the guest has no way out."""
        assert self._slot
        exports = Exports(self._host.volumes, {mount.volume_id for mount in options.mounts})
        self.egress = Egress(self._host.hub, self._slot, options.policy, exports.serve)
        self._resources.push_async_callback(self.egress.close)
        await self.egress.open()

    async def console_news(self) -> str:
        frozen, self._frozen = self._frozen, None
        return "".join([await vm.console_news() for vm in (frozen, self._vm) if vm])

    def explain(self, loss: str) -> str:
        """Adds the cause, if a read of one of its layers has just been given up."""
        layers = (layer for view in self._views.values() for layer in view.layers)
        cause = self._store.fetcher.recent_failure(layers)
        return f"it was lost: the server's storage failed: {cause}" if cause else loss

    async def environment(self) -> dict[str, str]:
        """What every command starts with."""
        network = self._host.settings.network
        if self._untraced:
            self._store.traces.record_soon(self._untraced)
            self._untraced = None
        if network.ca_certificates_path and not self._has_certificates:
            await outfitting.install_certificates(self.link, network.ca_certificates_path)
            self._has_certificates = True
        return self.defaults.environment | outfitting.variables(network)

    async def _switch(self, snapshot_id: str, *roles: Role) -> None:
        for role in roles:
            view = await self._store.views.open(snapshot_id, role)
            if role in self._views:
                self._views[role].close()
            self._views[role] = view

    async def _attach_disk(self, revision: int) -> None:
        assert self._upper
        await self._switch(self._head, Role.DISK)
        view, upper = self._views[Role.DISK].name, self._layers.path(self._upper)
        await self._layers.blockd.put_disk(self.disk_name, view, upper, revision)

    async def _launch(self, kernel_arguments: str | None = None) -> None:
        """It boots if it is given those."""
        assert self._driver
        hardware = Hardware(
            size=self._size,
            slot=self._slot,
            memory=self._views[Role.MEMORY].path,
            disk=self._disk_path,
            modules=self._views[Role.MODULES].path,
        )
        if kernel_arguments is not None:
            files = replace(self._host.boot_files, arguments=kernel_arguments)
            self._vm = await self._driver.boot(hardware, files)
        else:
            state = await self._store.device_state(self._head)
            self._vm = await self._driver.restore(hardware, state)

    async def _release_storage(self) -> None:
        for view in self._views.values():
            view.close()
        await self._layers.remove(filter(None, [self._upper]))

    async def close(self, error: AenvError) -> None:
        """Operations on the guest, under way or later, raise `error`."""
        async with self._resources:
            if hasattr(self, "link"):
                await self.link.cut(error)
            if self.last_look:
                last_look, self.last_look = self.last_look, None
                await last_look()
            # First, since a VMM cannot die while blockd holds its I/O back. If blockd has died, its
            # devices have gone with it.
            with contextlib.suppress(StorageError):
                await self._layers.blockd.remove(self.disk_name)
            if self._vm:
                await self._vm.kill()

    async def pause(self, record: Record, error: AenvError, *, is_template: bool = False) -> Hold:
        """A checkpoint, and the end of this microVM. If it fails, the guest runs on."""
        async with self._checkpoint(record, None, is_template) as (snapshot, _):
            await self.close(error)
            return snapshot

    async def snapshot(self, record: Record, moved: Callable[[Placement], Awaitable[None]]) -> Hold:
        """A checkpoint, after which the guest goes on. If that takes a fresh VMM, `moved` is
        awaited before it runs."""
        old = self.vm
        async with self._checkpoint(record, new_layer_id(), False) as (snapshot, revision):
            try:
                await self._attach_disk(revision)
                if self._vm is None:
                    await gather_all(
                        old.release_network(), self._switch(self._head, Role.MEMORY, Role.MODULES)
                    )
                    await self._launch()
                    # Before the old one is drained and killed.
                    if self.last_look:
                        await self.last_look()
                    await moved(self.placement)
                await self.vm.proceed()
            except AenvError as error:
                raise Stranded(str(error)) from error
        await self.link.catch_up_clock()
        return snapshot

    async def seal_disk(self) -> Hold:
        """A snapshot of the disk alone, which the guest has frozen. It goes on, but its memory can
        never be checkpointed again."""
        assert self._upper
        old, new = self._upper, new_layer_id()
        disk, revision = await self._seal(old)
        checkpoint = Checkpoint(self._head, None, b"", disk, None, None, is_template=True)
        async with self._store.committed(checkpoint, lambda *_: None) as snapshot:
            self._head, self._upper = snapshot.id, new
            await self._layers.create(new)
            await self._attach_disk(revision)
            await self._layers.remove([] if disk else [old])
        return snapshot

    @contextlib.asynccontextmanager
    async def _checkpoint(
        self, record: Record, next_upper: str | None, is_template: bool
    ) -> AsyncIterator[tuple[Hold, int]]:
        """Yields the new snapshot and the disk's revision in it, with the guest stopped."""
        vm, before, limit = self.vm, self.placement, self._store.settings.copy_limit_mib << 20
        assert self._upper
        async with self.link.held(), contextlib.AsyncExitStack() as stack:
            async with contextlib.AsyncExitStack() as undo:
                baseline = await self._store.views.open(self._head, Role.MEMORY)
                undo.callback(baseline.close)
                # A frozen VMM keeps all its memory, so a line of snapshots may have only one.
                may_freeze = not await self._store.has_frozen_layer(self._head)
                if stall := (await self._layers.blockd.stalled()).get(self.disk_name):
                    raise stall
                if next_upper:
                    may_freeze &= self._driver is not None
                    undo.push_async_callback(self._layers.remove, [next_upper])
                    await self._layers.create(next_upper)

                undo.push_async_callback(self._proceed_if_able)
                await vm.stop()
                state = await vm.save_state()
                # Only now: saving devices can write to the guest's memory.
                disk, revision = await self._seal(self._upper)
                changed = await vm.changed_memory() if next_upper or not may_freeze else None
                memory = Layer(new_layer_id(), data_size(changed.extents) if changed else 0)
                freeze = may_freeze and (not changed or memory.stored_bytes > limit)
                if changed and not freeze:
                    undo.push_async_callback(self._layers.remove, [memory.id])
                    memory = await self._layers.pack(
                        memory.id, self._size.memory_bytes, changed, baseline=baseline.name
                    )
                frozen = Frozen(vm, self._size.memory_bytes, baseline)
                checkpoint = Checkpoint(
                    parent=self._head,
                    platform=self._platform,
                    device_state=state,
                    disk=disk,
                    memory=memory,
                    frozen=(frozen, FrozenPages(vm, changed)) if freeze else None,
                    is_template=is_template,
                )

                received = self.link.received

                def record_placement(db: Connection, snapshot_id: str) -> None:
                    after = Placement(snapshot_id)
                    if next_upper and not freeze:
                        after = replace(before, head=snapshot_id, upper=next_upper)
                    record(db, after, received)

                committed = self._store.committed(checkpoint, record_placement)
                snapshot = await stack.enter_async_context(committed)
                undo.pop_all()

            if freeze:
                self._vm, self._frozen = None, vm
            else:
                baseline.close()
            if disk is None:
                stack.push_async_callback(self._layers.remove, [self._upper])
            self._head, self._upper = snapshot.id, next_upper
            yield snapshot, revision

    async def _seal(self, upper: str) -> tuple[Layer | None, int]:
        changes = await self._layers.blockd.changes(self.disk_name, self._disk_path)
        if not len(changes.extents):
            return None, changes.revision
        return await self._layers.seal_upper(upper, self._disk_size, changes), changes.revision

    async def _proceed_if_able(self) -> None:
        with contextlib.suppress(VmmError):
            await self.vm.proceed()
