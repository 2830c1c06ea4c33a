"""QEMU by its manual, and QEMU at its barest."""

import asyncio
import os
from pathlib import Path

from agentenv.config import DiskRateLimit
from agentenv.host.confinement import BindMount
from agentenv.host.jail import Jail
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm.hardware import MEMORY, STATE
from agentenv.runtime.vmm.interface import Vm
from agentenv.runtime.vmm.qemu import QemuVm
from agentenv.runtime.vmm.qemu_machine import QemuMachine
from agentenv.storage.layers.extents import ExtentTable
from agentenv.storage.snapshots.manifest import MachineSize

_UNLIMITED = 1 << 40
_INCOMING = ["-incoming", "defer"]


async def _migrate(vm: QemuVm, command: str, path: Path, mode: str) -> None:
    with await asyncio.to_thread(path.open, mode) as file:
        await vm.give(file.fileno())
        await vm.migrate(command)


class StockQemu:
    """Anonymous memory, and migration to and from a file at unlimited speed."""

    def __init__(self, machine: QemuMachine, size: MachineSize) -> None:
        self._arguments = machine.arguments(size, DiskRateLimit(), direct=False, maps_memory=False)
        # A migration carries the boot files too, so both of its ends need them.
        self._arguments += machine.boot_arguments()

    async def launch(self, jail: Jail, slot: NetworkSlot, snapshot: Path | None) -> Vm:
        return await QemuVm.launch(self._arguments + _INCOMING * bool(snapshot), {}, jail, slot)

    async def load(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, QemuVm)
        await _migrate(vm, "migrate-incoming", snapshot / STATE, "rb")

    async def save(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, QemuVm)
        await vm.execute("migrate-set-parameters", **{"max-bandwidth": _UNLIMITED})
        await _migrate(vm, "migrate", snapshot / STATE, "wb")


class BareQemu:
    """Device state alone, and memory in a plain file that is bound to a process already started."""

    def __init__(self, machine: QemuMachine, size: MachineSize) -> None:
        self._size = size.memory_bytes
        whole = machine.arguments(size, DiskRateLimit(), direct=False)
        self._booting, at = whole + machine.boot_arguments(), whole.index("-object")
        unbound = [each.replace(",memory-backend=ram", "") for each in whole[:at] + whole[at + 2 :]]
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
        memory = jail.directory / MEMORY
        memory.symlink_to(snapshot / MEMORY) if snapshot else self._write_memory(memory, None)
        arguments = self._unbound if snapshot else self._booting
        return await QemuVm.launch(arguments, {MEMORY: BindMount(memory)}, jail, slot)

    async def load(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, QemuVm)
        backend = {"qom-type": "memory-backend-file", "mem-path": MEMORY}
        await vm.execute("object-add", id="ram", size=self._size, share=False, **backend)
        await vm.execute("qom-set", path="/machine", property="memory-backend", value="ram")
        await vm.execute("x-exit-preconfig")
        await _migrate(vm, "migrate-incoming", snapshot / STATE, "rb")

    async def save(self, vm: Vm, snapshot: Path) -> None:
        await asyncio.to_thread((snapshot / STATE).write_bytes, await vm.save_state())
        await asyncio.to_thread(self._write_memory, snapshot / MEMORY, await vm.changed_memory())
