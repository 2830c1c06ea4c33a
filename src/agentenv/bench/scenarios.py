"""What is measured. Each scenario runs the same way on either subject."""

import contextlib
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator

from agentenv.bench.subject import Subject
from agentenv.errors import HostError

GUEST_MIB = 1024
CHANGED_MEMORY_MIB = 512
CHANGED_DISK_MIB = 1024
FORKS = 16
GENERATIONS = 30

HEAVY_PAUSE = "pause after heavy changes"
READ_BACK = "that pause, resume and read back"
SECOND_SNAPSHOT = "second snapshot stores"

# Changes memory and disk, then checksums all that memory each time it is asked.
_WORKLOAD = """
import mmap, os, sys, zlib
memory_mib, disk_mib = map(int, sys.argv[1:])
block = os.urandom(1 << 20)
memory = mmap.mmap(-1, memory_mib << 20)
for _ in range(memory_mib):
    memory.write(block)
with open("changed", "wb") as file:
    for _ in range(disk_mib):
        file.write(block)
os.sync()
while True:
    open("ask").read()
    with open("answer", "w") as answer:
        print(zlib.crc32(memory), file=answer)
"""
_CHECKSUM = "echo >ask; cat answer"


class Samples(defaultdict[str, list[float]]):
    """Milliseconds by measure, or MiB for SECOND_SNAPSHOT."""

    def __init__(self) -> None:
        super().__init__(list)

    @contextlib.contextmanager
    def timing(self, measure: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self[measure].append((time.perf_counter() - began) * 1000)


def scaled(amount: int, scale: float, least: int = 2) -> int:
    return max(least, round(amount * scale))


async def idle_guest(subject: Subject, samples: Samples) -> None:
    with samples.timing("create"):
        guest = await subject.create()
    with samples.timing("first command"):
        await guest.run("true")
    await guest.run("true")
    with samples.timing("later command"):
        await guest.run("true")
    with samples.timing("pause"):
        await guest.pause()
    with samples.timing("resume"):
        await guest.resume()
    await guest.run("true")
    with samples.timing("snapshot"):
        await guest.snapshot()
    await guest.kill()


async def wide_fork(subject: Subject, samples: Samples, scale: float) -> None:
    guest, count = await subject.create(), scaled(FORKS, scale)
    await guest.run("echo parent >file")
    with samples.timing(f"fork {count}"):
        children = await guest.fork(count)
    for child in children:
        await child.run("grep parent file")
    for each in (*children, guest):
        await each.kill()


async def heavy_changes(subject: Subject, samples: Samples, scale: float) -> None:
    guest = await subject.create()
    sizes = f"{scaled(CHANGED_MEMORY_MIB, scale)} {scaled(CHANGED_DISK_MIB, scale)}"
    await guest.run(f"mkfifo ask answer; python3 -c {shlex.quote(_WORKLOAD)} {sizes} & true")
    before = await guest.run(_CHECKSUM)
    with samples.timing(READ_BACK):
        with samples.timing(HEAVY_PAUSE):
            await guest.pause()
        await guest.resume()
        after = await guest.run(_CHECKSUM)
    if after != before:
        raise HostError("the guest's memory changed across a pause")
    await guest.snapshot()
    await guest.snapshot_bytes()
    await guest.run("head -c 1M /dev/urandom >small; sync")
    await guest.snapshot()
    samples[SECOND_SNAPSHOT].append(await guest.snapshot_bytes() / 2**20)
    await guest.kill()


async def repeated_forks(subject: Subject, samples: Samples, scale: float, *, chain: bool) -> None:
    """Of one parent, or each time of the latest child."""
    guest, count = await subject.create(), scaled(GENERATIONS, scale)
    series = "fork in a chain" if chain else "fork of one parent"
    for number in range(count):
        await guest.run(f"head -c 1M /dev/urandom >{number}; sync")
        place = {0: "first", count - 1: "last"}.get(number)
        with samples.timing(f"{place} {series}") if place else contextlib.nullcontext():
            (child,) = await guest.fork(1)
        await child.run(f"test -s 0 && test -s {number}")
        if chain:
            guest, child = child, guest
        await child.kill()
    await guest.kill()
