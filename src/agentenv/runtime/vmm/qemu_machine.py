"""Which QEMU to run, and the virtual hardware to ask it for."""

import mmap
import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from agentenv.config import DiskRateLimit, Settings
from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.confinement import BindMount
from agentenv.host.jail import runtime_of
from agentenv.host.probes import ARCHITECTURES
from agentenv.host.seccomp import MASKED_EQUALS, Rule
from agentenv.runtime.network.slot import CARDS
from agentenv.runtime.vmm import hardware
from agentenv.storage.snapshots.manifest import MachineSize, Platform

# Version 1 had no balloon. Stored snapshots may still have it.
_HARDWARE_VERSION = 2
_MIN_VERSION = (7, 2)
_MIGRATES_TO_FILES = (8, 2)
# Before this, an emulated CPU can go on running code that another has just changed. Linux patches
# itself, and now and then panics.
_EMULATES_IN_PARALLEL = (8, 1)
# Before this, an emulated `cmpxchg16b` between two interrupts can fill the flags with a stale
# operand. Linux allocates memory with it, and on a busy host a restored guest now and then panics.
_EMULATES_WIDE_EXCHANGE = (8, 0)
# Before this, an emulated AVX2 gather whose index is in register 4 reads the wrong memory. NumPy
# sorts with such gathers.
_EMULATES_GATHERS = (9, 1)
# From this release on, the emulator keeps its translated code when it loads device state, and has
# none of the faults in integer instructions that every older one is known to have.
_KEEPS_TRANSLATIONS = (11, 1)
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
# The name of the dynamic loader that a downloaded QEMU has beside it.
LOADER = "ld.so"
_QUIT = '{"execute": "qmp_capabilities"} {"execute": "quit"}'

# QEMU frees what its balloon reports only if it has opened the memory file for writing, and has
# punched a hole in it. Siblings share that file, so seccomp fakes both calls. QEMU gets the file
# read-only as descriptor 0, which is what its one plain `open` for writing then returns.
_OPENS_FOR_WRITING = MASKED_EQUALS, os.O_ACCMODE | os.O_CLOEXEC | os.O_CREAT, os.O_RDWR
MEMORY_RULES = (
    Rule("open", 0, (1, *_OPENS_FOR_WRITING)),
    Rule("openat", 0, (2, *_OPENS_FOR_WRITING)),
    Rule("fallocate", 0, (0, MASKED_EQUALS, 0xFFFFFFFF, 0)),
    # It asks for huge pages for translated code, and would leave much of them unused.
    Rule("madvise", 0, (2, MASKED_EQUALS, 0xFFFFFFFF, mmap.MADV_HUGEPAGE)),
)

# In saved state: the end of a network card's name, 25 bytes of versions and of its transport's
# registers, and then the byte of the features' lower word that has VIRTIO_NET_F_GUEST_ANNOUNCE.
_CARD_FEATURES = re.compile(rb"(virtio-net\0\0\0.{22})(.)", re.DOTALL)
_GUEST_ANNOUNCE = 0x20


def without_announcements(state: bytes) -> bytes:
    """Return device state whose loading leaves the network cards' announcement timers alone.

    With no rounds of announcements, a load frees that timer, and QEMU then crashes when the guest
    resets the card, as every orderly shutdown does. Only the load reads this copy of the feature.
    The card gets its features from a later one, so the guest sees no change.
    """
    return _CARD_FEATURES.sub(lambda card: card[1] + bytes([card[2][0] & ~_GUEST_ANNOUNCE]), state)


@dataclass(frozen=True)
class _Board:
    """What differs between the architectures."""

    machine: str
    emulated_cpu: str
    kernel_arguments: str
    # Whether the guest finds its devices from the last to the first.
    numbers_backwards: bool = False


_BOARDS = {
    # x86-64-v2, which NumPy asks for, with AES and a timer that runs in idle states.
    "x86_64": _Board("microvm,rtc=on,pit=off,pic=off", "Westmere-v1", "console=ttyS0 reboot=t"),
    "aarch64": _Board(
        "virt,gic-version=max,its=off,acpi=off", "cortex-a72", "console=ttyAMA0", True
    ),
}


