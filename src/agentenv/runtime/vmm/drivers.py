"""The VMMs that this host has, from the best to the last resort."""

import asyncio
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from agentenv.config import MachineSettings, Settings
from agentenv.errors import HostError, IncompatibleSnapshot
from agentenv.host import probes
from agentenv.host.jail import Jail, Jailer
from agentenv.runtime.vmm import firecracker, hardware
from agentenv.runtime.vmm.firecracker_machine import FirecrackerMachine
from agentenv.runtime.vmm.interface import Driver, Vm
from agentenv.runtime.vmm.qemu import QemuVm
from agentenv.runtime.vmm.qemu_driver import QemuDriver
from agentenv.runtime.vmm.qemu_machine import QemuMachine, downloaded_emulator
from agentenv.storage.snapshots.manifest import Platform

Machine: TypeAlias = FirecrackerMachine | QemuMachine

EMULATION_WARNING = (
    "guests are emulated, without KVM: they run about ten times slower, and QEMU does not count its"
    " emulator as a security boundary, so only the VMM's jail contains a hostile guest"
)


@dataclass(frozen=True)
class Survey:
    """The VMMs that this host can run, best first."""

    # The settings allow these to boot guests.
    candidates: list[Machine] = field(default_factory=list)
    # These only restore snapshots that they took.
    others: list[Machine] = field(default_factory=list)
    # Why better ones are missing.
    problems: list[str] = field(default_factory=list)

    @property
    def machines(self) -> list[Machine]:
        """The candidates, and then the others."""
        return self.candidates + self.others

    def add(self, probe: Callable[[], Machine], *, may_boot: bool) -> None:
        """Add the machine that `probe` finds. Its absence is a problem only if it may boot."""
        try:
            machine = probe()
        except HostError as error:
            if may_boot and str(error) not in self.problems:
                self.problems.append(str(error))
        else:
            (self.candidates if may_boot else self.others).append(machine)


def why_not_kvm(settings: Settings) -> str | None:
    """Say why guests cannot run on KVM here, or return None if they can."""
    insists = settings.vmm.driver == "firecracker" or settings.qemu.accelerator == "kvm"
    if settings.machine.architecture != platform.machine():
        return f"the guests are {settings.machine.architecture}, and the host is not"
    if not insists and not probes.cpu_can_virtualize():
        return "the CPU shows neither vmx nor svm; turn on (nested) virtualization for KVM"
    if not hardware.kvm_is_accessible():
        if probes.is_rootless():
            return "/dev/kvm is missing or not accessible; ask to be put in the group kvm"
        return "/dev/kvm is missing or not accessible; load the kvm module for this CPU"
    return None


def find_vmms(settings: Settings) -> Survey:
    """List this host's VMMs. It blocks, but runs no guest and never opens /dev/kvm."""
    found = _probe_vmms(settings)
    for machine in found.machines:
        if isinstance(machine, QemuMachine):
            found.others.extend(machine.with_old_hardware())
        elif machine.uses_io_uring:
            found.others.append(machine.without_io_uring())
    if settings.qemu.cpu_model or _has_cpu_template(settings):
        found = _with_common_cpu(found, settings)
    # Reloading relies on features that a build of QEMU may lack. Its self-test will tell.
    for machine in list(found.candidates):
        if isinstance(machine, QemuMachine) and machine.keeps_translations:
            place = found.candidates.index(machine) + 1
            found.candidates.insert(place, replace(machine, keeps_translations=False))
    return found


