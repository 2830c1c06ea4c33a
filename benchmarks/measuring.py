"""What these benchmarks share. They run on the tests' harness, through `scripts/benchmark`."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness.server import Server


@contextlib.contextmanager
def scratch():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="aenv-benchmark-") as directory:
        yield Path(directory)


def serving(home, **variables):
    return contextlib.closing(Server(home, **variables).start())


def seconds_of(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def medians(rounds, **works):
    """In turns, so that a change in the host's load touches all alike."""
    samples = [{name: seconds_of(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in samples) for name in works}


def target(name, value, goal, is_met):
    print(f"{name:52} {value:8.2f}   {goal:14} {'met' if is_met else 'MISSED'}", flush=True)
