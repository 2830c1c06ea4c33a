"""QEMU by its manual: anonymous memory, and migration to and from a file at unlimited speed."""

import asyncio
from pathlib import Path

from agentenv.network.slot import Slot
from agentenv.vmm.interface import BootFiles, MachineSize, Vm
from agentenv.vmm.qemu import QemuVm
from agentenv.vmm.qemu_machine import QemuMachine, drive

_STREAM = "stream"
_UNLIMITED = 1 << 40


class StockQemu:
    def __init__(self, machine: QemuMachine, size: MachineSize, files: BootFiles) -> None:
        self._machine, self._size, self._files = machine, size, files

    def _arguments(self, disk: Path, modules: Path) -> list[str]:
        never_synced = f"{drive(disk)},cache=unsafe"
        machine = self._machine
        arguments = machine.arguments(
            self._size, "memory-backend-ram", never_synced, drive(modules)
        )
        # A migration carries the boot files too, so both of its ends need them.
        return arguments + machine.boot_arguments(self._files)

    async def boot(self, directory: Path, slot: Slot, disk: Path, modules: Path) -> Vm:
        return await QemuVm.launch(self._arguments(disk, modules), directory, slot)

    async def load(
        self, directory: Path, slot: Slot, disk: Path, modules: Path, snapshot: Path
    ) -> Vm:
        arguments = [*self._arguments(disk, modules), "-incoming", "defer"]
        with await asyncio.to_thread((snapshot / _STREAM).open, "rb") as file:
            vm = await QemuVm.launch(arguments, directory, slot)
            async with vm.killed_on_failure():
                await vm.migrate("migrate-incoming", file.fileno())
        return vm

    async def save(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, QemuVm)
        await vm.execute("migrate-set-parameters", **{"max-bandwidth": _UNLIMITED})
        with await asyncio.to_thread((snapshot / _STREAM).open, "wb") as file:
            await vm.migrate("migrate", file.fileno())
