"""The VMMs that this host has, from the best to the last resort."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from agentenv.config import MachineSettings, Settings
from agentenv.errors import HostError, IncompatibleSnapshot
from agentenv.host import probes
from agentenv.host.jail import Jail, Jailer
from agentenv.runtime.vmm import firecracker, hardware
from agentenv.runtime.vmm.firecracker_machine import CpuTemplate, FirecrackerMachine
from agentenv.runtime.vmm.interface import Driver, Vm
from agentenv.runtime.vmm.qemu import QemuDriver, QemuVm
from agentenv.runtime.vmm.qemu_machine import QemuMachine
from agentenv.storage.snapshots.manifest import Platform

Machine: TypeAlias = FirecrackerMachine | QemuMachine

EMULATION_WARNING = (
    "guests are emulated, without KVM: they run about ten times slower, and QEMU does not count its"
    " emulator as a security boundary, so only the VMM's jail contains a hostile guest"
)


@dataclass(frozen=True)
class Survey:
    # Those that the settings allow for new templates.
    candidates: list[Machine]
    # These only restore snapshots that they took.
    others: list[Machine]
    # Why better ones than those are missing.
    problems: list[str]


def why_not_kvm(settings: Settings) -> str | None:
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
    """Blocks. It runs no guest, and never opens /dev/kvm."""
    found = Survey([], [], [])

    def consider(is_allowed: bool, probe: Callable[[], Machine]) -> None:
        try:
            (found.candidates if is_allowed else found.others).append(probe())
        except HostError as error:
            if is_allowed and str(error) not in found.problems:
                found.problems.append(str(error))

    wants_firecracker = settings.vmm.driver != "qemu"
    wants_qemu = settings.vmm.driver != "firecracker"
    accelerator = settings.qemu.accelerator
    if problem := why_not_kvm(settings):
        found.problems.append(problem)
    else:
        is_fast = wants_firecracker and settings.firecracker.snapshot_route == "auto"
        if is_fast:
            consider(True, lambda: FirecrackerMachine.probe(settings, "pagemap"))
        consider(wants_firecracker, lambda: FirecrackerMachine.probe(settings, "diff"))
        consider(wants_qemu and accelerator != "tcg", lambda: QemuMachine.probe(settings, "kvm"))
    consider(wants_qemu and accelerator != "kvm", lambda: QemuMachine.probe(settings, "tcg"))
    for machine in (*found.candidates, *found.others):
        found.others.extend(machine.earlier() if isinstance(machine, QemuMachine) else ())
    return _with_common_cpu(found, settings)


def _with_common_cpu(usual: Survey, settings: Settings) -> Survey:
    """Where one is set, no guest boots on another CPU. The usual machines only restore."""
    model, wanted = settings.qemu.cpu_model, settings.firecracker
    has_template = bool(wanted.cpu_template or wanted.cpu_template_path)
    if not model and not has_template:
        return usual
    found = Survey([], [], list(usual.problems))
    # A host whose CPU lacks the model must not fall back on emulating it.
    has_kvm = any(each.platform.accelerator == "kvm" for each in usual.candidates)
    may_emulate = settings.qemu.accelerator == "tcg" or not has_kvm
    for machine in (*usual.candidates, *usual.others):
        is_allowed = may_emulate or machine.platform.accelerator == "kvm"
        boots = is_allowed and machine in usual.candidates
        machines = found.candidates if boots else found.others
        try:
            if isinstance(machine, FirecrackerMachine):
                if has_template:
                    machines.append(machine.with_cpu_template(CpuTemplate.of(wanted)))
            elif model and machine.is_current:
                machines.append(machine.with_cpu_model(model))
        except HostError as error:
            if boots and str(error) not in found.problems:
                found.problems.append(str(error))
    if not found.candidates and not (model and has_template):
        asked = "qemu.cpu_model" if model else "firecracker.cpu_template"
        found.problems.append(f"with {asked} set, no other VMM or CPU may boot guests")
    found.others.extend((*usual.candidates, *usual.others))
    return found


def driver_for(machine: Machine, jailer: Jailer, settings: MachineSettings) -> Driver:
    if isinstance(machine, FirecrackerMachine):
        return firecracker.FirecrackerDriver(machine, jailer, settings)
    return QemuDriver(machine, jailer, settings)


async def adopt(jail: Jail) -> Vm:
    """Takes charge of a VMM that an earlier server started, and leaves its state as it is."""
    if (jail.directory / firecracker.CONSOLE).exists():
        return await firecracker.FirecrackerVm.adopt(jail)
    return await QemuVm.adopt(jail)


class Drivers:
    """The first boots guests. A snapshot is restored by the first that can."""

    def __init__(self, drivers: Sequence[Driver]) -> None:
        self._drivers = list(drivers)

    @property
    def default(self) -> Driver:
        return self._drivers[0]

    @property
    def platforms(self) -> list[Platform]:
        return [driver.platform for driver in self._drivers]

    def drop_default(self) -> None:
        del self._drivers[0]

    def can_restore(self, saved: Platform | None) -> bool:
        return bool(saved and any(driver.platform.can_restore(saved) for driver in self._drivers))

    def for_snapshot(self, saved: Platform) -> Driver:
        for driver in self._drivers:
            if driver.platform.can_restore(saved):
                return driver
        raise IncompatibleSnapshot(
            f"the snapshot was taken on {saved}, and this host has {self.default.platform}."
            " Its disk can still be booted: ask for memory: false"
        )
