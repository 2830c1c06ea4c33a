"""Checks whether this host can run sandboxes, for `aenv doctor` and before a server starts."""

import asyncio
import logging
import os
import platform
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agentenv.cli.terminal import say
from agentenv.config import Settings
from agentenv.config.loading import load_settings
from agentenv.errors import AenvError, HostError
from agentenv.host import cgroups, probes, seccomp, user_namespace
from agentenv.host.linux import NetworkNamespace
from agentenv.host.pressure import HostLoad
from agentenv.host.probes import native_program
from agentenv.runtime import guest_setup
from agentenv.runtime.network import nftables
from agentenv.runtime.vmm.drivers import EMULATION_WARNING, find_vmms
from agentenv.storage.repository.store import Repository
from agentenv.templates import tools
from agentenv.templates.base import SelfTestResults
from agentenv.templates.dependencies import Dependencies
from agentenv.templates.ext4.reading import load_library
from agentenv.templates.oci.logins import DockerConfig

_MIN_KERNEL = (6, 8)
_RECOVERING_KERNEL = (6, 9)
_NO_RECOVERY = (
    "if blockd crashes or is killed, every running sandbox is lost; paused ones and snapshots stay."
    " On Ubuntu 24.04, linux-generic-hwe-24.04 has a later one"
)
_MIN_FREE_GIB = 5
# What the first start needs. Its peaks are about 400 MiB of memory and 600 MiB of disk.
_SETUP_MEMORY_MIB, _SETUP_DISK_MIB = 1024, 2048
_NO_APT = (
    "the guest kernel and the base image are made with Debian's apt; use the container image, or"
    " run `aenv setup` on Debian or Ubuntu and copy its deps/ to {}"
)
_MIN_OPEN_FILES = 8192
_FILES_PER_SANDBOX = 8
_ONE_UID = (
    "VMMs and the image converter run with your uid and groups, not their own: only namespaces,"
    " mounts and seccomp keep them from your files and from each other"
)
_UNSHIELDED = "blockd, which every sandbox needs, cannot be shielded from the OOM killer"


@dataclass(frozen=True)
class Finding:
    """The result of one check. Unless all is well, `text` says what to do."""

    level: Literal["ok", "warning", "missing"]
    subject: str
    text: str


def settings_with_privileges(config: Path | None) -> Settings:
    """Load the settings. Without root, first restart this command in a user namespace."""
    if user_namespace.can_enter():
        # The command that starts again will give the settings' warnings.
        logging.disable()
        user_namespace.reexec_inside(load_settings(config).runtime_path)
    return load_settings(config)


def _kernel() -> Finding:
    if probes.kernel_version() >= _RECOVERING_KERNEL:
        return Finding("ok", "host kernel", platform.release())
    text = f"{platform.release()} is older than 6.9, so {_NO_RECOVERY}"
    if probes.kernel_version() < _MIN_KERNEL:
        text += "; before 6.8 it is untested too"
    return Finding("warning", "host kernel", text)


def _privileges() -> Finding:
    if not probes.is_privileged():
        text = user_namespace.why_unavailable() or "run as root, or in a privileged container"
        return Finding("missing", "privileges", text)
    try:
        NetworkNamespace.create().close()
    except OSError as error:
        text = f"cannot make a network namespace ({error.strerror}); use a privileged container"
        return Finding("missing", "privileges", text)
    how = ", without root, in a user namespace" if probes.is_rootless() else ""
    return Finding("ok", "privileges", f"can mount and make namespaces{how}")


def _without_root(settings: Settings) -> Iterator[Finding]:
    if not probes.is_rootless():
        return
    yield Finding("warning", "without root", _ONE_UID)
    yield Finding("warning", "without root", _UNSHIELDED)
    if settings.blockd.transport == "ublk":
        yield Finding("missing", "ublk", "it needs root; set blockd.transport to fuse")


def _open_files() -> Iterator[Finding]:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit < _MIN_OPEN_FILES:
        text = f"the hard limit, {limit}, is enough for about {limit // _FILES_PER_SANDBOX} running"
        yield Finding("warning", "open files", f"{text} sandboxes; pause some, or run more servers")


def _device(path: str, module: str, purpose: str) -> Finding:
    if os.access(path, os.R_OK | os.W_OK):
        return Finding("ok", path, purpose)
    if os.path.exists(path):
        text = f"not accessible; an administrator can give it its usual mode: chmod 666 {path}"
        return Finding("missing", path, text)
    text = f"as root, run: modprobe {module}, or give the container this device"
    return Finding("missing", path, text)


