"""The parts of a node that every microVM is made from."""

from dataclasses import dataclass, field

from agentenv.background import Cleanup
from agentenv.config import Settings
from agentenv.host.pressure import HostLoad
from agentenv.runtime.hooks import Hooks
from agentenv.runtime.network.sandbox_network import Networks
from agentenv.runtime.telemetry.transcript import Recorder
from agentenv.runtime.vmm.drivers import Drivers
from agentenv.runtime.vmm.interface import BootFiles, Driver
from agentenv.runtime.volumes.store import Volumes
from agentenv.storage.snapshots.manifest import Platform
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.sync.service import RepositorySync

_MIB = 1 << 20
# A smaller copy is mostly its fixed costs.
_MIN_SAMPLE_BYTES = 8 * _MIB
_MIN_COPY_LIMIT, _MAX_COPY_LIMIT = 32 * _MIB, 256 * _MIB
_SAMPLE_WEIGHT = 0.2


class CopyCostEstimator:
    """Learns how much memory this host copies in the time that it takes to restore a guest."""

    def __init__(self) -> None:
        self._restore_seconds = 0.064
        self._seconds_per_byte = 0.001 / _MIB

    def note_copy(self, size: int, seconds: float) -> None:
        """Add the time of a copy of `size` bytes to the moving average."""
        if size >= _MIN_SAMPLE_BYTES:
            self._seconds_per_byte += _SAMPLE_WEIGHT * (seconds / size - self._seconds_per_byte)

    def note_restore(self, seconds: float) -> None:
        """Add the time of a restore in a fresh VMM to the moving average."""
        self._restore_seconds += _SAMPLE_WEIGHT * (seconds - self._restore_seconds)

    @property
    def break_even_bytes(self) -> int:
        """The size of a copy that takes as long as a restore."""
        size = round(self._restore_seconds / self._seconds_per_byte)
        return min(_MAX_COPY_LIMIT, max(_MIN_COPY_LIMIT, size))


@dataclass(frozen=True)
class RuntimeContext:
    """A node's storage, VMM drivers, networks and settings."""

    store: SnapshotStore
    repository_sync: RepositorySync
    drivers: Drivers
    boot_files: BootFiles
    settings: Settings
    networks: Networks
    volumes: Volumes
    load: HostLoad
    recorder: Recorder
    cleanup: Cleanup = field(default_factory=Cleanup)
    copy_cost: CopyCostEstimator = field(default_factory=CopyCostEstimator)

    @property
    def hooks(self) -> Hooks:
        """The operator's extension."""
        return Hooks(self.settings.custom_extension)

    @property
    def copy_limit(self) -> int:
        """The most changed memory, in bytes, that a snapshot copies rather than hands over."""
        fixed_mib = self.settings.snapshot.copy_limit_mib
        return self.copy_cost.break_even_bytes if fixed_mib is None else fixed_mib << 20

    def driver_for(self, saved: Platform | None) -> Driver:
        """Return the driver that restores a snapshot of this platform, or that boots a disk."""
        return self.drivers.for_snapshot(saved) if saved else self.drivers.default
