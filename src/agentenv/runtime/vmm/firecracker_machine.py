"""Which Firecracker to run, and the requests that make its virtual hardware."""

import errno
import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from agentenv.config import DiskRateLimit, FirecrackerSettings, Settings
from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.confinement import BindMount
from agentenv.host.jail import runtime_of
from agentenv.host.seccomp import AT_LEAST, Rule
from agentenv.runtime.network.slot import CARDS
from agentenv.runtime.vmm import hardware
from agentenv.storage.snapshots.manifest import MachineSize, Platform

RELEASE = "v1.16.1"
# The SHA-256 of the release's archive for each architecture.
CHECKSUMS = {
    "x86_64": "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
    "aarch64": "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
}
MAX_VCPUS = 32

# Two versions of the virtual hardware, since a snapshot keeps its disks' engine.
_WITH_IO_URING, _WITHOUT_IO_URING = 1, 2
_DESCRIPTORS = 2048
# Firecracker grows its table of descriptors to its limit, which is the server's, by duplicating
# one to the end. That would take up to 8 MiB of the kernel's. It carries on if the call fails.
RULES = tuple(Rule(name, errno.EBADF, (1, AT_LEAST, _DESCRIPTORS, 0)) for name in ("dup2", "dup3"))
_MIN_VERSION = (1, 16)
_REFILLS_PER_SECOND = 10
# Where a load writes the guest's new generation ID and clock, on x86-64. Guests only read it.
OWN_MEMORY = range(0xA0000, 0xE0000)

# How a checkpoint finds changed memory. docs/mechanisms.md compares them.
Route = Literal["pagemap", "diff"]


class Request(NamedTuple):
    """A request to Firecracker's API."""

    method: str
    path: str
    body: dict[str, Any]


START = Request("PUT", "/actions", {"action_type": "InstanceStart"})
PAUSE = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})


def downloaded_binary(settings: Settings) -> Path:
    """Return where `aenv setup` puts Firecracker."""
    return settings.deps_path / f"firecracker-{RELEASE}-{settings.machine.architecture}"


class CpuTemplate(NamedTuple):
    """A CPU that Firecracker shows to guests in place of the host's."""

    name: str
    # Sent before a boot. A snapshot's state already has the result.
    request: Request

    @classmethod
    def of(cls, settings: FirecrackerSettings) -> Self:
        """Return the template that the settings name. A custom one is named by its content."""
        if name := settings.cpu_template:
            return cls(name, Request("PATCH", "/machine-config", {"cpu_template": name}))
        path = settings.cpu_template_path
        assert path
        try:
            body = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise HostError(f"cannot read firecracker.cpu_template_path {path}: {error}") from None
        if not isinstance(body, dict) or not any(body.values()):
            raise HostError(f"firecracker.cpu_template_path {path} has no modifiers in it")
        digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
        return cls(f"template {digest[:12]}", Request("PUT", "/cpu-config", body))


