"""A microVM and all that it holds of the host: a network, a VMM, and that VMM's files."""

import asyncio
import contextlib
import copy
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from agentenv.errors import (
    AenvError,
    GuestUnreachable,
    IncompatibleSnapshot,
    NotFound,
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
from agentenv.runtime.vm_files import VmFiles
from agentenv.runtime.vmm.interface import Driver, Hardware, ReloadableVm, Vm
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.layers.extents import data_size, union
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.storage.snapshots.writeback import FrozenVm
from agentenv.tasks import gather_all, logging_failure, undone_on_failure

_FLUSH_SECONDS = 30
# A VMM that takes longer to stop is waiting for its disk.
_END_SECONDS = 2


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
        # A VMM can be reloaded only with snapshots that have the same.
        self.machine_key = manifest.machine
        # The snapshot that the guest last matched.
        self.head = manifest.id
        # Whether the vCPUs are stopped, and whether that is because the host's disk is full.
        self.is_stopped = True
        self.lacks_disk_space = False
        # Why the guest's disk is smaller than it was made, if it is.
        self.disk_limit_cause: str | None = None
        # The snapshot that the next guest in this VMM is likely to want.
        self.likely_next: str | None = None
        # The origin to map again after the VMM has been given up only to free its memory.
        self.origin_to_keep: str | None = None
        # Whether the operator's extension has been told of this network.
        self.is_announced = False
        # Whether a client's command has run in this VMM, in this guest or in an earlier one.
        self.has_served = False
        self._runtime = runtime
        self._store = runtime.store
        self._vm: Vm | None = None
        # It is None for an adopted VMM of a kind that this host can no longer start.
        self._driver: Driver | None = None
        self._has_certificates = False
        # The snapshot that the guest was restored from, until its first command.
        self._untraced: str | None = None
        # The record by which storage uses the stopped VMM as a layer, if it has borrowed it.
        self._loan: FrozenVm | None = None
        self._has_successor = False
        self._has_run = False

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
    def can_reload(self) -> bool:
        """Whether the VMM can take another guest, and would gain by that."""
        is_able = isinstance(self._vm, ReloadableVm) and not self._store.layers.blockd.is_outdated
        return self.is_alive and is_able

    @property
    def is_lent(self) -> bool:
        """Whether the VMM's memory is a snapshot's layer, so that its guest must not run."""
        return bool(self._loan and self._loan.is_a_layer)

    def is_exactly(self, snapshot_id: str) -> bool:
        """Tell whether the guest has this snapshot's state, and has not run since."""
        return self.head == snapshot_id and not self._has_run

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
        self.machine_key, self.has_served = origin.machine, False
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
        self._untraced, self._has_run = head.id, False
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

    async def end_guest(self) -> None:
        """Stop the guest for good and delete its writes, but keep the VMM for `reload`."""
        assert isinstance(self._vm, ReloadableVm)
        self._has_run = True
        async with asyncio.timeout(_END_SECONDS):
            await self._vm.end_guest()
        self.head = self.files.views[Role.MEMORY].snapshot_id
        await self.files.restart_disk(self.head)

    async def reload(self, head: Manifest) -> int:
        """Give a VMM whose guest has ended the state of any snapshot of the same machine.

        Return how much memory its last guest had given back, which the self-test wants to know.
        """
        vm, views, blockd = self._vm, self.files.views, self._store.layers.blockd
        assert isinstance(vm, ReloadableVm)
        self._has_run = True
        discarded = await vm.reset()
        with contextlib.closing(await self._store.views.open(head.id, Role.MEMORY)) as wanted:
            private = await vm.changed_memory()
            unwanted = await blockd.unwanted_pages(wanted.name, views[Role.MEMORY].name, private)
            # A discarded page can have the right content and yet stale code. No guest runs zeros.
            erased = await vm.erase(union(unwanted, wanted.data_within(discarded)))
            await blockd.fill(wanted.name, vm.jail.process, erased)
        if head.stacks[Role.DISK].layers != views[Role.DISK].layers:
            await self.files.replace_disk(head.id)
        await vm.reload(await self._store.device_state(head.id))
        self.head = self._untraced = head.id
        self.defaults, self._has_run = head.defaults, False
        self._store.traces.prefetch(head)
        return data_size(discarded)

    async def stop(self) -> None:
        """Stop the vCPUs."""
        self.is_stopped = True
        self.envd.stalls.freeze("storage")
        await self.vm.stop()

    async def resume(self) -> None:
        """Run the vCPUs."""
        assert not self.is_lent
        self._has_run = True
        await self.vm.resume()
        self.is_stopped = self.lacks_disk_space = False
        self.envd.stalls.thaw()

    def suspend(self, is_suspended: bool) -> None:
        """Stop or continue a waiting VMM's process, which could else go on waking for timers."""
        self.vm.jail.process.set_suspended("pooled", is_suspended)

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
        self.has_served = True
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

    def lend_vm(self, loan: FrozenVm) -> None:
        """Let a snapshot use the stopped VMM as its layer, until that has been written."""
        self._loan = loan
        loan.is_borrowed = True

    async def pass_on(self, error: AenvError) -> "MicroVm":
        """Close this microVM as `close` does, but give all that it holds to a new one."""
        await self.envd.abort(error)
        successor = copy.copy(self)
        successor.envd = EnvdClient(self.network.slot, self.envd.seconds)
        successor.is_stopped, successor.is_announced = True, False
        successor._has_certificates, successor.origin_to_keep = False, None
        self._vm, self.files, self._has_successor = None, VmFiles(self._store), True
        return successor

    async def drop_vm(self) -> None:
        """Kill the VMM and free its files. Whatever no snapshot has is lost.

        This never fails: a step that does is repeated in the background.
        """
        vm, files, cleanup = self._vm, self.files, self._runtime.cleanup
        self._vm = None
        if self._loan and self.is_lent:
            self._loan.is_borrowed, vm = False, None
        # The disk goes first, since a VMM cannot die while blockd holds its I/O back.
        async with contextlib.AsyncExitStack() as later:
            # These are taken, last first, even if the caller is cancelled meanwhile.
            later.push_async_callback(cleanup.insist, files.release, "deleting a guest's writes")
            if vm:
                later.push_async_callback(cleanup.insist, vm.kill, "killing a VMM")
            await cleanup.insist(files.detach_disk, "removing a guest's disk")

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
        if self._has_successor:
            return
        try:
            try:
                await self.envd.abort(error)
            finally:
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
    try:
        origin = await store.manifest(earlier_origin)
    except NotFound:
        return head
    # After a rewind it may be a later snapshot, or another machine's.
    if not head.extends(origin):
        return head
    with contextlib.closing(await store.views.open(head.id, Role.MEMORY)) as view:
        difference = view.bytes_beyond(origin.stacks[Role.MEMORY].layers)
    return origin if difference <= limit else head
