"""How the baselines drive each VMM. A snapshot is a directory of the VMM's own files.

`launch` finds the disks and the boot files in the jail's directory, and returns a stopped VM.
"""

import asyncio
import os
from pathlib import Path

from agentenv.config import DiskRateLimit
from agentenv.host.confinement import BindMount
from agentenv.host.jail import Jail
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm.drivers import Machine
from agentenv.runtime.vmm.firecracker import FirecrackerVm
from agentenv.runtime.vmm.firecracker_machine import (
    FirecrackerMachine,
    Request,
    boot_requests,
    load_request,
)
from agentenv.runtime.vmm.hardware import MEMORY, STATE
from agentenv.runtime.vmm.interface import Vm
from agentenv.runtime.vmm.qemu import QemuVm
from agentenv.runtime.vmm.qemu_machine import QemuMachine
from agentenv.storage.layers.extents import ExtentTable
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.tasks import undone_on_failure

_UNLIMITED = 1 << 40
_INCOMING = ["-incoming", "defer"]


async def _migrate(machine: QemuMachine, vm: QemuVm, command: str, path: Path, mode: str) -> None:
    await vm.watch_migrations()
    if machine.migrates_to_files:
        await vm.migrate(command, f"file:{path}")
        return
    with await asyncio.to_thread(path.open, mode) as file:
        await vm.migrate(command, await vm.give(file.fileno()))


class StockQemu:
    """QEMU by its manual: anonymous memory, and migration through a file at unlimited speed."""

    def __init__(self, machine: QemuMachine, size: MachineSize) -> None:
        self._machine = machine
        self._arguments = machine.arguments(size, DiskRateLimit(), direct=False, maps_memory=False)
        # A migration carries the boot files too, so both of its ends need them.
        self._arguments += machine.boot_arguments()

    async def launch(self, jail: Jail, slot: NetworkSlot, snapshot: Path | None) -> Vm:
        """Start QEMU, to boot or to await a migration."""
        arguments = self._arguments + _INCOMING if snapshot else self._arguments
        return await QemuVm.launch(arguments, {}, jail, slot)

    async def load(self, vm: Vm, snapshot: Path) -> None:
        """Migrate from the snapshot's file."""
        assert isinstance(vm, QemuVm)
        await _migrate(self._machine, vm, "migrate-incoming", snapshot / STATE, "rb")

    async def save(self, vm: Vm, snapshot: Path) -> None:
        """Migrate to the snapshot's file."""
        assert isinstance(vm, QemuVm)
        await vm.execute("migrate-set-parameters", **{"max-bandwidth": _UNLIMITED})
        await _migrate(self._machine, vm, "migrate", snapshot / STATE, "wb")


class BareQemu:
    """QEMU at its barest: device state alone, and memory in a file that is bound late."""

    def __init__(self, machine: QemuMachine, size: MachineSize) -> None:
        self._machine = machine
        self._size = size.memory_bytes
        whole = machine.arguments(size, DiskRateLimit(), direct=False)
        self._booting = whole + machine.boot_arguments()
        at = whole.index("-object")
        unbound = [word.replace(",memory-backend=ram", "") for word in whole[:at] + whole[at + 2 :]]
        self._unbound = [*unbound, *_INCOMING, "-preconfig"]

    def _write_memory(self, path: Path, pages: ExtentTable | None) -> None:
        with (
            open(path, "wb", 0) as file,
            open(pages.sources[0] if pages else path, "rb", 0) as source,
        ):
            file.truncate(self._size)
            for offset, length, _, position in pages.extents if pages else ():
                os.pwrite(file.fileno(), os.pread(source.fileno(), length, position), offset)

    async def launch(self, jail: Jail, slot: NetworkSlot, snapshot: Path | None) -> Vm:
        """Start QEMU, to boot or to wait for its memory."""
        memory = jail.directory / MEMORY
        if snapshot:
            memory.symlink_to(snapshot / MEMORY)
        else:
            self._write_memory(memory, None)
        arguments = self._unbound if snapshot else self._booting
        return await QemuVm.launch(arguments, {MEMORY: BindMount(memory)}, jail, slot)

    async def load(self, vm: Vm, snapshot: Path) -> None:
        """Bind the memory's file, and load the device state."""
        assert isinstance(vm, QemuVm)
        backend = {"qom-type": "memory-backend-file", "mem-path": MEMORY}
        await vm.execute("object-add", id="ram", size=self._size, share=False, **backend)
        await vm.execute("qom-set", path="/machine", property="memory-backend", value="ram")
        await vm.execute("x-exit-preconfig")
        await _migrate(self._machine, vm, "migrate-incoming", snapshot / STATE, "rb")

    async def save(self, vm: Vm, snapshot: Path) -> None:
        """Write the device state and the memory."""
        await asyncio.to_thread((snapshot / STATE).write_bytes, await vm.save_state())
        await asyncio.to_thread(self._write_memory, snapshot / MEMORY, await vm.changed_memory())


class StockFirecracker:
    """Firecracker by its manual: a full snapshot to a file, and a load that maps it."""

    def __init__(self, machine: FirecrackerMachine, size: MachineSize) -> None:
        self._machine = machine
        self._size = size

    async def launch(self, jail: Jail, slot: NetworkSlot, snapshot: Path | None) -> Vm:
        """Start Firecracker, and boot it if there is no snapshot."""
        for name in (MEMORY, STATE) if snapshot else ():
            (jail.directory / name).symlink_to(f"{snapshot}/{name}")
        vm = await FirecrackerVm.launch(self._machine, jail, slot)
        if not snapshot:
            async with undone_on_failure(vm.kill):
                await vm.boot(boot_requests(self._size, track_dirty_pages=False), [])
        return vm

    async def load(self, vm: Vm, snapshot: Path) -> None:
        """Load the snapshot that `launch` linked."""
        assert isinstance(vm, FirecrackerVm)
        await vm.send(load_request(track_dirty_pages=False))

    async def save(self, vm: Vm, snapshot: Path) -> None:
        """Take a full snapshot."""
        assert isinstance(vm, FirecrackerVm)
        paths = {"snapshot_path": str(snapshot / STATE), "mem_file_path": str(snapshot / MEMORY)}
        await vm.send(Request("PUT", "/snapshot/create", paths))


StockVmm = StockQemu | BareQemu | StockFirecracker


def baselines(machine: Machine, size: MachineSize) -> tuple[StockVmm, StockVmm]:
    """Return the VMM for the stock baseline, and the one for the floor."""
    if isinstance(machine, QemuMachine):
        return StockQemu(machine, size), BareQemu(machine, size)
    return StockFirecracker(machine, size), StockFirecracker(machine, size)
