"""The baseline: the same VMM and guest, with its own snapshots and plain disk files.

Commands go straight to envd, with no HTTP server in between, and nothing is synced.
"""

import asyncio
import contextlib
import itertools
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol, Self

from agentenv.bench.unconfined import Unconfined
from agentenv.config import NetworkRateLimit
from agentenv.errors import HostError
from agentenv.guest import commands
from agentenv.guest.link import Link
from agentenv.host.jail import Jail
from agentenv.host.tasks import Tasks, gather_all
from agentenv.images.dependencies import Dependencies
from agentenv.layers.conversion import raw_from_layer
from agentenv.network.slot import Slot
from agentenv.sandboxes.booting import BOOT_SECONDS, WARM_UP
from agentenv.templates.base import DEFAULTS
from agentenv.vmm.hardware import DISK, INITRAMFS, KERNEL, MODULES
from agentenv.vmm.interface import BootFiles, Vm


class StockVmm(Protocol):
    """A snapshot is a directory of the VMM's own files. VMs are returned stopped."""

    async def start(self, jail: Jail, slot: Slot, snapshot: Path | None) -> Vm:
        """The jail's directory has the disks and the boot files. With no snapshot, it boots."""

    async def save(self, vm: Vm, snapshot: Path) -> None: ...


async def _copy_disk(source: Path, target: Path) -> None:
    copy = await asyncio.create_subprocess_exec("cp", "--reflink=auto", source / DISK, target)
    if await copy.wait():
        raise HostError(f"cannot copy a disk to {target}")


class Stock:
    def __init__(self, vmm: StockVmm, root: Path, boot: BootFiles) -> None:
        self.vmm = vmm
        self.files = {MODULES: root / MODULES, KERNEL: boot.kernel, INITRAMFS: boot.initramfs}
        self.guests: set[StockGuest] = set()
        self.tasks = Tasks()
        self._root = root
        self._numbers = itertools.count()
        self._template: Path

    @classmethod
    @contextlib.asynccontextmanager
    async def start(
        cls, vmm: StockVmm, root: Path, dependencies: Dependencies
    ) -> AsyncIterator[Self]:
        self = cls(vmm, root, dependencies.write_boot_files())
        try:
            builder = StockGuest(self)
            raw_from_layer(dependencies.kernel.modules_layer, self.files[MODULES])
            raw_from_layer(dependencies.base_layer, builder.directory / DISK)
            await builder.launch(None)
            await builder.run(WARM_UP)
            await builder.snapshot()
            self._template = builder.snapshots.pop()
            await builder.kill()
            yield self
        finally:
            await gather_all(*(guest.kill() for guest in list(self.guests)))
            await self.tasks.cancel()

    def new_directory(self) -> Path:
        (path := self._root / str(next(self._numbers))).mkdir(parents=True)
        return path

    async def create(self) -> "StockGuest":
        return await StockGuest(self).start_from(self._template)


class StockGuest:
    def __init__(self, stock: Stock) -> None:
        self.directory = stock.new_directory()
        self.snapshots: list[Path] = []
        self._stock = stock
        self._running = contextlib.AsyncExitStack()
        self._stopping: asyncio.Task[None] | None = None
        self._vm: Vm
        self._link: Link
        stock.guests.add(self)

    async def launch(self, snapshot: Path | None) -> None:
        stock, slot = self._stock, await Slot.create(NetworkRateLimit())
        self._running.callback(slot.close)
        jail = Unconfined(stock.new_directory())
        for name, path in {**stock.files, DISK: self.directory / DISK}.items():
            (jail.directory / name).symlink_to(path)
        self._vm = await stock.vmm.start(jail, slot, snapshot)
        self._running.push_async_callback(self._vm.kill)
        self._link = Link(slot, BOOT_SECONDS)
        self._running.push_async_callback(self._link.cut, HostError("the guest has stopped"))
        await self._vm.proceed()
        if not snapshot:
            await asyncio.wait_for(self._link.wait_for_boot(), BOOT_SECONDS)
        self._link.greet()

    async def start_from(self, snapshot: Path) -> Self:
        await _copy_disk(snapshot, self.directory)
        await self.launch(snapshot)
        return self

    async def run(self, command: str) -> str:
        arguments = ["/bin/bash", "-l", "-c", command]
        launch = commands.Launch(arguments, DEFAULTS.environment, DEFAULTS.user)
        ending, output = await commands.run(self._link, launch)
        if ending.wait_status:
            raise HostError(f"a command failed in the baseline: {output!r}")
        return output.decode()

    async def _save(self) -> None:
        self.snapshots.append(self._stock.new_directory())
        await self._vm.stop()
        await self._stock.vmm.save(self._vm, self.snapshots[-1])

    async def pause(self) -> None:
        await self._save()
        # The caller need not wait for the process to end.
        self._stopping = self._stock.tasks.start(self._running.pop_all().aclose(), "stopping")

    async def resume(self) -> None:
        await self.launch(self.snapshots[-1])

    async def snapshot(self) -> None:
        await self._save()
        await _copy_disk(self.directory, self.snapshots[-1])
        await self._vm.proceed()

    async def snapshot_bytes(self) -> int:
        return sum(path.stat().st_blocks * 512 for path in self.snapshots[-1].iterdir())

    async def fork(self, count: int) -> list[Self]:
        await self.snapshot()
        children = [type(self)(self._stock) for _ in range(count)]
        return await gather_all(*(child.start_from(self.snapshots[-1]) for child in children))

    async def kill(self) -> None:
        if self._stopping:
            await self._stopping
        await self._running.aclose()
        self._stock.guests.discard(self)
        for directory in (self.directory, *self.snapshots):
            await asyncio.to_thread(shutil.rmtree, directory)
