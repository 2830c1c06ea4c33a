"""Checks the host."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agentenv.cli.terminal import say
from agentenv.config import Settings, load_settings
from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.namespaces import NetworkNamespace
from agentenv.images import tools
from agentenv.images.dependencies import Dependencies
from agentenv.programs import native_program
from agentenv.vmm.qemu_machine import QemuMachine

_OLDEST_KERNEL = (6, 8)
_LEAST_FREE_GIB = 5


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "missing"]
    subject: str
    text: str


def _kernel() -> Finding:
    if probes.kernel_version() >= _OLDEST_KERNEL:
        return Finding("ok", "host kernel", platform.release())
    text = f"{platform.release()} is older than 6.8; it works if nothing here is missing"
    return Finding("warning", "host kernel", text)


def _privileges() -> Finding:
    if not probes.is_privileged():
        return Finding("missing", "privileges", "run as root, or in a privileged container")
    try:
        NetworkNamespace.create().close()
    except OSError as error:
        text = f"cannot make a network namespace ({error.strerror}); use a privileged container"
        return Finding("missing", "privileges", text)
    return Finding("ok", "privileges", "can mount and make namespaces")


def _device(path: str, module: str, purpose: str) -> Finding:
    if os.access(path, os.R_OK | os.W_OK):
        return Finding("ok", path, purpose)
    if os.path.exists(path):
        return Finding("missing", path, "not accessible; run as root")
    return Finding("missing", path, f"run: modprobe {module}, or give the container this device")


def _pagemap() -> Finding:
    if os.path.exists("/proc/self/pagemap"):
        return Finding("ok", "pagemap", "finds the memory that a guest has changed")
    return Finding("missing", "pagemap", "use a kernel built with CONFIG_PROC_PAGE_MONITOR")


def _vmm(settings: Settings) -> Iterator[Finding]:
    try:
        machine = QemuMachine.probe(settings.qemu)
    except HostError as error:
        yield Finding("missing", "VMM", str(error))
        return
    yield Finding("ok", "VMM", f"{machine.binary}, QEMU {machine.platform.version}")
    if machine.platform.accelerator == "kvm":
        yield Finding("ok", "accelerator", "KVM")
        return
    if settings.qemu.accelerator == "tcg":
        why = "qemu.accelerator is tcg"
    elif probes.cpu_can_virtualize():
        why = "/dev/kvm is missing or not accessible; load kvm_intel or kvm_amd"
    else:
        why = "the CPU shows neither vmx nor svm; turn on (nested) virtualization for KVM"
    text = f"emulation: guests are several times slower, and less well isolated ({why})"
    yield Finding("warning", "accelerator", text)


def _programs() -> Finding:
    try:
        native_program("envd")
        return Finding("ok", "envd, blockd", str(native_program("blockd").parent))
    except HostError as error:
        return Finding("missing", "envd, blockd", str(error))


def _images(settings: Settings) -> Iterator[Finding]:
    dependencies = Dependencies(settings)
    if dependencies.are_present:
        kernel = settings.kernel.image_path or dependencies.kernel.release
        yield Finding("ok", "guest", f"kernel {kernel} and the base image, in {settings.deps_path}")
        return
    yield Finding("ok", "guest", "not fetched yet; `aenv setup` or `aenv serve` will")
    for name, package in tools.PACKAGES.items():
        if found := probes.find_program(name):
            yield Finding("ok", name, str(found))
        else:
            yield Finding("missing", name, f"run: apt-get install {package}")
    if not tools.DEBIAN_KEYRING.exists():
        yield Finding("missing", "Debian's keys", "run: apt-get install debian-archive-keyring")


def _home(settings: Settings) -> Finding:
    home = settings.home_path
    existing = next(path for path in (home, *home.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding("missing", "home", f"cannot write to {existing}; set AENV_HOME_PATH")
    free = shutil.disk_usage(existing).free / 2**30
    if free < _LEAST_FREE_GIB:
        text = f"{home} has only {free:.1f} GiB free; make room, or set AENV_HOME_PATH"
        return Finding("warning", "home", text)
    return Finding("ok", "home", f"{home}, {free:.0f} GiB free")


def examine(settings: Settings) -> list[Finding]:
    return [
        _kernel(),
        _privileges(),
        _device("/dev/fuse", "fuse", "serves disks and memory"),
        _device("/dev/net/tun", "tun", "connects guests"),
        _pagemap(),
        *_vmm(settings),
        _programs(),
        *_images(settings),
        _home(settings),
    ]


def report(config: Path | None) -> bool:
    findings = examine(load_settings(config))
    for finding in findings:
        print(f"{finding.level:8} {finding.subject:14} {finding.text}")
    return all(finding.level != "missing" for finding in findings)


def require_usable_host(settings: Settings) -> None:
    findings = examine(settings)
    if missing := [f"{each.subject}: {each.text}" for each in findings if each.level == "missing"]:
        raise HostError("this host cannot run sandboxes yet:\n  " + "\n  ".join(missing))
    for finding in findings:
        if finding.level == "warning":
            say(f"warning: {finding.subject}: {finding.text}")
