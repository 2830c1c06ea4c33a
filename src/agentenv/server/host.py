"""All that a node needs root or a real machine for. The tests have a fake of it."""

import logging
import resource
from typing import Protocol

from agentenv.config import Settings
from agentenv.host.cgroups import Cgroups
from agentenv.host.jail import Jail, Jailer
from agentenv.host.pressure import HostLoad
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.network.node_network import NodeNetwork
from agentenv.runtime.network.sandbox_network import Networks
from agentenv.runtime.vmm.drivers import EMULATION_WARNING, Drivers, adopt, driver_for, find_vmms
from agentenv.runtime.vmm.interface import BootFiles, Vm
from agentenv.runtime.volumes.store import Volumes
from agentenv.storage.layers.blockd import Blockd
from agentenv.tasks import gather_all
from agentenv.templates.base import choose_driver, ensure_base
from agentenv.templates.dependencies import Dependencies
from agentenv.templates.tools import Progress

log = logging.getLogger(__name__)


class Host(Protocol):
    """One node's access to its machine. The processes that it starts there outlive the node."""

    jailer: Jailer
    drivers: Drivers
    boot_files: BootFiles
    blockd: Blockd
    load: HostLoad

    async def open_networks(self, volumes: Volumes) -> Networks:
        """Start or adopt the node's network, and return the factory of its sandboxes' networks."""

    async def adopt(self, jail: Jail) -> Vm:
        """Take charge of a VMM that an earlier node started, and leave its state as it is."""

    async def prepare(self, runtime: RuntimeContext, progress: Progress) -> str:
        """Choose a VMM that passes its self-test, build `base` on it, and return the VMM's name."""

    async def stop(self) -> None:
        """End blockd and the node's network, once no VMM is left."""

    async def close(self) -> None:
        """Release what only this node uses, and leave every process running."""


class LinuxHost:
    """The real machine."""

    def __init__(self, settings: Settings, api_port: int) -> None:
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        self._settings = settings
        self._vmms = find_vmms(settings)
        self._cgroups = Cgroups.open(settings.runtime_path / "cgroups")
        self._dependencies = Dependencies(settings)
        self._network = NodeNetwork(settings.runtime_path / "network", settings.network, api_port)
        self.jailer = Jailer(settings.runtime_path / "vms", self._cgroups, settings.vmm.first_uid)
        machines = (*self._vmms.candidates, *self._vmms.others)
        self.drivers = Drivers(
            [driver_for(machine, self.jailer, settings.machine) for machine in machines]
        )
        self.blockd = Blockd(settings.runtime_path / "blockd", settings.blockd)
        self.load = HostLoad(self.jailer.memory_cgroup)
        self.boot_files = self._dependencies.write_boot_files()

    async def open_networks(self, volumes: Volumes) -> Networks:
        """Start or adopt the node's network, and return the factory of its sandboxes' networks."""
        await self._network.open()
        return Networks(self._network, volumes, self._settings.machine.network_rate_limit)

    async def adopt(self, jail: Jail) -> Vm:
        """Take charge of a VMM that an earlier node started, and leave its state as it is."""
        return await adopt(jail)

    async def prepare(self, runtime: RuntimeContext, progress: Progress) -> str:
        """Choose a VMM that passes its self-test, build `base` on it, and return the VMM's name."""
        chosen = await choose_driver(runtime, self._vmms.candidates, self._dependencies, progress)
        if chosen.platform.accelerator == "tcg":
            log.warning(EMULATION_WARNING)
        await ensure_base(runtime, self._dependencies, self._settings.machine, progress)
        return str(chosen)

    async def stop(self) -> None:
        """End blockd and the node's network, once no VMM is left."""
        await gather_all(self.blockd.stop(), self._network.stop())
        self._cgroups.close()

    async def close(self) -> None:
        """Release what only this node uses, and leave every process running."""
        try:
            await self._network.close()
        finally:
            self.boot_files.initramfs.unlink()
