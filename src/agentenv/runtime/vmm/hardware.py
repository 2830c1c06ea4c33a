"""What both drivers give a guest, and give its VMM."""

import hashlib
import os
from pathlib import Path

from agentenv.host import probes
from agentenv.host.cgroups import Limits
from agentenv.host.confinement import Access, BindMount
from agentenv.runtime.vmm.interface import BootFiles, Hardware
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
    # Or each CPU would keep tens of MiB of freed pages, out of the balloon's sight.
    " sysctl.vm.percpu_pagelist_high_fraction=512"
    # With it on, Docker in a guest would want the image to have AppArmor's tools.
    " apparmor=0"
)

_VMM_BYTES = 384 << 20
_VMM_TASKS = 256


def devices(*more: str) -> dict[str, BindMount]:
    return {path: BindMount(Path(path)) for path in ("/dev/null", "/dev/urandom", *more)}


def storage(hardware: Hardware) -> dict[str, BindMount]:
    return {
        MEMORY: BindMount(hardware.memory),
        DISK: BindMount(hardware.disk, Access.WRITE),
        MODULES: BindMount(hardware.modules),
    }


def boot_files(files: BootFiles) -> dict[str, BindMount]:
    return {KERNEL: BindMount(files.kernel), INITRAMFS: BindMount(files.initramfs)}


def limits(size: MachineSize) -> Limits:
    """What a sound VMM never reaches. Memory counts twice: its own pages, and the cached file."""
    return Limits(size.vcpus + 1, 2 * size.memory_bytes + _VMM_BYTES, _VMM_TASKS + 2 * size.vcpus)


def kvm_is_accessible() -> bool:
    return os.access("/dev/kvm", os.R_OK | os.W_OK)


def host_cpu() -> str:
    features = " ".join(sorted(probes.cpu_features()))
    return f"{probes.cpu_name()} {hashlib.sha256(features.encode()).hexdigest()[:8]}"


def common_cpu(model: str) -> str:
    """No model hides the vendor, and a guest's state does not carry over to another's CPU."""
    return f"{model} on {probes.cpu_field('vendor_id') or probes.cpu_field('CPU implementer')}"


def shown_as(model: str | None) -> str:
    """For a VMM's name. With the host's CPU in it, a self-test's verdict holds for no other."""
    return f", showing {host_cpu()} as {model}" if model else ""
