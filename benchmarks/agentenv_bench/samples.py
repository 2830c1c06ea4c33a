"""The measures' names, and the tools with which every benchmark takes its samples."""

import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

CREATE_AND_COMMAND = "create and first command"
LATER_COMMAND = "later command"
HEAVY_PAUSE = "pause after heavy changes"
HEAVY_SNAPSHOT = "snapshot after heavy changes"
READ_BACK = "that pause, resume and read back"
SECOND_SNAPSHOT = "second snapshot stores"
LOOP, FIRST_STEPS, LAST_STEPS = "loop of snapshots", "its first steps", "its last steps"
BURST = "burst of creates, each with a command"
DISK = ("sequential write", "sequential read", "random write", "random read")
IDLE_MEMORY, IDLE_CPU = "memory of an idle sandbox", "CPU of an idle sandbox"
USED_MEMORY = "the same, after a command"
RESUMED_MEMORY = "the same, after a pause, a resume and a command"
HIBERNATING_MEMORY = "the same, hibernating"
OVERCOMMIT, PEAK_OVERCOMMIT = "overcommit afterwards", "overcommit at the peak"
REWIND, RESUME_BESIDE = "rewind", "resume, in turn with it"
LISTING, PYTHON = "aenv ls", "Python with json and http.client"
FORK_SERIES = ("fork of one parent", "fork in a chain")
CATALOG = ("list", "info", "create")

# The others are in milliseconds.
UNITS = {
    **dict.fromkeys((IDLE_MEMORY, USED_MEMORY, RESUMED_MEMORY, HIBERNATING_MEMORY), "MiB"),
    SECOND_SNAPSHOT: "MiB",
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


def scaled(amount: int, scale: float) -> int:
    """Shrink a workload's size by --scale, but not below 2."""
    return max(2, round(amount * scale))