def _pagemap() -> Finding:
    if probes.sysctl("kernel.yama.ptrace_scope") == "3":
        text = "kernel.yama.ptrace_scope is 3, so no VMM's memory can be read; 0, 1 and 2 all work"
        return Finding("missing", "pagemap", text)
    if os.path.exists("/proc/self/pagemap"):
        return Finding("ok", "pagemap", "finds the memory that a guest has changed")
    return Finding("missing", "pagemap", "use a kernel built with CONFIG_PROC_PAGE_MONITOR")


def _vmm(settings: Settings) -> Iterator[Finding]:
    machines = find_vmms(settings)
    self_tests = SelfTestResults(settings)
    best = self_tests.best_of(machines.candidates)
    for problem in machines.problems:
        yield Finding("warning", "VMM", problem)
    for machine in machines.candidates:
        if failure := self_tests.failure_of(machine):
            text = f"{machine} failed its self-test (`aenv setup` runs it again): {failure}"
            yield Finding("warning", "VMM", text)
    if best is None:
        yield Finding("missing", "VMM", "the settings allow none that works here")
        return
    tested = "it passed its self-test" if self_tests.has_passed(best) else "not tested yet"
    yield Finding("ok", "VMM", f"{best}, at {best.binary}; {tested}")
    if best.platform.accelerator == "tcg":
        yield Finding("warning", "accelerator", EMULATION_WARNING)
    if not best.has_own_filter:
        text = f"this build of {best} has no seccomp filter of its own, only the jail's looser one"
        yield Finding("warning", "seccomp", f"{text}; use a release build (for Firecracker, musl)")


def _jail() -> Iterator[Finding]:
    try:
        seccomp.compiled_filter(seccomp.JAIL)
    except HostError as error:
        yield Finding("missing", "seccomp", str(error))
    if hierarchies := cgroups.find_hierarchies():
        version = hierarchies["memory"].version
        yield Finding("ok", "cgroups", f"v{version} limits each VMM's CPU, memory and processes")
    else:
        fix = "mount cgroups writable, with cpu, memory and pids"
        if probes.is_rootless():
            fix = "under systemd, start with: systemd-run --user --scope -p Delegate=yes aenv serve"
        yield Finding("warning", "cgroups", f"VMMs have no limits of their own; {fix}")


def _options(settings: Settings) -> Iterator[Finding]:
    if settings.blockd.transport == "ublk" and not probes.is_rootless():
        yield _device("/dev/ublk-control", "ublk_drv", "serves disks")
    try:
        nftables.library()
    except HostError as error:
        yield Finding("missing", "nftables", str(error))
    uplink = settings.network.uplink
    if uplink == "slirp4netns" and not probes.find_program(uplink):
        yield Finding("missing", "uplink", f"{probes.install_hint(uplink)}, or set network.uplink")
    elif uplink == "veth" and probes.is_rootless():
        yield Finding("missing", "uplink", "veth needs root; set network.uplink to slirp4netns")
    elif uplink == "veth" and probes.sysctl("net.ipv4.ip_forward") == "0":
        yield Finding("missing", "uplink", "veth needs: sysctl net.ipv4.ip_forward=1")
    elif uplink == "veth" and os.path.exists("/sys/class/net/docker0"):
        yield Finding("warning", "uplink", "Docker's firewall drops what veth forwards; allow it")
    else:
        yield Finding("ok", "uplink", uplink)
    if settings.network.ca_certificates_path:
        guest_setup.certificates(settings.network.ca_certificates_path)


def _programs(settings: Settings) -> Finding:
    try:
        native_program("envd", settings.machine.architecture)
        return Finding("ok", "envd, blockd", str(native_program("blockd").parent))
    except HostError as error:
        return Finding("missing", "envd, blockd", str(error))


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _room_for_setup(settings: Settings) -> Iterator[Finding]:
    budgets = HostLoad(cgroups.own_memory_group()).memory_budgets()
    memory_mib = min(budget.free_bytes for budget in budgets) >> 20
    disk_mib = shutil.disk_usage(_nearest_existing(settings.deps_path)).free >> 20
    if memory_mib < _SETUP_MEMORY_MIB:
        text = f"setting up needs {_SETUP_MEMORY_MIB} MiB free, and there are {memory_mib}"
        yield Finding("missing", "memory", text)
    if disk_mib < _SETUP_DISK_MIB:
        text = f"setting up needs {_SETUP_DISK_MIB} MiB free, and {settings.deps_path} has"
        yield Finding("missing", "disk", f"{text} {disk_mib}; make room, or set AENV_HOME_PATH")


