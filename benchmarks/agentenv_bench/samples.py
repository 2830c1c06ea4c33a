"""The measures' names, and the tools with which every benchmark takes its samples."""

import contextlib
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

WARM_COMMAND, WARM_GROUP = "warm command", "a warm command in each"
CREATE_AND_COMMAND = "create and command"
RESUME_AND_COMMAND = "pause, resume and command"
SNAPSHOT_AND_COMMAND = "snapshot and command"
FROM_SNAPSHOT = "create from a snapshot"
FIRST_REWIND, REWIND = "first rewind", "rewind"
FIRST_FORK, FORK = "first fork", "fork"
TESTS, GRADE, LARGE_GRADE = "the tests alone", "grade", "grade, with many more files in the image"
EMPTY_COMMAND, RECORDING = "empty command", "recording a command"
ROLLOUTS = "rollouts"
SERVER_CPU = "server's CPU for a create, a command and a kill"
HEAVY_DURABLE = "that snapshot, until durable"
HEAVY_PAUSE = "pause after heavy changes"
HEAVY_SNAPSHOT = "snapshot after heavy changes"
READ_BACK = "that pause, resume and read back"
SECOND_SNAPSHOT = "second snapshot stores"
LOOP, FIRST_STEPS, LAST_STEPS = "loop of snapshots", "its first steps", "its last steps"
BURST = "burst of creates, each with a command"
DISK = ("sequential write", "sequential read", "random write", "random read")
IDLE_MEMORY, IDLE_CPU = "memory of an idle sandbox", "CPU of an idle sandbox"
USED_MEMORY = "the same, after a command"
RESTED_MEMORY = "the same, once it has been idle"
PROCESS_MEMORY = "the same, as its share of all the server's processes"
RESUMED_MEMORY = "the same, after a pause, a resume and a command"
HIBERNATING_MEMORY = "the same, hibernating"
OVERCOMMIT, PEAK_OVERCOMMIT = "overcommit afterwards", "overcommit at the peak"
LISTING, PYTHON = "aenv ls", "Python with json and http.client"
FORK_SERIES = ("fork of one parent", "fork in a chain")
CATALOG = ("list", "info", "create")

# The others are in milliseconds.
UNITS = {
    **dict.fromkeys((IDLE_MEMORY, USED_MEMORY, RESUMED_MEMORY, HIBERNATING_MEMORY), "MiB"),
    **dict.fromkeys((SECOND_SNAPSHOT, RESTED_MEMORY, PROCESS_MEMORY), "MiB"),
    ROLLOUTS: "for each CPU-hour",
    **dict.fromkeys((OVERCOMMIT, PEAK_OVERCOMMIT), "times"),
    **dict.fromkeys(DISK, "MiB/s"),
    IDLE_CPU: "‰ of a core",
}


class Samples(defaultdict[str, list[float]]):
    """The values of each measure, by its name."""

    def __init__(self) -> None:
        super().__init__(list)

    @contextlib.contextmanager
    def timing(self, measure: str) -> Iterator[None]:
        """Add the block's duration, in milliseconds."""
        began = time.perf_counter()
        yield
        self[measure].append((time.perf_counter() - began) * 1000)

    def medians(self) -> dict[str, float]:
        """Return each measure's median."""
        return {name: statistics.median(values) for name, values in self.items()}


def medians_in_turns(rounds: int, **steps: Callable[[], object]) -> dict[str, float]:
    """Time the steps in turns, so that a change in the host's load touches all alike."""
    samples = Samples()
    for _ in range(rounds):
        for name, step in steps.items():
            with samples.timing(name):
                step()
    return samples.medians()


@contextlib.contextmanager
def scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Make a directory for one run, and remove it afterwards."""
    if parent:
        parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as directory:
        yield Path(directory)


def busy_seconds() -> float:
    """Return the CPU time that the whole host has used."""
    ticks = list(map(int, Path("/proc/stat").read_text().split()[1:8]))
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK")


def scaled(amount: int, scale: float) -> int:
    """Shrink a workload's size by --scale, but not below 2."""
    return max(2, round(amount * scale))
