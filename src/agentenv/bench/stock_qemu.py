"""QEMU by its manual: anonymous memory, and migration to and from a file at unlimited speed."""

import asyncio
from pathlib import Path

from agentenv.config import DiskRateLimit
from agentenv.host.jail import Jail
from agentenv.host.tasks import undone_on_failure
from agentenv.network.slot import Slot
from agentenv.vmm.interface import MachineSize, Vm
from agentenv.vmm.qemu import QemuVm
from agentenv.vmm.qemu_machine import QemuMachine

_STREAM = "stream"
_UNLIMITED = 1 << 40


class StockQemu:
    def __init__(self, machine: QemuMachine, size: MachineSize) -> None:
        self._arguments = machine.arguments(size, DiskRateLimit(), direct=False, maps_memory=False)
        # A migration carries the boot files too, so both of its ends need them.
        self._arguments += machine.boot_arguments()

    async def start(self, jail: Jail, slot: Slot, snapshot: Path | None) -> Vm:
        if snapshot is None:
            return await QemuVm.launch(self._arguments, {}, jail, slot)
        with await asyncio.to_thread((snapshot / _STREAM).open, "rb") as file:
            vm = await QemuVm.launch([*self._arguments, "-incoming", "defer"], {}, jail, slot)
            async with undone_on_failure(vm.kill):
                await vm.give(file.fileno())
                await vm.migrate("migrate-incoming")
        return vm

    async def save(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, QemuVm)
        await vm.execute("migrate-set-parameters", **{"max-bandwidth": _UNLIMITED})
        with await asyncio.to_thread((snapshot / _STREAM).open, "wb") as file:
            await vm.give(file.fileno())
            await vm.migrate("migrate")
