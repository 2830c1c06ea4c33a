"""How much memory, CPU and disk this host has left."""

import contextlib
import functools
import itertools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentenv.host import probes

# By cgroup version: the limit, the usage, and in memory.stat the cache that can be dropped.
_FILES = (
    ("memory.max", "memory.current", b""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", b"total_"),
)
_MAX_STAT_BYTES = 16384


@dataclass(frozen=True)
class MemoryBudget:
    """A limit on memory, and how much is free under it."""

    total_bytes: int
    free_bytes: int


class DiskSpace(NamedTuple):
    """A file system's size, and how much of it is free."""

    total_bytes: int
    free_bytes: int


def _read(path: str, limit: int = 256) -> bytes:
    with open(path, "rb", 0) as file:
        return file.read(limit)


@functools.cache
def _limit_files(cgroup: Path) -> list[tuple[str, str, str, bytes]]:
    """List the paths of `_FILES` in each cgroup from this one up. Only one version's exist."""
    groups = itertools.takewhile(
        lambda group: (group / "cgroup.procs").exists(), (cgroup, *cgroup.parents)
    )
    return [
        (f"{group}/{limit}", f"{group}/{usage}", f"{group}/memory.stat", prefix)
        for group in groups
        for limit, usage, prefix in _FILES
    ]


def memory_budgets(cgroup: Path | None) -> list[MemoryBudget]:
    """Return the host's budget, and that of each limit from this cgroup up, as in a container."""
    budgets = [MemoryBudget(probes.memory_mib() << 20, probes.available_bytes())]
    for limit_file, usage_file, stat_file, prefix in _limit_files(cgroup) if cgroup else ():
        # The word "max" is no limit.
        with contextlib.suppress(OSError, ValueError):
            limit = int(_read(limit_file))
            if limit < budgets[0].total_bytes:
                stat = _read(stat_file, _MAX_STAT_BYTES)
                cached = re.findall(rb"(?m)^%b(?:in)?active_file (\d+)" % prefix, stat)
                used = int(_read(usage_file)) - sum(map(int, cached))
                budgets.append(MemoryBudget(limit, limit - used))
    return budgets


def memory_stall_percent() -> float:
    """Return the share of the last ten seconds in which all work waited for memory, or 0."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"full avg10=([\d.]+)", _read("/proc/pressure/memory")):
            return float(found[1])
    return 0


def runnable_per_cpu() -> float:
    """Return how many other threads run or wait to run at this instant, for each CPU."""
    runnable = int(_read("/proc/loadavg").split()[3].partition(b"/")[0])
    return (runnable - 1) / (os.cpu_count() or 1)


# Where a thread sleeps while FUSE, or the page cache behind a mapping, has not answered.
_IO_WAIT_CHANNELS = (
    b"request_wait_answer",
    b"fuse_",
    b"folio_wait",
    b"wait_on_page",
    b"io_schedule",
    b"blk_",
)


class ThreadStats(NamedTuple):
    """What the scheduler knows of one thread."""

    # The total time that it ran, and that it was ready to run but had no CPU.
    run_seconds: float
    delay_seconds: float
    # How often it has been given a CPU.
    turns: int
    is_in_io: bool
    is_stopped: bool


def threads_of(pid: int) -> dict[int, ThreadStats]:
    """Read the statistics of a process's threads, by thread ID. It blocks.

    Threads that have ended are left out, and all are if the kernel keeps no such counts.
    """
    found = {}
    tasks = f"/proc/{pid}/task"
    with contextlib.suppress(OSError):
        for tid in os.listdir(tasks):
            with contextlib.suppress(OSError, ValueError):
                run, delay, turns = map(int, _read(f"{tasks}/{tid}/schedstat").split())
                place = _read(f"{tasks}/{tid}/wchan")
                is_in_io = any(name in place for name in _IO_WAIT_CHANNELS)
                is_stopped = b"signal_stop" in place
                found[int(tid)] = ThreadStats(run / 1e9, delay / 1e9, turns, is_in_io, is_stopped)
    return found


class HostLoad:
    """The readings by which sandboxes are admitted, as one object that tests can replace."""

    def __init__(self, memory_cgroup: Path | None) -> None:
        self._memory_cgroup = memory_cgroup

    def memory_budgets(self) -> list[MemoryBudget]:
        """Return the host's memory, and the memory under each cgroup limit above the VMMs."""
        return memory_budgets(self._memory_cgroup)

    def memory_stall_percent(self) -> float:
        """Return the share of the last ten seconds in which all work waited for memory."""
        return memory_stall_percent()

    def runnable_per_cpu(self) -> float:
        """Return how many threads run or wait for a CPU, for each CPU."""
        return runnable_per_cpu()

    def threads_of(self, pid: int) -> dict[int, ThreadStats]:
        """Return the statistics of a VMM's threads. It blocks."""
        return threads_of(pid)

    def disk_space(self, directory: Path) -> DiskSpace:
        """Return the size of the file system that a directory is on, and its free room."""
        usage = shutil.disk_usage(directory)
        return DiskSpace(usage.total, usage.free)
