"""What every VMM driver offers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol, runtime_checkable

from agentenv.errors import VmmError
from agentenv.host.jail import Jail
from agentenv.host.linux import os_errors_as
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.layers.extents import Extents, ExtentTable
from agentenv.storage.snapshots.manifest import MachineSize, Platform

_MAX_STATE_BYTES = 64 << 20

ANSWER_SECONDS = 120

# Writes a snapshot's pages over those that a VMM has mapped in these regions.
Overlay = Callable[[Sequence[Region]], Awaitable[None]]


@dataclass(frozen=True)
class Hardware:
    """What a VM is made of."""

    size: MachineSize
    slot: NetworkSlot
    # Mapped privately: the VMM's own pages then hold every change.
    memory: Path
    disk: Path
    modules: Path
    # What `Driver.start_empty` gave for this slot.
    empty: "Vm | None" = None


@dataclass(frozen=True)
class BootFiles:
    """What a VM boots."""

    kernel: Path
    initramfs: Path
    # For the kernel, after the driver's own.
    arguments: str = ""


class StopReason(Enum):
    """The reason why a VM stopped by itself."""

    VMM_EXITED = auto()
    GUEST_SHUT_DOWN = auto()
    GUEST_PANICKED = auto()
    # The VMM has ended itself, because its guest broke a device's protocol.
    GUEST_MISUSED_DEVICE = auto()
    STORAGE_FAILED = auto()
    # The write is tried again on `resume`, and the guest never sees an error.
    STORAGE_FULL = auto()


class Vm(Protocol):
    """One VMM process. It is named by its jail's directory."""

    jail: Jail

    async def load(self, state: bytes, overlay: Overlay | None = None) -> None:
        """Load a snapshot's device state into a staged VM, which stays stopped."""

    async def stop(self) -> None:
        """Stop the vCPUs."""

    async def resume(self) -> None:
        """Run the vCPUs. This is harmless if they are running."""

    async def save_state(self) -> bytes:
        """Return a stopped VM's state, without memory and disks. No I/O is left under way."""

    async def changed_memory(self) -> ExtentTable:
        """List every page that may differ from the memory file.

        Call it after `save_state`. The table is valid until the VM runs or is killed.
        """

    async def release_network(self) -> None:
        """Let another VMM take over the network slot. This VM never runs again."""

    async def wait_for_stop(self) -> StopReason:
        """Wait until the VM stops by itself, and say why."""

    async def console(self) -> str:
        """Return the end of what the guest has printed, to explain a failure."""

    async def read_console(self) -> str:
        """Return what the guest has printed since the last call, or the end of that."""

    def exit_summary(self) -> str:
        """Say how the process ended."""

    async def kill(self) -> None:
        """End the process and remove its directory."""


@runtime_checkable
class ReloadableVm(Vm, Protocol):
    """A VM that can take one guest after another, and keeps what it has learnt of their code.

    The steps are `end_guest`, `reset`, `erase`, writing the new guest's memory, and `reload`. After
    a failure of any, it can only be killed.
    """

    async def end_guest(self) -> None:
        """Stop the guest for good, and drop all packets that are on their way to it."""

    async def reset(self) -> Extents:
        """Reset the devices, and list the memory that has changed without the emulator's knowledge.

        That is what the guest has given back to the host since the last reset.
        """

    async def erase(self, ranges: Extents) -> Extents:
        """Zero ranges of memory, and forget the code there. Return them with their addresses."""

    async def reload(self, state: bytes) -> None:
        """Load a snapshot's device state. The VM stays stopped."""


class Driver(Protocol):
    """A way to start VMs of one platform. A VM does not run until it is resumed."""

    platform: Platform
    max_vcpus: int
    # If so, the guest would take the host's I/O errors for its own, and must not be shown them.
    passes_on_io_errors: bool
    supports_overlays: bool
    # If so, a packet that came during a load would be put in memory that is still the origin's.
    receives_before_overlay: bool
    # If so, the VMs that it stages are `ReloadableVm`s.
    reloads: bool

    async def start_empty(self, slot: NetworkSlot) -> Vm | None:
        """Start a VMM that knows nothing of its guest yet, or return None if it cannot."""

    async def boot(self, hardware: Hardware, files: BootFiles) -> Vm:
        """Prepare a VM that boots the kernel when it is resumed."""

    async def stage(self, hardware: Hardware) -> Vm:
        """Do all of a restore that needs no device state. The disk's content may still change."""


async def read_state(path: Path) -> bytes:
    """Read the device state that a VMM has saved, and refuse an impossible size."""

    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read(_MAX_STATE_BYTES + 1)

    with os_errors_as(VmmError, "read the VMM's state"):
        state = await asyncio.to_thread(read)
    if not 0 < len(state) <= _MAX_STATE_BYTES:
        raise VmmError("the VMM's state is empty, or impossibly large")
    return state
