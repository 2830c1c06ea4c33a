"""A microVM and all that it holds of the host: a network, a VMM, and that VMM's files."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from agentenv.errors import (
    AenvError,
    GuestUnreachable,
    IncompatibleSnapshot,
    StorageError,
    Unhealthy,
    VmmError,
)
from agentenv.runtime import guest_setup
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import STORAGE_FAILED, Ending
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.records import VmBinding
from agentenv.runtime.vmm.interface import Driver, Hardware, Vm
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.layers.store import Layer, new_layer_id
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.snapshots.views import View
from agentenv.tasks import gather_all, logging_failure, undone_on_failure

_FLUSH_SECONDS = 30


class VmFiles:
    """The files of one VMM: read-only views of snapshots, and a writable disk over one of them."""

    def __init__(self, store: SnapshotStore) -> None:
        self.views: dict[Role, View] = {}
        # The layer that takes the disk's writes. It is None once a snapshot has taken it over.
        self.upper: str | None = None
        self.disk_name = f"{new_layer_id()}.upper"
        self.disk_path: Path
        self._store = store
        self._layers = store.layers
        self._blockd = store.layers.blockd

    @property
    def layer_ids(self) -> list[str]:
        """The layers that the views read."""
        return [layer_id for view in self.views.values() for layer_id in view.layers]

    async def create(self, snapshot_id: str, *, hold_failed_io: bool) -> None:
        """Open a snapshot's views, and put an empty disk over them."""
        self.upper = new_layer_id()
        await gather_all(self._layers.create(self.upper), self._open_views(snapshot_id, *Role))
        await self.attach_disk(snapshot_id, 0)
        self.disk_path = await self._blockd.expose(self.disk_name, patient=hold_failed_io)

    async def adopt(self, binding: VmBinding) -> None:
        """Take over a running VMM's files, finishing a checkpoint that was already committed."""
        self.upper, self.disk_name = binding.upper, binding.disk or ""
        await self._open_views(binding.origin or binding.head, Role.MEMORY, Role.MODULES)
        self.disk_path = await self._blockd.exposed_at(self.disk_name)
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        await self.attach_disk(binding.head, changes.revision)

    async def _open_views(self, snapshot_id: str, *roles: Role) -> None:
        async def open_view(role: Role) -> None:
            view = await self._store.views.open(snapshot_id, role)
            if role in self.views:
                self.views[role].close()
            self.views[role] = view

        # All at once, since each may have to be fetched.
        await gather_all(*map(open_view, roles))

    async def attach_disk(self, snapshot_id: str, revision: int) -> None:
        """Put the disk over a snapshot that has all of its writes up to `revision`."""
        assert self.upper
        await self._open_views(snapshot_id, Role.DISK)
        view, upper = self.views[Role.DISK].name, self._layers.path(self.upper)
        await self._blockd.put_disk(self.disk_name, view, upper, revision)

    async def replace_disk(self, snapshot_id: str) -> None:
        """Give a disk that no guest has used the content of another snapshot."""
        await self.attach_disk(snapshot_id, 0)
        await self._blockd.forget_cached(self.disk_name, self.disk_path)

    async def seal_disk(self, disk_size: int) -> tuple[Layer | None, int]:
        """Return the disk's writes as a layer, or None if there are none, and its revision."""
        assert self.upper
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        if not len(changes.extents):
            return None, changes.revision
        return await self._layers.seal_upper(self.upper, disk_size, changes), changes.revision

    async def detach_disk(self) -> None:
        """Remove the disk from blockd."""
        try:
            await self._blockd.remove(self.disk_name)
        except StorageError:
            # If blockd has died, its devices have gone with it.
            if not await self._blockd.process.ends_soon():
                raise

    async def release(self) -> None:
        """Close the views, and delete the writes that no snapshot has."""
        for view in self.views.values():
            view.close()
        if self.upper:
            await self._layers.remove([self.upper])
            self.upper = None