def _probe_vmms(settings: Settings) -> Survey:
    """Try each way to run a guest, with the usual CPU and the current virtual hardware."""
    found = Survey()
    no_kvm = why_not_kvm(settings)
    wants_only_emulation = (
        settings.qemu.accelerator == "tcg" and settings.vmm.driver != "firecracker"
    )
    if no_kvm and not wants_only_emulation:
        found.problems.append(no_kvm)
    has_kvm = not no_kvm
    wants_firecracker = settings.vmm.driver != "qemu"
    wants_pagemap = wants_firecracker and settings.firecracker.snapshot_route == "auto"
    wants_qemu = settings.vmm.driver != "firecracker"
    accelerator = settings.qemu.accelerator
    # Others would place sandboxes here that are ten times slower, and less well isolated.
    may_emulate = accelerator == "tcg" or (accelerator == "auto" and not settings.database_url)
    if no_kvm and accelerator == "auto" and not may_emulate:
        found.problems.append(
            "a node without KVM joins a cluster only if asked to: set AENV_QEMU_ACCELERATOR=tcg"
        )
    may_emulate = may_emulate and wants_qemu
    has_download = os.path.exists(downloaded_emulator(settings))
    names_binary = bool(settings.qemu.binary_path)
    table: list[tuple[Callable[[Settings, Any], Machine], str, bool, bool]] = [
        # The VMM, its variant, whether to look for it, and whether it may boot guests.
        (FirecrackerMachine.probe, "pagemap", has_kvm and wants_pagemap, True),
        (FirecrackerMachine.probe, "diff", has_kvm, wants_firecracker),
        (QemuMachine.probe, "kvm", has_kvm, wants_qemu and accelerator != "tcg"),
        (QemuMachine.probe_downloaded, "tcg", has_download, may_emulate and not names_binary),
        (QemuMachine.probe, "tcg", True, may_emulate),
    ]
    for probe, variant, is_possible, may_boot in table:
        if is_possible:
            found.add(partial(probe, settings, variant), may_boot=may_boot)
    return found


def _has_cpu_template(settings: Settings) -> bool:
    return bool(settings.firecracker.cpu_template or settings.firecracker.cpu_template_path)


def _with_common_cpu(usual: Survey, settings: Settings) -> Survey:
    """Give guests the CPU that the settings name. The usual machines then only restore."""
    model = settings.qemu.cpu_model
    has_template = _has_cpu_template(settings)
    # A host whose CPU lacks the model must not fall back on emulating it.
    on_kvm = [machine for machine in usual.candidates if machine.platform.accelerator == "kvm"]
    may_emulate = settings.qemu.accelerator == "tcg" or not on_kvm
    bootable = usual.candidates if may_emulate else on_kvm

    found = Survey(problems=list(usual.problems))
    for machine in usual.machines:
        may_boot = machine in bootable
        if isinstance(machine, FirecrackerMachine) and has_template:
            found.add(partial(machine.with_cpu_template, settings.firecracker), may_boot=may_boot)
        elif isinstance(machine, QemuMachine) and model and machine.is_current:
            found.add(partial(machine.with_cpu_model, model), may_boot=may_boot)
    if not found.candidates and not (model and has_template):
        setting = "qemu.cpu_model" if model else "firecracker.cpu_template"
        found.problems.append(f"with {setting} set, no other VMM or CPU may boot guests")
    found.others.extend(usual.machines)
    return found


def driver_for(machine: Machine, jailer: Jailer, settings: MachineSettings) -> Driver:
    """Return the driver that runs this machine."""
    if isinstance(machine, FirecrackerMachine):
        return firecracker.FirecrackerDriver(machine, jailer, settings)
    return QemuDriver(machine, jailer, settings)


async def adopt(jail: Jail) -> Vm:
    """Take over a VMM that an earlier server started, and leave its state as it is."""
    if firecracker.API_OPTION in await asyncio.to_thread(jail.process.command_line):
        return await firecracker.FirecrackerVm.adopt(jail)
    return await QemuVm.adopt(jail)


class Drivers:
    """This host's drivers. The first boots guests, and the first that can restores a snapshot."""

    def __init__(self, drivers: Sequence[Driver]) -> None:
        self._drivers = list(drivers)

    @property
    def default(self) -> Driver:
        """The driver that boots guests."""
        return self._drivers[0]

    @property
    def platforms(self) -> list[Platform]:
        """The platform of each driver."""
        return [driver.platform for driver in self._drivers]

    def drop_default(self) -> None:
        """Remove the first driver, because it has failed its self-test."""
        del self._drivers[0]

    def can_restore(self, saved: Platform | None) -> bool:
        """Tell whether a driver can restore a snapshot that was taken on this platform."""
        return bool(saved and any(driver.platform.can_restore(saved) for driver in self._drivers))

    def for_snapshot(self, saved: Platform) -> Driver:
        """Return the driver that restores such a snapshot, or raise IncompatibleSnapshot."""
        for driver in self._drivers:
            if driver.platform.can_restore(saved):
                return driver
        raise IncompatibleSnapshot(
            f"the snapshot was taken on {saved}, and this host has {self.default.platform}."
            " Its disk can still be booted: ask for memory: false"
        )