# The emulator's CPU for wheels that need AVX2, and the options that it stands for.
_X86_64_V3 = "x86-64-v3"
# Below CPUID level 13, Linux cannot find out how to save AVX's registers, and turns AVX off.
# Without xsaveopt, QEMU faults as Linux turns it on.
_V3_EXTENSIONS = "level=13,+avx,+avx2,+fma,+f16c,+bmi1,+bmi2,+movbe,+abm,+xsave,+xsaveopt"
_CPU_OPTIONS = {_X86_64_V3: f"Westmere-v1,{_V3_EXTENSIONS}"}


def downloaded_emulator(settings: Settings) -> Path:
    """Return where the node keeps the QEMU that it has fetched."""
    architecture = settings.machine.architecture
    return settings.deps_path / f"qemu-{architecture}" / f"qemu-system-{architecture}"


def _installed(settings: Settings) -> Path:
    architecture = settings.machine.architecture
    binary = settings.qemu.binary_path or probes.find_program(f"qemu-system-{architecture}")
    if binary is None:
        package = ARCHITECTURES[architecture].qemu_package
        raise HostError(f"QEMU is missing; {probes.install_hint(package)}")
    return binary.resolve()


@dataclass(frozen=True)
class QemuMachine:
    """A QEMU binary, and the way that it is run."""

    binary: Path
    # The words that start it.
    command: tuple[str, ...]
    platform: Platform
    runtime: dict[str, BindMount]
    has_own_filter: bool
    emulator_threads: Literal["single", "multi"]
    has_faulty_wide_exchange: bool
    has_faulty_gathers: bool
    keeps_translations: bool
    # What guests get in place of the usual CPU.
    cpu_model: str | None = None
    # Whether this is the virtual hardware that new guests get.
    is_current: bool = True

    @classmethod
    def probe(cls, settings: Settings, accelerator: Literal["kvm", "tcg"]) -> Self:
        """Find the host's QEMU and check its version, or raise HostError. It blocks."""
        binary = _installed(settings)
        firmware = map(Path, probes.output_of(binary, "-L", "help").splitlines())
        directories = {path.resolve() for path in firmware if path.is_dir()}
        files = runtime_of(binary) | {str(path): BindMount(path) for path in directories}
        return cls._of(settings, accelerator, binary, (str(binary),), files)

    @classmethod
    def probe_downloaded(cls, settings: Settings, accelerator: Literal["kvm", "tcg"]) -> Self:
        """Check the version of the node's own QEMU, or raise HostError. It blocks."""
        binary = downloaded_emulator(settings).resolve()
        place = str(binary.parent)
        loader = (f"{place}/{LOADER}", "--inhibit-cache", "--library-path", place)
        command = (*loader, str(binary), "-L", place)
        return cls._of(settings, accelerator, binary, command, {place: BindMount(binary.parent)})

    @classmethod
    def _of(
        cls,
        settings: Settings,
        accelerator: Literal["kvm", "tcg"],
        binary: Path,
        command: tuple[str, ...],
        files: dict[str, BindMount],
    ) -> Self:
        architecture = settings.machine.architecture
        usage = probes.output_of(Path(command[0]), *command[1:], "-help")
        found = re.search(r"QEMU.* version ((\d+)\.(\d+).*)", usage)
        series = (int(found[2]), int(found[3])) if found else (0, 0)
        if not found or series < _MIN_VERSION:
            has = f"is QEMU {found[1]}" if found else "is not QEMU"
            raise HostError(f"{binary} {has}; install QEMU 7.2 or later, or set qemu.binary_path")
        emulated = accelerator == "tcg"
        emulates_x86 = emulated and architecture == "x86_64"
        cpu = _BOARDS[architecture].emulated_cpu if emulated else hardware.host_cpu()
        # The arm64 board writes to its memory at each reset, which a reload cannot allow.
        keeps_translations = emulates_x86 and series >= _KEEPS_TRANSLATIONS
        return cls(
            binary,
            command,
            Platform(
                vmm="qemu",
                version=found[1],
                hardware=_HARDWARE_VERSION,
                architecture=architecture,
                accelerator=accelerator,
                cpu=_X86_64_V3 if keeps_translations else cpu,
                clock_khz=probes.clock_khz() if emulates_x86 else 0,
            ),
            files | (hardware.devices() if emulated else hardware.devices("/dev/kvm")),
            has_own_filter="\n-sandbox" in usage,
            emulator_threads="multi" if series >= _EMULATES_IN_PARALLEL else "single",
            has_faulty_wide_exchange=emulates_x86 and series < _EMULATES_WIDE_EXCHANGE,
            has_faulty_gathers=emulates_x86 and series < _EMULATES_GATHERS,
            keeps_translations=keeps_translations,
        )

    def with_cpu_model(self, model: str) -> Self:
        """Return this machine with another CPU model. It blocks.

        The emulator is asked at once. A feature that KVM lacks shows only when a VMM starts, so
        such a machine fails its self-test.
        """
        if not self._emulated and self.platform.architecture != "x86_64":
            raise HostError("KVM on arm64 has no CPU but the host's; unset qemu.cpu_model")
        cpu = model if self._emulated else hardware.common_cpu(model)
        platform = self.platform.model_copy(update={"cpu": cpu})
        machine = replace(self, platform=platform, cpu_model=model)
        problem = machine._why_not_emulated() if self._emulated else None
        if problem:
            raise HostError(f"{self} cannot be qemu.cpu_model {model}: {problem}")
        return machine

    def _why_not_emulated(self) -> str | None:
        """Start QEMU without a guest, and return its complaint about the CPU model."""
        board = _BOARDS[self.platform.architecture]
        command = [*self.command, "-nodefaults", "-no-user-config", "-display", "none", "-S"]
        command += ["-machine", board.machine, "-accel", "tcg", "-cpu", self._cpu, "-qmp", "stdio"]
        variables = probes.loader_variables()
        try:
            done = subprocess.run(
                command, input=_QUIT, capture_output=True, text=True, timeout=60, env=variables
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        message = "; ".join(line.partition(": ")[2] for line in done.stderr.splitlines())
        return (message or f"exit status {done.returncode}") if done.returncode else None

    @property
    def migrates_to_files(self) -> bool:
        """Whether a migration can name a file."""
        return self._series >= _MIGRATES_TO_FILES

    @property
    def _series(self) -> tuple[int, ...]:
        return tuple(map(int, self.platform.version.split(".")[:2]))

    def with_old_hardware(self) -> list[Self]:
        """Return this machine with each older virtual hardware and CPU, for stored snapshots."""
        cpu = self.platform.cpu
        if cpu == _X86_64_V3:
            cpu = _BOARDS["x86_64"].emulated_cpu
        platforms = (
            self.platform.model_copy(update={"hardware": number, "cpu": cpu})
            for number in range(1, _HARDWARE_VERSION + 1)
        )
        older = (platform for platform in platforms if platform != self.platform)
        untested = replace(self, is_current=False, keeps_translations=False)
        return [replace(untested, platform=platform) for platform in older]

    def __str__(self) -> str:
        how = "under emulation" if self._emulated else "on KVM"
        if self.keeps_translations:
            how += ", with reloading"
        return f"QEMU {self.platform.version} {how}{hardware.shown_as(self.cpu_model)}"

    @property
    def _emulated(self) -> bool:
        return self.platform.accelerator == "tcg"

    @property
    def _cpu(self) -> str:
        if not self.cpu_model:
            cpu = self.platform.cpu
            return _CPU_OPTIONS.get(cpu, cpu) if self._emulated else "host"
        model = self.cpu_model
        if self.has_faulty_gathers:
            model += ",-avx2"
        if self.platform.architecture == "x86_64":
            # Otherwise QEMU would only warn, and leave out what the host lacks.
            model += ",enforce"
        return model

    def arguments(
        self, size: MachineSize, limit: DiskRateLimit, *, direct: bool, maps_memory: bool = True
    ) -> list[str]:
        """Return the command line. A `direct` disk bypasses the host's page cache."""
        board = _BOARDS[self.platform.architecture]
        memory = "memory-backend-ram"
        if maps_memory:
            memory = f"memory-backend-file,mem-path={hardware.MEMORY},share=off"
        emulator = f"tcg,tb-size={hardware.TRANSLATED_CODE_MIB},thread={self.emulator_threads}"
        console = f"ringbuf,id=console,size={hardware.CONSOLE_SIZE}"
        arguments = [
            *(*self.command, "-nodefaults", "-no-user-config", "-display", "none", "-S"),
            *(("-sandbox", _SANDBOX) if self.has_own_filter else ()),
            *("-machine", f"{board.machine},memory-backend=ram,suppress-vmdesc=on"),
            *("-global", "migration.send-configuration=off"),
            # No switch needs telling where a restored guest is. Linux deadlocks if it is asked to
            # announce a card while that card is being brought down.
            *("-global", "migration.announce-rounds=0"),
            *("-accel", emulator if self._emulated else "kvm"),
            *("-cpu", self._cpu),
            *("-smp", str(size.vcpus), "-m", f"{size.memory_mib}M"),
            *("-object", f"{memory},id=ram,size={size.memory_mib}M"),
            # The process stays when the guest ends, so that its console can be read.
            *("-action", "reboot=shutdown,shutdown=pause"),
            *("-chardev", console, "-serial", "chardev:console"),
            *("-global", "virtio-mmio.force-legacy=false"),
        ]
        # The host's I/O errors stop the VM: the guest must not take them for its own.
        drive = "format=raw,if=none,file.locking=off,rerror=stop"
        disk = f"file={hardware.DISK},{drive},id=disk,werror=stop,discard=unmap,cache.no-flush=on"
        # Otherwise QEMU would open the disk again to write, when its name may be gone.
        disk += ",auto-read-only=off"
        disk += f",cache.direct={'on' if direct else 'off'}"
        disk += f",throttling.bps-total={limit.bytes_per_second}"
        disk += f",throttling.iops-total={limit.operations_per_second}"
        arguments += ["-drive", disk]
        arguments += ["-drive", f"file={hardware.MODULES},{drive},id=modules,readonly=on"]
        devices = ["virtio-blk-device,drive=disk", "virtio-blk-device,drive=modules"]
        for card in CARDS:
            devices.append(f"virtio-net-device,netdev={card.tap},mac={card.guest_mac.hex(':')}")
        if self.platform.hardware > 1:
            devices.append("virtio-balloon-device,free-page-reporting=on,page-poison=off")
        for device in reversed(devices) if board.numbers_backwards else devices:
            arguments += ["-device", device]
        return arguments

    def boot_arguments(self, extra: str = "") -> list[str]:
        """Return the further arguments that boot a kernel, with `extra` on its command line."""
        line = f"{_BOARDS[self.platform.architecture].kernel_arguments} {hardware.KERNEL_ARGUMENTS}"
        # Free memory is given back in pieces of 128 KiB, where the default is 2 MiB.
        line += " page_reporting.page_reporting_order=5"
        if self.platform.clock_khz:
            # The emulator has no timer to calibrate against.
            line += f" tsc_early_khz={self.platform.clock_khz} tsc=reliable no_timer_check"
        if self._emulated:
            # The emulator has none of a CPU's flaws.
            line += " mitigations=off"
        if self._emulated and self._series < _KEEPS_TRANSLATIONS:
            # It translates a program again at each new address, which triples a command's time.
            line += " norandmaps"
        if self.has_faulty_wide_exchange:
            line += " clearcpuid=cx16"
        line = f"{line} {extra}"
        return ["-kernel", hardware.KERNEL, "-initrd", hardware.INITRAMFS, "-append", line]
