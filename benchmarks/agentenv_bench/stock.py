"""The baselines: the same VMM and guest with no server, on plain files.

Commands go straight to envd, and nothing is synced unless that is what is measured.
"""

import asyncio
import contextlib
import itertools
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

from agentenv.background import Tasks
from agentenv.config import NetworkRateLimit
from agentenv.errors import HostError
from agentenv.host import durable
from agentenv.runtime.booting import BOOT_SECONDS, WARM_UP
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.client import SILENCE_TIMEOUT_SECONDS, EnvdClient
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm.hardware import DISK, INITRAMFS, KERNEL, MODULES
from agentenv.runtime.vmm.interface import BootFiles, Vm
from agentenv.storage.layers.lsmt import raw_from_layer
from agentenv.tasks import gather_all
from agentenv.templates.base import DEFAULTS
from agentenv.templates.dependencies import Dependencies
from agentenv_bench import task
from agentenv_bench.scenarios import QUIET_SECONDS
from agentenv_bench.stock_vmms import StockVmm
from agentenv_bench.unconfined import Unconfined


async def _copy_disk(source: Path, target: Path) -> None:
    copy = await asyncio.create_subprocess_exec("cp", "--reflink=auto", source / DISK, target)
    if await copy.wait():
        raise HostError(f"cannot copy a disk to {target}")


class Stock:
    """The VMM with its own snapshots, as a `Subject`."""

    def __init__(self, vmm: StockVmm, root: Path, boot: BootFiles) -> None:
        self.vmm = vmm
        self.files = {MODULES: root / MODULES, KERNEL: boot.kernel, INITRAMFS: boot.initramfs}
        self.guests: set[StockGuest] = set()
        self.tasks = Tasks()
        self._root = root
        self._numbers = itertools.count()
        self.template: Path

    @classmethod
    @contextlib.asynccontextmanager
    async def start(
        cls, vmm: StockVmm, root: Path, dependencies: Dependencies
    ) -> AsyncIterator[Self]:
        """Boot and save the template, and kill every guest at the block's end."""
        self = cls(vmm, root, dependencies.write_boot_files())
        try:
            builder = StockGuest(self)
            raw_from_layer(dependencies.kernel.modules_layer, self.files[MODULES])
            raw_from_layer(dependencies.base_layer, builder.directory / DISK)
            await builder.launch(None)
            await builder.run(f"{task.SET_UP} && {WARM_UP}")
            await builder.snapshot()
            await builder.make_durable()
            self.template = builder.snapshots.pop()
            await builder.kill()
            yield self
        finally:
            await gather_all(*(guest.kill() for guest in list(self.guests)))
            await self.tasks.cancel()

    def new_directory(self) -> Path:
        """Make an empty directory for a guest or a snapshot."""
        path = self._root / str(next(self._numbers))
        path.mkdir(parents=True)
        return path

    async def create(self) -> "StockGuest":
        """Start a guest from the template."""
        return await StockGuest(self).start_from(self.template)

    async def settle(self) -> None:
        """Leave a quiet moment."""
        await asyncio.sleep(QUIET_SECONDS)


