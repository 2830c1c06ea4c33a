"""Which QEMU to run, and the virtual hardware to ask it for."""

import hashlib
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentenv.config import QemuSettings
from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.network.slot import CARDS
from agentenv.vmm.interface import BootFiles, MachineSize, Platform

CONSOLE_SIZE = 64 * 1024

_HARDWARE = 1
_OLDEST = (7, 2)
# x86-64-v2, which NumPy asks for, with AES and a timer that runs in idle states.
_EMULATED_CPU = "Westmere-v1"
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 reboot=t pci=off i8042.noaux i8042.nokbd"
    # These keep an idle guest idle.
    " nowatchdog psi=0 sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=60"
    # These keep it from touching pages that it does not need, each of which a snapshot would store.
    " init_on_alloc=0 transparent_hugepage=madvise"
)


def _escaped(path: Path) -> str:
    return str(path).replace(",", ",,")


def _accelerator(settings: QemuSettings) -> str:
    usable = os.access("/dev/kvm", os.R_OK | os.W_OK)
    if settings.accelerator == "kvm" and not usable:
        raise HostError("qemu.accelerator is kvm, but /dev/kvm is missing or not accessible")
    if settings.accelerator == "auto":
        return "kvm" if usable and probes.cpu_can_virtualize() else "tcg"
    return settings.accelerator


def _version(binary: Path) -> str:
    try:
        banner = subprocess.run([binary, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"cannot run {binary}: {error}") from error
    found = re.search(r"version ((\d+)\.(\d+).*)", banner.stdout)
    if not found or (int(found[2]), int(found[3])) < _OLDEST:
        has = f"is QEMU {found[1]}" if found else "is not QEMU"
        raise HostError(f"{binary} {has}; install QEMU 7.2 or later, or set qemu.binary_path")
    return found[1]


def _host_cpu() -> str:
    features = " ".join(sorted(probes.cpu_field("flags").split()))
    return f"{probes.cpu_field('model name')} {hashlib.sha256(features.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class QemuMachine:
    binary: Path
    platform: Platform

    @classmethod
    def probe(cls, settings: QemuSettings) -> Self:
        if platform.machine() != "x86_64":
            raise HostError(f"only x86-64 hosts are supported, and this is {platform.machine()}")
        binary = settings.binary_path or probes.find_program("qemu-system-x86_64")
        if binary is None:
            raise HostError("QEMU is missing; run: apt-get install qemu-system-x86")
        accelerator = _accelerator(settings)
        emulated = accelerator == "tcg"
        return cls(
            binary,
            Platform(
                vmm="qemu",
                version=_version(binary),
                hardware=_HARDWARE,
                architecture=platform.machine(),
                accelerator=accelerator,
                cpu=_EMULATED_CPU if emulated else _host_cpu(),
                clock_khz=probes.clock_khz() if emulated else 0,
            ),
        )

    @property
    def _emulated(self) -> bool:
        return self.platform.accelerator == "tcg"

    def arguments(self, size: MachineSize, memory: str, disk: str, modules: str) -> list[str]:
        """`memory` is a backend and the disks are drives, each with its options but no ID."""
        machine = "microvm,rtc=on,pit=off,pic=off,memory-backend=ram,suppress-vmdesc=on"
        arguments = [
            *(str(self.binary), "-nodefaults", "-no-user-config", "-display", "none", "-S"),
            *("-machine", machine, "-global", "migration.send-configuration=off"),
            *("-accel", "tcg,tb-size=128" if self._emulated else "kvm"),
            *("-cpu", _EMULATED_CPU if self._emulated else "host"),
            *("-smp", str(size.vcpus), "-m", f"{size.memory_mib}M"),
            *("-object", f"{memory},id=ram,size={size.memory_mib}M"),
            # The process stays when the guest ends, so that its console can be read.
            *("-action", "reboot=shutdown,shutdown=pause"),
            *("-chardev", f"ringbuf,id=console,size={CONSOLE_SIZE}", "-serial", "chardev:console"),
            *("-global", "virtio-mmio.force-legacy=false"),
        ]
        # The host's I/O errors stop the VM: the guest must not take them for its own.
        drive = "format=raw,if=none,file.locking=off,rerror=stop"
        arguments += ["-drive", f"{disk},{drive},id=disk,werror=stop,discard=unmap"]
        arguments += ["-drive", f"{modules},{drive},id=modules,readonly=on"]
        devices = ["virtio-blk-device,drive=disk", "virtio-blk-device,drive=modules"]
        for card in CARDS:
            tap = f"tap,id={card.tap},ifname={card.tap},script=no,downscript=no"
            arguments += ["-netdev", tap]
            devices.append(f"virtio-net-device,netdev={card.tap},mac={card.guest_mac.hex(':')}")
        for device in devices:
            arguments += ["-device", device]
        return arguments

    def boot_arguments(self, files: BootFiles) -> list[str]:
        line = _KERNEL_ARGUMENTS
        if self._emulated:
            # The emulator has no timer to calibrate against, and none of the CPU's flaws.
            line += f" tsc_early_khz={self.platform.clock_khz} tsc=reliable no_timer_check"
            # A program at a fresh address is translated afresh, which triples a command's time.
            line += " mitigations=off norandmaps"
        return ["-kernel", str(files.kernel), "-initrd", str(files.initramfs), "-append", line]


def private_memory(path: Path) -> str:
    return f"memory-backend-file,mem-path={_escaped(path)},share=off"


def drive(path: Path) -> str:
    return f"file={_escaped(path)}"