def _logins(settings: Settings) -> Finding:
    path = DockerConfig(settings.image.docker_config_path).path
    text = f"from {path}" if os.path.exists(path) else f"none, since there is no {path}"
    return Finding("ok", "registry logins", text)


def _images(settings: Settings) -> Iterator[Finding]:
    try:
        load_library()
    except HostError:
        text = f"no image can be converted without libext2fs; {probes.install_hint('e2fsprogs')}"
        yield Finding("warning", "images", text)
    dependencies = Dependencies(settings)
    if dependencies.are_present:
        kernel = settings.kernel.image_path or dependencies.kernel.release
        yield Finding("ok", "guest", f"kernel {kernel} and the base image, in {settings.deps_path}")
        return
    if not probes.find_program("apt-get"):
        yield Finding("missing", "guest", _NO_APT.format(settings.deps_path))
        return
    yield Finding("ok", "guest", "not fetched yet; `aenv setup` or `aenv serve` will")
    yield from _room_for_setup(settings)
    for name, package in tools.PACKAGES.items():
        if found := probes.find_program(name):
            yield Finding("ok", name, str(found))
        else:
            yield Finding("missing", name, probes.install_hint(package))
    if not tools.debian_keyring():
        yield Finding("missing", "Debian's keys", probes.install_hint("debian-archive-keyring"))


def _home(settings: Settings) -> Finding:
    home = settings.home_path
    existing = _nearest_existing(home)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding("missing", "home", f"cannot write to {existing}; set AENV_HOME_PATH")
    if kind := probes.network_file_system(existing):
        text = f"{home} is on {kind}: it is slow, and may not keep files sparse"
        return Finding("warning", "home", f"{text}; set AENV_HOME_PATH to a local disk")
    free = shutil.disk_usage(existing).free / 2**30
    if free < _MIN_FREE_GIB:
        text = f"{home} has only {free:.1f} GiB free; make room, or set AENV_HOME_PATH"
        return Finding("warning", "home", text)
    return Finding("ok", "home", f"{home}, {free:.0f} GiB free")


def _repository(settings: Settings) -> Finding:
    try:
        repository = Repository.of(settings)
        is_there = asyncio.run(repository.identities(create=False))
    except AenvError as error:
        return Finding("missing", "repository", str(error))
    state = "" if is_there else "; `aenv serve` will make it"
    return Finding("ok", "repository", f"{repository.objects}{state}")


def _host(settings: Settings) -> list[Finding]:
    return [
        _kernel(),
        _privileges(),
        *_without_root(settings),
        *_open_files(),
        _device("/dev/fuse", "fuse", "serves disks and memory"),
        _device("/dev/net/tun", "tun", "connects guests"),
        _pagemap(),
        *_jail(),
        *_options(settings),
        _programs(settings),
        *_images(settings),
        _logins(settings),
        _home(settings),
    ]


def report(config: Path | None) -> bool:
    """Print every finding, and return whether nothing is missing."""
    settings = settings_with_privileges(config)
    findings = [*_host(settings), *_vmm(settings), _repository(settings)]
    for finding in findings:
        print(f"{finding.level:8} {finding.subject:17} {finding.text}")
    return all(finding.level != "missing" for finding in findings)


def _require(findings: list[Finding]) -> None:
    for finding in findings:
        # The node announces emulation itself, once it knows what it runs on.
        if finding.level == "warning" and finding.subject != "accelerator":
            say(f"warning: {finding.subject}: {finding.text}")
    if missing := [finding for finding in findings if finding.level == "missing"]:
        lines = "".join(f"\n  {finding.subject}: {finding.text}" for finding in missing)
        raise HostError(f"this host cannot run sandboxes yet:{lines}")


def require_usable_host(settings: Settings) -> None:
    """Print the host's warnings, and raise if it lacks something."""
    _require(_host(settings))


def require_vmm(settings: Settings) -> None:
    """Do the same for the VMM. Call it after fetching dependencies, which may bring one."""
    _require(list(_vmm(settings)))
