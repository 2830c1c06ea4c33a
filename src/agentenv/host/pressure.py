"""How much room this host has left. Every function reads small files of the kernel's."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentenv.host import probes

# By cgroup version: the limit, the usage, and in memory.stat the cache that can be dropped.
_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class MemoryBudget:
    total_bytes: int
    free_bytes: int


def _limited(cgroup: Path, most: int) -> Iterator[MemoryBudget]:
    for limit_file, usage_file, prefix in _FILES:
        # The word "max" is no limit.
        with contextlib.suppress(OSError, ValueError):
            if (limit := int((cgroup / limit_file).read_text())) < most:
                stat = (cgroup / "memory.stat").read_text()
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.MULTILINE)
                used = int((cgroup / usage_file).read_text()) - sum(map(int, cached))
                yield MemoryBudget(limit, limit - used)


def memory_budgets(cgroup: Path | None) -> list[MemoryBudget]:
    """The host's, and that under each limit from this cgroup up, as in a container."""
    rooms = [MemoryBudget(probes.memory_mib() << 20, probes.available_bytes())]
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


# Where a thread sleeps while FUSE, or the page cache behind a mapping, has not answered.
_IO = (b"request_wait_answer", b"fuse_", b"folio_wait", b"wait_on_page", b"io_schedule", b"blk_")


class ThreadStats(NamedTuple):
    # In all, ready to run but without a CPU.
    delay_seconds: float
    # How often it has been given one.
    turns: int
    is_in_io: bool
    is_stopped: bool


def _read(path: str) -> bytes:
    with open(path, "rb", 0) as file:
        return file.read(256)


def threads_of(pid: int) -> dict[int, ThreadStats]:
    """Blocks. Leaves out those that have ended, and all if the kernel keeps no such counts."""
    found = {}
    with contextlib.suppress(OSError):
        for tid in os.listdir(tasks := f"/proc/{pid}/task"):
            with contextlib.suppress(OSError, ValueError):
                _, delay, turns = map(int, _read(f"{tasks}/{tid}/schedstat").split())
                place = _read(f"{tasks}/{tid}/wchan")
                is_in_io = any(each in place for each in _IO)
                found[int(tid)] = ThreadStats(delay / 1e9, turns, is_in_io, b"signal_stop" in place)
    return found