class MicroVm:
    """One guest. It keeps its network, and its clients' connections, when it changes VMMs.

    It is restored in two steps, so that a pool can take the slow one ahead of need. `stage` starts
    a VMM on some snapshot's memory, the *origin*, and `load` gives it the state of that snapshot or
    of a descendant. It runs after `resume`.
    """

    def __init__(
        self, runtime: RuntimeContext, network: SandboxNetwork, manifest: Manifest
    ) -> None:
        self.network = network
        self.envd = EnvdClient(network.slot, runtime.settings.envd.init_timeout_secs)
        self.files = VmFiles(runtime.store)
        self.defaults = manifest.defaults
        self.size = manifest.size
        self.disk_size = manifest.disk_size
        self.platform = manifest.platform
        # The snapshot that the guest last matched.
        self.head = manifest.id
        # Whether the vCPUs are stopped, and whether that is because the host's disk is full.
        self.is_stopped = True
        self.lacks_disk_space = False
        # Why the guest's disk is smaller than it was made, if it is.
        self.disk_limit_cause: str | None = None
        # Whether the operator's extension has been told of this network.
        self.is_announced = False
        self._runtime = runtime
        self._store = runtime.store
        self._vm: Vm | None = None
        # It is None for an adopted VMM of a kind that this host can no longer start.
        self._driver: Driver | None = None
        self._has_certificates = False
        # The snapshot that the guest was restored from, until its first command.
        self._untraced: str | None = None

    @classmethod
    async def start(cls, runtime: RuntimeContext, head: Manifest, origin: str | None) -> Self:
        """Restore a snapshot, or boot one that is only a disk, with nothing from a pool."""
        machine = cls(runtime, await runtime.networks.create(), head)
        async with undone_on_failure(machine.abandon):
            await machine.restore(head, origin)
        return machine

    @classmethod
    async def adopt(cls, runtime: RuntimeContext, binding: VmBinding, vm: Vm) -> Self:
        """Take over a VMM that an earlier server started."""
        manifest = await runtime.store.manifest(binding.head)
        assert manifest.platform
        machine = cls(runtime, runtime.networks.adopt(vm), manifest)
        machine._vm = vm
        machine.is_announced = True
        with contextlib.suppress(IncompatibleSnapshot):
            machine._driver = runtime.drivers.for_snapshot(manifest.platform)
        async with undone_on_failure(machine.abandon):
            await machine.files.adopt(binding)
        return machine

    @property
    def vm(self) -> Vm:
        """The VMM. A guest that hibernates has none, and this raises."""
        if self._vm is None:
            raise VmmError("the sandbox has no VMM")
        return self._vm

    def has_vm(self, vm: Vm) -> bool:
        """Tell whether this is the guest's VMM."""
        return self._vm is vm

    @property
    def is_alive(self) -> bool:
        """Whether the guest has a VMM whose process has not ended."""
        return self._vm is not None and not self._vm.jail.process.exited.is_set()

    @property
    def can_change_vmm(self) -> bool:
        """Whether this host can start another VMM for the guest."""
        return self._driver is not None

    @property
    def private_bytes(self) -> int:
        """The host's memory that only the end of the VMM would free."""
        return self._vm.jail.process.private_bytes() if self._vm else 0

    @property
    def pid(self) -> int | None:
        """The VMM's process ID, if it is alive."""
        return self.vm.jail.process.pid if self.is_alive else None

    @property
    def is_fetching(self) -> bool:
        """Whether one of the guest's layers is being fetched, for this guest or another."""
        return self._store.fetcher.is_fetching(self.files.layer_ids)

    @property
    def binding(self) -> VmBinding:
        """What the catalog must know to find this VMM and its files again."""
        return VmBinding(
            head=self.head,
            origin=self.files.views[Role.MEMORY].snapshot_id,
            upper=self.files.upper,
            vm_id=self.vm.jail.directory.name,
            disk=self.files.disk_name,
        )

    async def restore(self, head: Manifest, earlier_origin: str | None) -> None:
        """Stage a fresh VMM and load a snapshot into it."""
        began = time.monotonic()
        # A network that has had a guest may have connections, and a new one is silent.
        if self._driver and self._driver.receives_before_overlay:
            earlier_origin = None
        await self.stage(await choose_origin(self._runtime, head, earlier_origin, 1))
        await self.load(head)
        self._runtime.copy_cost.note_restore(time.monotonic() - began)

    async def stage(self, origin: Manifest, empty_vm: Vm | None = None) -> None:
        """Start a VMM that maps this snapshot's memory, in `empty_vm` if one is ready."""
        driver = self._runtime.driver_for(origin.platform)
        # Until the driver has taken it, the empty VMM is this object's to kill.
        self._vm, self._driver = empty_vm, driver
        self.platform, self.head, self.is_stopped = driver.platform, origin.id, True
        self.files = files = VmFiles(self._store)
        await files.create(origin.id, hold_failed_io=driver.passes_on_io_errors)
        self._store.traces.prefetch(origin)
        memory, modules = files.views[Role.MEMORY].path, files.views[Role.MODULES].path
        hardware = Hardware(
            self.size, self.network.slot, memory, files.disk_path, modules, empty_vm
        )
        if origin.platform:
            self._vm = await driver.stage(hardware)
        else:
            boot_files = replace(self._runtime.boot_files, arguments=origin.kernel_arguments)
            self._vm = await driver.boot(hardware, boot_files)

    async def load(self, head: Manifest) -> None:
        """Give the staged VMM the state of `head`, which is its origin or descends from that."""
        is_origin = head.id == self.head
        self.head, self.defaults = head.id, head.defaults
        if not head.platform:
            return
        self._untraced = head.id
        if is_origin:
            self._store.traces.warm(head, self.files.views[Role.MEMORY])
            await self.vm.load(await self._store.device_state(head.id))
            return
        steps = [self._load_descendant()]
        if head.stacks[Role.DISK].layers != self.files.views[Role.DISK].layers:
            steps.append(self.files.replace_disk(head.id))
        await gather_all(*steps)
        self._store.traces.prefetch(head)

    async def _load_descendant(self) -> None:
        await self.vm.load(await self._store.device_state(self.head), self._write_overlay)

    async def _write_overlay(self, regions: Sequence[Region]) -> None:
        """Write the pages in which the head differs from the origin into the VMM's memory."""
        with contextlib.closing(await self._store.views.open(self.head, Role.MEMORY)) as wanted:
            mapped, process = self.files.views[Role.MEMORY], self.vm.jail.process
            await self._store.layers.blockd.overlay(wanted.name, mapped.name, process, regions)

    async def stop(self) -> None:
        """Stop the vCPUs."""
        self.is_stopped = True
        self.envd.stalls.freeze("storage")
        await self.vm.stop()

    async def resume(self) -> None:
        """Run the vCPUs."""
        await self.vm.resume()
        self.is_stopped = self.lacks_disk_space = False
        self.envd.stalls.thaw()

    async def read_console(self) -> str:
        """Return what the guest has printed on its console since the last call."""
        return await self._vm.read_console() if self._vm else ""

    def explain(self, loss: Ending) -> Ending:
        """Return `loss`, or its true cause if a fetch of one of the guest's layers just failed."""
        if cause := self._store.fetcher.recent_failure(self.files.layer_ids):
            return replace(STORAGE_FAILED, message=f"{STORAGE_FAILED.message}: {cause}")
        return loss

    async def environment(self) -> dict[str, str]:
        """Prepare the guest for a command, and return the variables that the command gets."""
        settings = self._runtime.settings.network
        if self._untraced:
            self._store.traces.record_soon(self._untraced)
            self._untraced = None
        if settings.ca_certificates_path and not self._has_certificates:
            await guest_setup.install_certificates(self.envd, settings.ca_certificates_path)
            self._has_certificates = True
        return self.defaults.environment | guest_setup.variables(settings)

    async def flush_disk(self) -> None:
        """Have the guest write out what it holds in memory for its disk."""
        try:
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.envd.call(Request.FLUSH, Flush.SYNC)
        except (GuestUnreachable, TimeoutError):
            raise Unhealthy("the sandbox does not answer, and runs on") from None

    def hand_over_vm(self) -> None:
        """Let go of the VMM, which a snapshot has taken over, without killing it."""
        self._vm = None

    async def drop_vm(self) -> None:
        """Kill the VMM and free its files. Whatever no snapshot has is lost.

        This never fails: a step that does is repeated in the background.
        """
        vm, files, cleanup = self._vm, self.files, self._runtime.cleanup
        self._vm = None
        # The disk goes first, since a VMM cannot die while blockd holds its I/O back.
        await cleanup.insist(files.detach_disk, "removing a guest's disk")
        if vm:
            await cleanup.insist(vm.kill, "killing a VMM")
        await cleanup.insist(files.release, "deleting a guest's writes")

    async def hibernate(self, old_vm: Vm) -> None:
        """Give up the VMM alone. Connections stay open, and wait until `envd` is released."""
        self.envd.hold()
        self.envd.stalls.freeze("memory")
        # If this fails, the next VMM takes the network's taps by force.
        with logging_failure("releasing a stopped VMM's network"):
            await old_vm.release_network()
        await self.drop_vm()

    async def close(self, error: AenvError) -> None:
        """Free everything. Requests to the guest, now or later, raise `error`. It never fails."""
        try:
            await self.envd.abort(error)
            await self.drop_vm()
        finally:
            await self._runtime.cleanup.insist(self.network.close, "closing a guest's network")

    async def discard(self, error: AenvError) -> None:
        """Close the microVM, but kill its VMM at once, so that it takes no more CPU."""
        if self._vm:
            self._vm.jail.process.signal(signal.SIGKILL)
        await self.close(error)

    async def abandon(self) -> None:
        """Close a microVM that never became a sandbox's."""
        await self.close(VmmError("the sandbox did not start"))


async def choose_origin(
    runtime: RuntimeContext, head: Manifest, earlier_origin: str | None, guests: int
) -> Manifest:
    """Choose the snapshot whose memory a VMM is to map, for so many `guests` of `head`.

    Each snapshot's memory has a page cache of its own. So where `head` differs little from what was
    mapped before, writing the difference over that keeps the rest shared.
    """
    store = runtime.store
    limit = (store.settings.overlay_limit_mib << 20) // guests
    if not earlier_origin or earlier_origin == head.id or not head.platform or not limit:
        return head
    if not runtime.driver_for(head.platform).supports_overlays:
        return head
    origin = await store.manifest(earlier_origin)
    # After a rewind it may be a later snapshot, or another machine's.
    if not head.extends(origin):
        return head
    with contextlib.closing(await store.views.open(head.id, Role.MEMORY)) as view:
        difference = view.bytes_beyond(origin.stacks[Role.MEMORY].layers)
    return origin if difference <= limit else head
