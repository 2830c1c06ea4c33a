"""How much room this host has left. Every function reads small files of the kernel's."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agentenv.host import probes

# By cgroup version: the limit, the usage, and in memory.stat the cache that can be dropped.
_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class Room:
    total_bytes: int
    free_bytes: int


def _limited(cgroup: Path, most: int) -> Iterator[Room]:
    for limit_file, usage_file, prefix in _FILES:
        # The word "max" is no limit.
        with contextlib.suppress(OSError, ValueError):
            if (limit := int((cgroup / limit_file).read_text())) < most:
                stat = (cgroup / "memory.stat").read_text()
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.MULTILINE)
                used = int((cgroup / usage_file).read_text()) - sum(map(int, cached))
                yield Room(limit, limit - used)


def memory_rooms(cgroup: Path | None) -> list[Room]:
    """The host's, and that under each limit from this cgroup up, as in a container."""
    rooms = [Room(probes.memory_mib() << 20, probes.available_bytes())]
    for each in (cgroup, *cgroup.parents) if cgroup else ():
        if not (each / "cgroup.procs").exists():
            break
        rooms += _limited(each, rooms[0].total_bytes)
    return rooms


def memory_stall_percent() -> float:
    """Of the last ten seconds, how long all work waited for memory. 0 where it is not counted."""
    with contextlib.suppress(OSError):
        if found := re.search(r"full avg10=([\d.]+)", Path("/proc/pressure/memory").read_text()):
            return float(found[1])
    return 0


def runnable_per_cpu() -> float:
    """Threads that run or wait for a CPU at this instant, the caller aside."""
    with open("/proc/loadavg", "rb", 0) as file:
        return (int(file.read().split()[3].partition(b"/")[0]) - 1) / (os.cpu_count() or 1)
