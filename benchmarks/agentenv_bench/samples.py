"""The measures' names, and their samples."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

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
OVERCOMMIT, LEAST_OVERCOMMIT = "overcommit afterwards", "overcommit at the peak"
REWIND, RESUME_BESIDE = "rewind", "resume, in turn with it"
LISTING, PYTHON = "aenv ls", "Python with json and http.client"
CATALOG = ("list", "info", "create")

# The others are in milliseconds.
UNITS = {
    **dict.fromkeys((IDLE_MEMORY, USED_MEMORY, RESUMED_MEMORY, HIBERNATING_MEMORY), "MiB"),
    SECOND_SNAPSHOT: "MiB",
    **dict.fromkeys((OVERCOMMIT, LEAST_OVERCOMMIT), "times"),
    **dict.fromkeys(DISK, "MiB/s"),
    IDLE_CPU: "‰ of a core",
}


class Samples(defaultdict[str, list[float]]):
    def __init__(self) -> None:
        super().__init__(list)

    @contextlib.contextmanager
    def timing(self, measure: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self[measure].append((time.perf_counter() - began) * 1000)


def scaled(amount: int, scale: float, least: int = 2) -> int:
    return max(least, round(amount * scale))
