"""What the two drivers share: file names, kernel arguments, limits, and the guest's console."""

import hashlib
import os
from pathlib import Path

from agentenv.host import probes
from agentenv.host.cgroups import Limits
from agentenv.host.confinement import Access, BindMount
from agentenv.runtime.vmm.interface import BootFiles, Hardware, StopReason
from agentenv.storage.snapshots.manifest import MachineSize

# The VMM's names for its files. Firecracker's snapshots record them.
MEMORY, DISK, MODULES, STATE = "memory", "disk", "modules", "state"
KERNEL, INITRAMFS = "kernel", "initramfs"

CONSOLE_SIZE = 64 * 1024
KERNEL_ARGUMENTS = (
    "quiet panic=-1 pci=off i8042.noaux i8042.nokbd"
    # These keep an idle guest idle.
    " nowatchdog psi=0 sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=60"
    # These keep it from touching pages that it does not need, each of which a snapshot would store.
    " init_on_alloc=0 transparent_hugepage=madvise"
    # Otherwise each CPU would keep tens of MiB of freed pages, out of the balloon's sight.
    " sysctl.vm.percpu_pagelist_high_fraction=512"
    # With it on, Docker in a guest would want the image to have AppArmor's tools.
    " apparmor=0"
)

# When the emulator has translated this much, it drops all of it. What is unused costs nothing.
TRANSLATED_CODE_MIB = 512
_VMM_BYTES = (2 * TRANSLATED_CODE_MIB + 128) << 20
_VMM_TASKS = 256


class ConsoleTail:
    """The end of what a guest has printed. A flood of output takes no more memory than that."""

    def __init__(self) -> None:
        self._kept = b""
        self._unread = 0

    def add(self, data: bytes) -> None:
        """Append output, and forget the oldest beyond `CONSOLE_SIZE`."""
        self._kept = (self._kept + data)[-CONSOLE_SIZE:]
        self._unread += len(data)

    def text(self) -> str:
        """Return all that is kept."""
        return self._kept.decode(errors="replace")

    def take_unread(self) -> str:
        """Return what was added since the last call, as far as it is still kept."""
        unread, self._unread = self._unread, 0
        return self._kept[-unread:].decode(errors="replace") if unread else ""


def how_guest_ended(console: str) -> StopReason:
    """Tell a panic from a reboot, for a guest that its VMM saw resetting itself.

    A workload can print anything on the console. So the text may choose only between these two
    reasons, which are both the workload's fault, and never whether the guest is to blame.
    """
    return StopReason.GUEST_PANICKED if "Kernel panic" in console else StopReason.GUEST_SHUT_DOWN


def devices(*more: str) -> dict[str, BindMount]:
    """Return the device nodes that every VMM gets, and `more`."""
    return {path: BindMount(Path(path)) for path in ("/dev/null", "/dev/urandom", *more)}


def storage(hardware: Hardware) -> dict[str, BindMount]:
    """Return a guest's memory and disks, under the names that its VMM uses."""
    return {
        MEMORY: BindMount(hardware.memory),
        DISK: BindMount(hardware.disk, Access.WRITE),
        MODULES: BindMount(hardware.modules),
    }


def boot_files(files: BootFiles) -> dict[str, BindMount]:
    """Return the kernel and the initramfs, under the names that a VMM uses."""
    return {KERNEL: BindMount(files.kernel), INITRAMFS: BindMount(files.initramfs)}


def limits(size: MachineSize) -> Limits:
    """Return cgroup limits that a healthy VMM never reaches.

    Memory counts twice: the VMM's own pages, and the cached memory file.
    """
    return Limits(size.vcpus + 1, 2 * size.memory_bytes + _VMM_BYTES, _VMM_TASKS + 2 * size.vcpus)


def kvm_is_accessible() -> bool:
    """Tell whether this process may open /dev/kvm, without opening it."""
    return os.access("/dev/kvm", os.R_OK | os.W_OK)


def host_cpu() -> str:
    """Name the host's CPU by its model and a hash of its features."""
    features = " ".join(sorted(probes.cpu_features()))
    return f"{probes.cpu_name()} {hashlib.sha256(features.encode()).hexdigest()[:8]}"


def common_cpu(model: str) -> str:
    """Name a CPU model that unlike hosts share, with this host's vendor.

    No model hides the vendor, and a guest's state does not carry over to another vendor's CPU.
    """
    return f"{model} on {probes.cpu_field('vendor_id') or probes.cpu_field('CPU implementer')}"


def shown_as(model: str | None) -> str:
    """Describe a CPU model for a VMM's name.

    The host's CPU is part of it, so that a self-test's result holds for no other CPU.
    """
    return f", showing {host_cpu()} as {model}" if model else ""
