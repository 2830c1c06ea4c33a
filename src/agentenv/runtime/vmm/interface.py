"""What every VMM driver offers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from agentenv.errors import VmmError
from agentenv.host.jail import Jail
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.layers.extents import ExtentTable
from agentenv.storage.snapshots.manifest import MachineSize, Platform

_LARGEST_STATE = 64 << 20

ANSWER_SECONDS = 120

# Writes a snapshot's pages over those that a VMM has mapped in these regions.
Overlay = Callable[[Sequence[Region]], Awaitable[None]]


@dataclass(frozen=True)
class Hardware:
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
    kernel: Path
    initramfs: Path
    # For the kernel, after the driver's own.
    arguments: str = ""


class StopReason(Enum):
    """Why a VM stopped by itself."""

    VMM_EXITED = auto()
    GUEST_SHUT_DOWN = auto()
    GUEST_PANICKED = auto()
    STORAGE_FAILED = auto()
    # The write is tried again on `proceed`, and the guest never sees an error.
    STORAGE_FULL = auto()


class Vm(Protocol):
    """One VMM process. It is named by its jail's directory."""

    jail: Jail

    async def load(self, state: bytes, overlay: Overlay | None = None) -> None:
        """Makes a staged VM a snapshot's guest, stopped."""

    async def stop(self) -> None:
        """Stops the vCPUs."""

    async def resume(self) -> None:
        """Runs the vCPUs. Harmless if they are running."""

    async def save_state(self) -> bytes:
        """Everything but memory and disks, of a stopped VM. Afterwards no I/O is under way."""

    async def changed_memory(self) -> ExtentTable:
        """After `save_state`: every page that may differ from the memory file. The table holds
        until the VM runs or is killed."""

    async def release_network(self) -> None:
        """Lets another VMM take over the slot. This VM never runs again."""

    async def wait_for_stop(self) -> StopReason: ...

    async def console(self) -> str:
        """The end of what the guest printed, for explaining a failure."""

    async def read_console(self) -> str:
        """What it has printed since the last call, or the end of that."""

    def exit_summary(self) -> str:
        """How the process ended."""

    async def kill(self) -> None:
        """Ends the process and removes its directory."""


class Driver(Protocol):
    """A VM that it returns does not run until `proceed`."""

    platform: Platform
    max_vcpus: int
    # If so, the guest would take the host's I/O errors for its own, and must not be shown them.
    passes_on_io_errors: bool
    supports_overlays: bool

    async def start_empty(self, slot: NetworkSlot) -> Vm | None:
        """None unless the VMM can start before it knows anything of its guest."""

    async def boot(self, hardware: Hardware, files: BootFiles) -> Vm: ...

    async def stage(self, hardware: Hardware) -> Vm:
        """Does all of a restore that needs no device state. The disk's content may yet change."""


async def read_state(path: Path) -> bytes:
    """Of a file that a VMM wrote."""

    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read(_LARGEST_STATE + 1)

    try:
        state = await asyncio.to_thread(read)
    except OSError as error:
        raise VmmError(f"cannot read the VMM's state: {error}") from error
    if not 0 < len(state) <= _LARGEST_STATE:
        raise VmmError("the VMM's state is empty, or impossibly large")
    return state
