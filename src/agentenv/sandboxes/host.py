"""What microVMs are made from, and how one is found again."""

from dataclasses import dataclass, field

from agentenv.config import Settings
from agentenv.network.hub import Hub
from agentenv.sandboxes.pace import Pace
from agentenv.snapshots.sharing import Sharing
from agentenv.snapshots.store import SnapshotStore
from agentenv.vmm.drivers import Drivers
from agentenv.vmm.interface import BootFiles, Driver, Platform
from agentenv.volumes.store import Volumes


@dataclass(frozen=True)
class Host:
    store: SnapshotStore
    sharing: Sharing
    drivers: Drivers
    boot_files: BootFiles
    settings: Settings
    hub: Hub
    volumes: Volumes
    pace: Pace = field(default_factory=Pace)

    def driver_for(self, saved: Platform | None) -> Driver:
        return self.drivers.for_snapshot(saved) if saved else self.drivers.default


@dataclass(frozen=True)
class Placement:
    """The catalog's columns of the same names explain them."""

    head: str
    origin: str | None = None
    upper: str | None = None
    vm_id: str | None = None
    disk: str | None = None
