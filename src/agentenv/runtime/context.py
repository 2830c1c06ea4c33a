"""What microVMs are made from, and how one is found again."""

from dataclasses import dataclass, field

from agentenv.config import Settings
from agentenv.host.load import HostLoad
from agentenv.runtime.network.sandbox_network import Networks
from agentenv.runtime.pace import CopyCostEstimator
from agentenv.runtime.vmm.drivers import Drivers
from agentenv.runtime.vmm.interface import BootFiles, Driver
from agentenv.runtime.volumes.store import Volumes
from agentenv.storage.snapshots.manifest import Platform
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.sync.service import RepositorySync


@dataclass(frozen=True)
class RuntimeContext:
    store: SnapshotStore
    repository_sync: RepositorySync
    drivers: Drivers
    boot_files: BootFiles
    settings: Settings
    networks: Networks
    volumes: Volumes
    load: HostLoad
    pace: CopyCostEstimator = field(default_factory=CopyCostEstimator)

    def driver_for(self, saved: Platform | None) -> Driver:
        return self.drivers.for_snapshot(saved) if saved else self.drivers.default
