"""Facts about this host."""

import os
import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from agentenv.errors import HostError

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CAP_NET_ADMIN, _CAP_SYS_PTRACE, _CAP_SYS_ADMIN = 12, 19, 21


def search_path() -> str:
    """An ordinary user's PATH lacks the sbin directories."""
    return f"{os.environ.get('PATH', _SYSTEM_PATH)}:{_SYSTEM_PATH}"


def find_program(name: str) -> Path | None:
    found = shutil.which(name, path=search_path())
    return Path(found) if found else None


def output_of(program: Path, *arguments: str) -> str:
    try:
        done = subprocess.run([program, *arguments], capture_output=True, timeout=60, env={})
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"cannot run {program}: {error}") from error
    return done.stdout.decode(errors="replace")


def _field(path: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:[ \t]*(.*)$", Path(path).read_text(), re.MULTILINE | re.I)
    return found[1] if found else ""


@cache
def cpu_field(name: str) -> str:
    return _field("/proc/cpuinfo", name)


def cpu_name() -> str:
    arm = f"{cpu_field('CPU implementer')} {cpu_field('CPU part')}"
    return cpu_field("model name") or arm


def cpu_features() -> list[str]:
    return (cpu_field("flags") or cpu_field("features")).split()


def cpu_can_virtualize() -> bool:
    """Some cloud hosts have a /dev/kvm that boots no ordinary kernel; their CPUs lack these."""
    return platform.machine() != "x86_64" or not {"vmx", "svm"}.isdisjoint(cpu_features())


def clock_khz() -> int:
    """The time stamp counter's rate. Unlike "cpu MHz", BogoMIPS does not follow the load."""
    return round(float(cpu_field("bogomips") or 0) * 500)


def memory_mib() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def available_bytes() -> int:
    return int(_field("/proc/meminfo", "MemAvailable").split()[0]) << 10


def kernel_version() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", platform.release())[:2])


def is_privileged() -> bool:
    held = int(_field("/proc/self/status", "CapEff"), 16)
    return all(held >> bit & 1 for bit in (_CAP_NET_ADMIN, _CAP_SYS_PTRACE, _CAP_SYS_ADMIN))


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