class StockGuest:
    """A VM with a disk file of its own, as a `Guest`."""

    def __init__(self, stock: Stock) -> None:
        self.directory = stock.new_directory()
        self.snapshots: list[Path] = []
        self.stock = stock
        self.running = contextlib.AsyncExitStack()
        self._stopping: asyncio.Task[None] | None = None
        self.vm: Vm
        self._envd: EnvdClient
        stock.guests.add(self)

    async def launch(self, snapshot: Path | None) -> None:
        """Run the guest from a snapshot, or boot it."""
        await self.prepare(snapshot)
        await self.load_and_run(snapshot)

    async def prepare(self, snapshot: Path | None) -> None:
        """Start the VMM's process."""
        stock = self.stock
        slot = await NetworkSlot.create(NetworkRateLimit())
        self.running.callback(slot.close)
        jail = Unconfined(stock.new_directory())
        for name, path in {**stock.files, DISK: self.directory / DISK}.items():
            (jail.directory / name).symlink_to(path)
        self.vm = await stock.vmm.launch(jail, slot, snapshot)
        self.running.push_async_callback(self.vm.kill)
        self._envd = EnvdClient(slot, BOOT_SECONDS)
        self.running.push_async_callback(self._envd.abort, HostError("the guest has stopped"))

    async def load_and_run(self, snapshot: Path | None) -> None:
        """Load the snapshot into the VMM, and run the guest."""
        if snapshot:
            await self.stock.vmm.load(self.vm, snapshot)
        await self.vm.resume()
        if not snapshot:
            await asyncio.wait_for(self._envd.wait_for_boot(), BOOT_SECONDS)
        self._envd.begin_handshake(is_new_guest=True)

    async def start_from(self, snapshot: Path) -> Self:
        """Copy a snapshot's disk, and run from it."""
        await _copy_disk(snapshot, self.directory)
        await self.launch(snapshot)
        return self

    async def run(self, command: str) -> str:
        """Run a command through envd."""
        arguments = ["/bin/bash", "-l", "-c", command]
        spec = commands.CommandSpec(arguments, DEFAULTS.environment, DEFAULTS.user)
        try:
            status, output = await asyncio.wait_for(
                commands.run(self._envd, spec), SILENCE_TIMEOUT_SECONDS
            )
        except TimeoutError:
            raise HostError("a guest of the baseline has stopped answering") from None
        if status.wait_status:
            raise HostError(f"a command failed in the baseline: {output!r}")
        return output.decode()

    async def _save(self) -> None:
        self.snapshots.append(self.stock.new_directory())
        await self.vm.stop()
        await self.stock.vmm.save(self.vm, self.snapshots[-1])

    async def pause(self) -> None:
        """Save the VM, and end its process."""
        await self._save()
        # The caller need not wait for the process to end.
        self._stopping = self.stock.tasks.start(self.running.pop_all().aclose(), "stopping")
        self._remove_old_snapshots()

    async def resume(self) -> None:
        """Run from the latest save, in a new process."""
        await self.launch(self.snapshots[-1])

    async def snapshot(self) -> None:
        """Save the VM, and copy its disk."""
        await self._save()
        await _copy_disk(self.directory, self.snapshots[-1])
        await self.vm.resume()
        self._remove_old_snapshots()

    def _remove_old_snapshots(self) -> None:
        # A loop of whole copies would fill the host's disk.
        while len(self.snapshots) > 2:
            oldest = self.snapshots.pop(0)
            self.stock.tasks.start(asyncio.to_thread(shutil.rmtree, oldest), "removing")

    async def make_durable(self) -> None:
        """Sync the latest snapshot's files and the disk."""
        for path in (*self.snapshots[-1].iterdir(), self.directory / DISK):
            await asyncio.to_thread(durable.sync, path)

    async def snapshot_bytes(self) -> int:
        """Return the size of the latest snapshot's files."""
        return sum(path.stat().st_blocks * 512 for path in self.snapshots[-1].iterdir())

    async def rewind(self) -> None:
        """End the process, and run from a copy of the latest snapshot."""
        await self.running.aclose()
        await self.start_from(self.snapshots[-1])

    async def create_from_snapshot(self) -> Self:
        """Start another guest from the latest snapshot."""
        return await type(self)(self.stock).start_from(self.snapshots[-1])

    async def fork(self, count: int) -> list[Self]:
        """Take a snapshot, and start the children from it."""
        await self.snapshot()
        children = [type(self)(self.stock) for _ in range(count)]
        return await gather_all(*(child.start_from(self.snapshots[-1]) for child in children))

    async def kill(self) -> None:
        """End the process, and remove its files."""
        if self._stopping:
            await self._stopping
        await self.running.aclose()
        self.stock.guests.discard(self)
        for directory in (self.directory, *self.snapshots):
            await asyncio.to_thread(shutil.rmtree, directory)


class FloorGuest(StockGuest):
    """A guest that keeps nothing. All share the template's disk, since they write no file."""

    async def start_from(self, snapshot: Path) -> Self:
        """Run from a snapshot, on its own disk file."""
        (self.directory / DISK).symlink_to(snapshot / DISK)
        await self.launch(snapshot)
        return self

    async def pause(self) -> None:
        """Start a new VMM, so that a resume only binds the memory, loads and continues."""
        await self.running.aclose()
        await self.prepare(self.stock.template)

    async def make_durable(self) -> None:
        """Do nothing, since nothing was stored."""

    async def resume(self) -> None:
        """Run from the template."""
        await self.load_and_run(self.stock.template)

    async def fork(self, count: int) -> list[Self]:
        """Stop the parent for a moment, and start the children from the template."""
        await self.vm.stop()
        await self.vm.resume()
        children = [type(self)(self.stock) for _ in range(count)]
        return await gather_all(*(child.start_from(self.stock.template) for child in children))


class Floor(Stock):
    """The bare VMM doing only the step itself, as a `Subject`."""

    async def create(self) -> FloorGuest:
        """Start a guest that maps the template's memory."""
        return await FloorGuest(self).start_from(self.template)