@dataclass(frozen=True)
class FirecrackerMachine:
    """A Firecracker binary, and the way that it is run."""

    binary: Path
    platform: Platform
    runtime: dict[str, BindMount]
    route: Route
    cpu_template: CpuTemplate | None = None

    @classmethod
    def probe(cls, settings: Settings, route: Route) -> Self:
        """Find the binary and check its version, or raise HostError. It blocks."""
        binary = settings.firecracker.binary_path or downloaded_binary(settings)
        if not binary.exists():
            raise HostError(
                f"{binary} is missing; run `aenv setup`, or set firecracker.binary_path"
            )
        found = re.search(r"Firecracker v((\d+)\.(\d+)\S*)", probes.output_of(binary, "--version"))
        if not found or (int(found[2]), int(found[3])) < _MIN_VERSION:
            has = f"is Firecracker {found[1]}" if found else "is not Firecracker"
            raise HostError(f"{binary} {has}; set firecracker.binary_path to 1.16 or later")
        platform = Platform(
            vmm="firecracker",
            version=found[1],
            hardware=_WITH_IO_URING if probes.jails_have_io_uring() else _WITHOUT_IO_URING,
            architecture=settings.machine.architecture,
            accelerator="kvm",
            cpu=hardware.host_cpu(),
            clock_khz=0,
        )
        runtime = runtime_of(binary) | hardware.devices("/dev/net/tun", "/dev/kvm")
        if platform.architecture == "aarch64":
            # It describes the host's caches and CPU to the guest.
            runtime["/sys/devices/system/cpu"] = BindMount(Path("/sys/devices/system/cpu"))
        return cls(binary, platform, runtime, route)

    def with_cpu_template(self, settings: FirecrackerSettings) -> Self:
        """Return this machine with the CPU template that the settings name.

        Firecracker refuses to boot with a built-in template that does not suit the host, so such a
        machine fails its self-test.
        """
        template = CpuTemplate.of(settings)
        platform = self.platform.model_copy(update={"cpu": hardware.common_cpu(template.name)})
        return replace(self, platform=platform, cpu_template=template)

    @property
    def uses_io_uring(self) -> bool:
        """Whether its disks use io_uring. Otherwise a slow read holds all of the VMM up."""
        return self.platform.hardware == _WITH_IO_URING

    def without_io_uring(self) -> Self:
        """Return this machine with the disks that a host without io_uring gives its guests."""
        platform = self.platform.model_copy(update={"hardware": _WITHOUT_IO_URING})
        return replace(self, platform=platform)

    def __str__(self) -> str:
        slower = ", with diff snapshots" if self.route == "diff" else ""
        slower += "" if self.uses_io_uring else ", without io_uring"
        cpu = hardware.shown_as(self.cpu_template.name if self.cpu_template else None)
        return f"Firecracker {self.platform.version}{slower}{cpu}"

    @property
    def supports_overlays(self) -> bool:
        """Whether a snapshot's pages may be written over the memory after the load.

        The memory is mapped only by the load, which must therefore read none of it. That is known
        of 1.16, for as long as no packet comes. On arm64, KVM reads the interrupt controller's
        tables.
        """
        is_known = self.platform.version.startswith("1.16.")
        return is_known and self.route == "pagemap" and self.platform.architecture == "x86_64"

    @property
    def has_own_filter(self) -> bool:
        """Whether the binary has a seccomp filter of its own.

        Only builds for musl have one, and only they need no shared library.
        """
        return not any(mount.path.name == "ld.so.cache" for mount in self.runtime.values())


def boot_requests(
    size: MachineSize, extra: str = "", *, track_dirty_pages: bool, io_uring: bool = True
) -> list[Request]:
    """Return the requests that configure a guest. `extra` goes on the kernel's command line."""
    machine = {"vcpu_count": size.vcpus, "mem_size_mib": size.memory_mib}
    source = {
        "kernel_image_path": hardware.KERNEL,
        "initrd_path": hardware.INITRAMFS,
        "boot_args": f"console=ttyS0 reboot=k {hardware.KERNEL_ARGUMENTS} {extra}",
    }
    balloon = {"amount_mib": 0, "deflate_on_oom": True, "free_page_reporting": True}
    requests = [
        Request("PUT", "/machine-config", machine | {"track_dirty_pages": track_dirty_pages}),
        Request("PUT", "/boot-source", source),
        Request("PUT", "/balloon", balloon),
    ]
    for name in (hardware.DISK, hardware.MODULES):
        drive = {
            "drive_id": name,
            "path_on_host": name,
            "io_engine": "Async" if io_uring else "Sync",
        }
        flags = {"is_root_device": False, "is_read_only": name == hardware.MODULES}
        requests.append(Request("PUT", f"/drives/{name}", drive | flags))
    for card in CARDS:
        names = {"iface_id": card.tap, "host_dev_name": card.tap}
        mac = {"guest_mac": card.guest_mac.hex(":")}
        requests.append(Request("PUT", f"/network-interfaces/{card.tap}", names | mac))
    return requests


def load_request(*, track_dirty_pages: bool) -> Request:
    """Return the request that loads a snapshot and leaves it stopped."""
    memory = {"backend_type": "File", "backend_path": hardware.MEMORY}
    body = {"snapshot_path": hardware.STATE, "mem_backend": memory, "resume_vm": False}
    return Request("PUT", "/snapshot/load", body | {"track_dirty_pages": track_dirty_pages})


def save_request(kind: Literal["Full", "Diff"], memory: str) -> Request:
    """Return the request that saves a snapshot, with its memory in the file `memory`."""
    body = {"snapshot_type": kind, "snapshot_path": hardware.STATE, "mem_file_path": memory}
    return Request("PUT", "/snapshot/create", body)


def limit_request(limit: DiskRateLimit) -> Request:
    """Return the request that sets the disk's rate limit.

    A bucket of size 0 is no limit, and removes the one that a snapshot was saved with.
    """

    def bucket(rate: int) -> dict[str, int]:
        size = -(-rate // _REFILLS_PER_SECOND)
        return {"size": size, "refill_time": 1000 * size // rate if rate else 0}

    limiter = {
        "bandwidth": bucket(limit.bytes_per_second),
        "ops": bucket(limit.operations_per_second),
    }
    body = {"drive_id": hardware.DISK, "rate_limiter": limiter}
    return Request("PATCH", f"/drives/{hardware.DISK}", body)
