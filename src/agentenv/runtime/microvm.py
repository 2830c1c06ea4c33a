"""One guest and all that it holds: a berth, and unless it hibernates, a VMM with its files."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Self

from sqlalchemy import Connection

from agentenv.errors import AenvError, HostError, IncompatibleSnapshot, VmmError
from agentenv.runtime import guest_setup
from agentenv.runtime.backing import Backing
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import STORAGE_FAILED, Ending
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.records import VmBinding
from agentenv.runtime.vmm.interface import Driver, Hardware, Vm
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.layers.extents import data_size
from agentenv.storage.layers.store import Layer, new_layer_id
from agentenv.storage.snapshots.manifest import Manifest, Platform, Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import CapturedState
from agentenv.storage.snapshots.views import FrozenPages
from agentenv.storage.snapshots.writeback import FrozenVm
from agentenv.tasks import gather_all, undone_on_failure

# Runs in the transaction that adds a snapshot. It is told what the microVM will then be, and how
# much of each command's output has been received.
Record = Callable[[Connection, VmBinding, dict[int, int]], None]


class Stranded(AenvError):
    """The checkpoint was committed, but the guest could not go on. All of it is in its head."""


async def choose_origin(
    runtime: RuntimeContext, head: Manifest, earlier: str | None, users: int
) -> Manifest:
    """Whose memory to map. Each snapshot's has a cache of its own, so where `head` differs little
    from what was mapped before, writing the difference over that keeps its pages shared."""
    store = runtime.store
    limit = (store.settings.overlay_limit_mib << 20) // users
    if not (earlier and head.platform and limit and store.layers.blockd.can_overlay):
        return head
    if earlier == head.id or not runtime.driver_for(head.platform).supports_overlays:
        return head
    # After a rewind it may be a later snapshot, or another machine's.
    if not head.extends(origin := await store.manifest(earlier)):
        return head
    with contextlib.closing(await store.views.open(head.id, Role.MEMORY)) as view:
        return origin if view.bytes_beyond(origin.stacks[Role.MEMORY].layers) <= limit else head


class MicroVm:
    """It is restored in two steps, `stage` and `load`, and runs after `vm.proceed`."""

    def __init__(self, runtime: RuntimeContext, berth: SandboxNetwork, manifest: Manifest) -> None:
        self.network = berth
        self.envd = EnvdClient(berth.slot, runtime.settings.envd.init_timeout_secs)
        self.defaults = manifest.defaults
        # For the last look at its VMM and its network.
        self.last_look: Callable[[], Awaitable[None]] | None = None
        self._runtime = runtime
        self._store = runtime.store
        self._layers = runtime.store.layers
        self._size = manifest.size
        self._disk_size = manifest.disk_size
        self._head = manifest.id
        self._backing = Backing(runtime.store)
        # None once a snapshot has taken it over.
        self._vm: Vm | None = None
        # None for an adopted VMM whose like this host can no longer start.
        self._driver: Driver | None = None
        self._platform: Platform
        self._has_certificates = False
        # What it was restored from, until its first command.
        self._untraced: str | None = None

    @property
    def vm(self) -> Vm:
        if self._vm is None:
            raise VmmError("the sandbox has no VMM")
        return self._vm

    def runs_on(self, vm: Vm) -> bool:
        return self._vm is vm

    @property
    def is_sound(self) -> bool:
        return self._vm is not None and not self._vm.jail.process.exited.is_set()

    @property
    def can_move(self) -> bool:
        """To a fresh VMM."""
        return self._driver is not None

    @property
    def private_bytes(self) -> int:
        return self._vm.jail.process.private_bytes() if self._vm else 0

    @property
    def pid(self) -> int | None:
        return self.vm.jail.process.pid if self.is_sound else None

    @property
    def is_fetching(self) -> bool:
        """Or a guest that shares a layer with it is."""
        return self._store.fetcher.is_fetching(self._backing.layers)

    @property
    def disk_name(self) -> str:
        return self._backing.disk_name

    @property
    def binding(self) -> VmBinding:
        origin, vm_id = self._backing.views[Role.MEMORY].snapshot_id, self.vm.jail.directory.name
        return VmBinding(self._head, origin, self._backing.upper, vm_id, self.disk_name)

    @classmethod
    async def start(
        cls, runtime: RuntimeContext, head: Manifest, earlier: str | None = None
    ) -> Self:
        """Restores a snapshot, or boots one that is only a disk, with nothing from a pool."""
        self = cls(runtime, await runtime.networks.create(), head)
        async with undone_on_failure(self.abandon):
            await self.restore(head, earlier)
        return self

    @classmethod
    async def adopt(cls, runtime: RuntimeContext, binding: VmBinding, vm: Vm) -> Self:
        """Takes over from an earlier server."""
        manifest = await runtime.store.manifest(binding.head)
        assert manifest.platform
        self = cls(runtime, runtime.networks.adopt(vm), manifest)
        self._vm, self._platform = vm, manifest.platform
        with contextlib.suppress(IncompatibleSnapshot):
            self._driver = runtime.drivers.for_snapshot(manifest.platform)
        async with undone_on_failure(self.abandon):
            await self._backing.adopt(binding)
        return self

    async def restore(self, head: Manifest, earlier: str | None) -> None:
        began = time.monotonic()
        await self.stage(await choose_origin(self._runtime, head, earlier, 1))
        await self.load(head)
        self._runtime.pace.note_move(time.monotonic() - began)

    async def stage(self, origin: Manifest) -> None:
        """Starts a VMM that maps this snapshot's memory."""
        self._driver = driver = self._runtime.driver_for(origin.platform)
        self._platform, self._head = driver.platform, origin.id
        self._backing = Backing(self._store)
        await self._backing.create(origin.id, patient=driver.passes_on_io_errors)
        self._store.traces.prefetch(origin)
        if origin.platform:
            self._vm = await driver.stage(self._hardware())
        else:
            files = replace(self._runtime.boot_files, arguments=origin.kernel_arguments)
            self._vm = await driver.boot(self._hardware(), files)

    def _hardware(self) -> Hardware:
        views, empty, self.network.empty = self._backing.views, self.network.empty, None
        paths = views[Role.MEMORY].path, self._backing.disk_path, views[Role.MODULES].path
        return Hardware(self._size, self.network.slot, *paths, empty)

    async def load(self, head: Manifest) -> None:
        """`head` is the snapshot that was staged, or descends from it."""
        self.defaults, origin, self._head = head.defaults, self._head, head.id
        if not head.platform:
            return
        self._untraced = head.id
        if head.id == origin:
            self._store.traces.warm(head, self._backing.views[Role.MEMORY])
            await self.vm.load(await self._store.device_state(head.id))
            return
        work = [self._load_over()]
        if head.stacks[Role.DISK].layers != self._backing.views[Role.DISK].layers:
            work.append(self._backing.replace_disk(head.id))
        await gather_all(*work)
        self._store.traces.prefetch(head)

    async def _load_over(self) -> None:
        async def overlay(regions: Sequence[Region]) -> None:
            with contextlib.closing(await self._store.views.open(self._head, Role.MEMORY)) as view:
                names = view.name, self._backing.views[Role.MEMORY].name
                await self._layers.blockd.overlay(*names, self.vm.jail.process, regions)

        await self.vm.load(await self._store.device_state(self._head), overlay)

    async def read_console(self) -> str:
        return await self._vm.read_console() if self._vm else ""

    def explain(self, loss: Ending) -> Ending:
        """Gives the true cause, if a read of one of its layers has just been given up."""
        if cause := self._store.fetcher.recent_failure(self._backing.layers):
            return replace(STORAGE_FAILED, message=f"{STORAGE_FAILED.message}: {cause}")
        return loss

    async def environment(self) -> dict[str, str]:
        """What every command starts with."""
        network = self._runtime.settings.network
        if self._untraced:
            self._store.traces.record_soon(self._untraced)
            self._untraced = None
        if network.ca_certificates_path and not self._has_certificates:
            await guest_setup.install_certificates(self.envd, network.ca_certificates_path)
            self._has_certificates = True
        return self.defaults.environment | guest_setup.variables(network)

    async def drop_vmm(self) -> None:
        """And its files. Whatever no snapshot has is lost."""
        vm, self._vm = self._vm, None
        try:
            # First, since a VMM cannot die while blockd holds its I/O back.
            await self._backing.detach()
            if vm:
                await vm.kill()
        finally:
            await self._backing.release()

    async def _look_for_the_last_time(self) -> None:
        if self.last_look:
            await self.last_look()

    async def close(self, error: AenvError) -> None:
        """Operations on the guest, under way or later, raise `error`."""
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.network.abandon)
            stack.push_async_callback(self.drop_vmm)
            await self.envd.abort(error)
            await self._look_for_the_last_time()
            self.last_look = None

    async def discard(self, error: AenvError) -> None:
        """Like `close`, but the guest is stopped first, and there is no last look."""
        self.last_look = None
        await gather_all(*([self._vm.jail.process.kill()] if self._vm else []), self.close(error))

    async def abandon(self) -> None:
        await self.close(VmmError("the sandbox did not start"))

    async def pause(
        self, record: Record, error: AenvError, *, is_template: bool = False
    ) -> SnapshotRef:
        """A checkpoint, and the end of this microVM. If it fails, the guest runs on."""
        async with self._checkpoint(record, None, is_template) as (snapshot, _):
            self.last_look = None
            await self.close(error)
            return snapshot

    async def hibernate(self, record: Record) -> None:
        """A checkpoint, and the end of the VMM alone. Connections stay open, and wait until
        whoever has called `restore` releases the link."""
        old = self.vm
        async with self._checkpoint(record, None, False) as (snapshot, _):
            snapshot.release()
            await self._fall_asleep(old)

    async def _fall_asleep(self, old: Vm) -> None:
        await self.envd.hold()
        # A VMM that has died is found out by the restore.
        with contextlib.suppress(VmmError, HostError):
            await old.release_network()
        await self.drop_vmm()

    async def snapshot(self, record: Record) -> SnapshotRef:
        """A checkpoint, after which the guest goes on. But if the snapshot takes the VMM over, the
        guest is left as by `hibernate`."""
        old = self.vm
        async with self._checkpoint(record, new_layer_id(), False) as (snapshot, revision):
            if not self._vm:
                await self._fall_asleep(old)
                return snapshot
            try:
                await self._backing.attach_disk(self._head, revision)
                await self.vm.resume()
            except AenvError as error:
                raise Stranded(str(error)) from error
        await self.envd.catch_up_clock()
        return snapshot

    async def seal_disk(self) -> SnapshotRef:
        """A snapshot of the disk alone, which the guest has frozen. It goes on, but its memory can
        never be checkpointed again."""
        old, new = self._backing.upper or "", new_layer_id()
        disk, revision = await self._backing.seal(self._disk_size)
        checkpoint = CapturedState(self._head, None, b"", disk, None, None, is_template=True)
        async with self._store.committed(checkpoint, lambda *_: None) as snapshot:
            self._head, self._backing.upper = snapshot.id, new
            await self._layers.create(new)
            await self._backing.attach_disk(self._head, revision)
            await self._layers.remove([] if disk else [old])
        return snapshot

    @contextlib.asynccontextmanager
    async def _checkpoint(
        self, record: Record, next_upper: str | None, is_template: bool
    ) -> AsyncIterator[tuple[SnapshotRef, int]]:
        """Yields the new snapshot and the disk's revision in it, with the guest stopped."""
        vm, before, backing = self.vm, self.binding, self._backing
        async with self.envd.held(), contextlib.AsyncExitStack() as stack:
            async with contextlib.AsyncExitStack() as undo:
                baseline = await self._store.views.open(self._head, Role.MEMORY)
                undo.callback(baseline.close)
                # A frozen VMM keeps all its memory, so a line of snapshots may have only one.
                may_freeze = self._store.views.frozen.keys().isdisjoint(baseline.layers)
                if stall := (await self._layers.blockd.stalled()).get(self.disk_name):
                    raise stall
                if next_upper:
                    may_freeze &= self.can_move
                    undo.push_async_callback(self._layers.remove, [next_upper])
                    await self._layers.create(next_upper)

                undo.push_async_callback(self._proceed_if_able)
                await vm.stop()
                state = await vm.save_state()
                # Only now: saving devices can write to the guest's memory.
                scan = asyncio.ensure_future(
                    vm.changed_memory() if next_upper or not may_freeze else asyncio.sleep(0)
                )
                await gather_all(
                    scan, sealing := asyncio.ensure_future(backing.seal(self._disk_size))
                )
                changed, (disk, revision) = scan.result(), sealing.result()
                memory = Layer(new_layer_id(), data_size(changed.extents) if changed else 0)
                freeze = may_freeze and (not changed or memory.stored_bytes > self._copy_limit)
                if freeze or not next_upper:
                    # Meanwhile, and before the VMM is given up.
                    look = asyncio.ensure_future(self._look_for_the_last_time())
                    undo.push_async_callback(asyncio.wait, [look])
                if changed and not freeze:
                    undo.push_async_callback(self._layers.remove, [memory.id])
                    began, size = time.monotonic(), memory.stored_bytes
                    memory = await self._layers.pack(
                        memory.id, self._size.memory_bytes, changed, baseline=baseline.name
                    )
                    self._runtime.pace.note_copy(size, time.monotonic() - began)
                frozen = FrozenVm(vm, self._size.memory_bytes, baseline)
                checkpoint = CapturedState(
                    parent=self._head,
                    platform=self._platform,
                    device_state=state,
                    disk=disk,
                    memory=memory,
                    frozen=(frozen, FrozenPages(vm, changed)) if freeze else None,
                    is_template=is_template,
                )

                received = self.envd.received

                def record_placement(db: Connection, snapshot_id: str) -> None:
                    after = VmBinding(snapshot_id, None if next_upper else before.origin)
                    if next_upper and not freeze:
                        after = replace(before, head=snapshot_id, upper=next_upper)
                    record(db, after, received)

                committed = self._store.committed(checkpoint, record_placement)
                snapshot = await stack.enter_async_context(committed)
                undo.pop_all()

            if freeze or not next_upper:
                await look
            if freeze:
                self._vm = None
            else:
                baseline.close()
            if disk is None:
                stack.push_async_callback(self._layers.remove, [backing.upper or ""])
            self._head, backing.upper = snapshot.id, next_upper
            yield snapshot, revision

    @property
    def _copy_limit(self) -> int:
        fixed = self._store.settings.copy_limit_mib
        return self._runtime.pace.copy_limit if fixed is None else fixed << 20

    async def _proceed_if_able(self) -> None:
        with contextlib.suppress(VmmError):
            await self.vm.resume()
