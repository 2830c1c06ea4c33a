"""Facts about this host, and the programs that are installed on it."""

import contextlib
import os
import platform
import re
import resource
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from agentenv.errors import HostError

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CAP_NET_ADMIN, _CAP_SYS_PTRACE, _CAP_SYS_ADMIN = 12, 19, 21
_EVERY_UID = 2**32 - 1
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|afs")


@dataclass(frozen=True)
class Architecture:
    """Debian's names for one architecture and for its QEMU."""

    debian_name: str
    qemu_package: str


ARCHITECTURES = {
    "x86_64": Architecture("amd64", "qemu-system-x86"),
    "aarch64": Architecture("arm64", "qemu-system-arm"),
}


def native_program(name: Literal["envd", "blockd"], architecture: str = platform.machine()) -> Path:
    """Return the path of envd or blockd, or raise HostError if it was not built."""
    path = Path(__file__).parents[1] / "bin" / f"{name}-{architecture}"
    if not path.exists():
        raise HostError(
            f"{path} is missing; install the package again, with"
            f" AENV_BUILD_ARCHITECTURES={architecture}"
        )
    return path


def search_path() -> str:
    """Return PATH with the sbin directories, which an ordinary user's lacks."""
    return f"{os.environ.get('PATH', _SYSTEM_PATH)}:{_SYSTEM_PATH}"


def find_program(name: str) -> Path | None:
    """Return the path of a program, or None if it is missing."""
    found = shutil.which(name, path=search_path())
    return Path(found) if found else None


def loader_variables() -> dict[str, str]:
    """Return the variables by which a program that a user has unpacked finds its libraries.

    A server that runs as root passes on none.
    """
    places = list(filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    return {"LD_LIBRARY_PATH": ":".join(places)} if places and is_rootless() else {}


def install_hint(package: str) -> str:
    """Say how this user can get a Debian package."""
    if not find_program("apt-get"):
        return f"install what Debian calls {package}"
    if is_rootless():
        return f"unpack the package {package}, as docs/without-root.md shows"
    return f"run: apt-get install {package}"


def output_of(program: Path, *arguments: str) -> str:
    """Run a program and return its standard output, whatever its status. It blocks."""
    try:
        done = subprocess.run(
            [program, *arguments], capture_output=True, timeout=60, env=loader_variables()
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"cannot run {program}: {error}") from error
    if b"error while loading shared libraries" in done.stderr:
        message = done.stderr.decode(errors="replace").strip()
        raise HostError(f"{message}; install that library, or add its place to LD_LIBRARY_PATH")
    return done.stdout.decode(errors="replace")


def _field(path: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:[ \t]*(.*)$", Path(path).read_text(), re.MULTILINE | re.I)
    return found[1] if found else ""


@cache
def cpu_field(name: str) -> str:
    """Return a field of /proc/cpuinfo, or "" if there is none."""
    return _field("/proc/cpuinfo", name)


def cpu_name() -> str:
    """Return the name of the CPU's model."""
    arm = f"{cpu_field('CPU implementer')} {cpu_field('CPU part')}"
    return cpu_field("model name") or arm


def cpu_features() -> list[str]:
    """Return the CPU's feature flags."""
    return (cpu_field("flags") or cpu_field("features")).split()


def cpu_can_virtualize() -> bool:
    """Tell whether the CPU has the extensions that KVM needs.

    Some cloud hosts lack them, and yet have a /dev/kvm that boots no ordinary kernel.
    """
    return platform.machine() != "x86_64" or not {"vmx", "svm"}.isdisjoint(cpu_features())


def clock_khz() -> int:
    """Return the time stamp counter's rate from BogoMIPS, which does not follow the load."""
    return round(float(cpu_field("bogomips") or 0) * 500)


def memory_mib() -> int:
    """Return the size of the host's memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def available_bytes() -> int:
    """Return how much memory the host can give without swapping."""
    with open("/proc/meminfo", "rb", 0) as file:
        return int(file.read(256).partition(b"MemAvailable:")[2].split()[0]) << 10


def kernel_version() -> tuple[int, ...]:
    """Return the kernel's major and minor version."""
    return tuple(int(part) for part in re.findall(r"\d+", platform.release())[:2])


def is_privileged() -> bool:
    """Tell whether this process has the capabilities that a node needs, in its user namespace."""
    held = int(_field("/proc/self/status", "CapEff"), 16)
    return all(held >> bit & 1 for bit in (_CAP_NET_ADMIN, _CAP_SYS_PTRACE, _CAP_SYS_ADMIN))


@cache
def uid_count() -> int:
    """Return how many users exist in this process's user namespace."""
    with contextlib.suppress(FileNotFoundError):
        return sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3]))
    return _EVERY_UID


@cache
def is_rootless() -> bool:
    """Tell whether this process has no power over the host, whatever it has in a namespace."""
    return uid_count() < _EVERY_UID or not is_privileged()


def sysctl(name: str) -> str | None:
    """Return a kernel setting, or None if it cannot be read."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    return None


def jails_have_io_uring() -> bool:
    """Tell whether any number of programs without privileges can use io_uring."""
    # From Linux 6.14, the rings of one uid's programs share one small limit on locked memory.
    is_limited = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY
    if is_rootless() and is_limited and kernel_version() >= (6, 14):
        return False
    # From Linux 6.6, every kernel that has io_uring has this setting.
    setting = sysctl("kernel.io_uring_disabled")
    return setting == "0" or (setting is None and kernel_version() < (6, 6))


def network_file_system(path: Path) -> str | None:
    """Return the type of the file system at `path`, if other hosts may have mounted it too."""
    device = os.stat(path).st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            kind = line.partition(" - ")[2].split()[0]
            return kind if _NETWORK_FILE_SYSTEMS.fullmatch(kind) else None
    return None


@cache
def boot_id() -> str:
    """Return an ID that changes whenever the host boots."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
