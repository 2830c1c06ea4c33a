"""Firecracker by its manual: a full snapshot to a file, and a load that maps that file."""

from pathlib import Path

from agentenv.host.jail import Jail
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm.firecracker import FirecrackerVm
from agentenv.runtime.vmm.firecracker_machine import (
    FirecrackerMachine,
    Request,
    boot_requests,
    load_request,
)
from agentenv.runtime.vmm.hardware import MEMORY, STATE
from agentenv.runtime.vmm.interface import Vm
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.tasks import undone_on_failure


class StockFirecracker:
    def __init__(self, machine: FirecrackerMachine, size: MachineSize) -> None:
        self._machine, self._size = machine, size

    async def launch(self, jail: Jail, slot: NetworkSlot, snapshot: Path | None) -> Vm:
        for name in (MEMORY, STATE) if snapshot else ():
            (jail.directory / name).symlink_to(f"{snapshot}/{name}")
        vm = await FirecrackerVm.launch(self._machine, jail, slot)
        if not snapshot:
            async with undone_on_failure(vm.kill):
                await vm.boot(boot_requests(self._size, track_dirty_pages=False), [])
        return vm

    async def load(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, FirecrackerVm)
        await vm.send(load_request(track_dirty_pages=False))

    async def save(self, vm: Vm, snapshot: Path) -> None:
        assert isinstance(vm, FirecrackerVm)
        paths = {"snapshot_path": str(snapshot / STATE), "mem_file_path": str(snapshot / MEMORY)}
        await vm.send(Request("PUT", "/snapshot/create", paths))
