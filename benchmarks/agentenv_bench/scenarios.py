"""The scenarios that run alike on every subject: our server, the stock VMM and the floor."""

import contextlib
import shlex
from collections.abc import Sequence
from typing import Protocol, Self

from agentenv.errors import HostError
from agentenv.tasks import gather_all
from agentenv_bench import samples as names
from agentenv_bench.samples import Samples, scaled

# Between two steps, so that the one does not run into the other.
QUIET_SECONDS = 0.2
GUEST_MIB = 1024
CHANGED_MEMORY_MIB = 512
CHANGED_DISK_MIB = 1024
FORKS = 16
GENERATIONS = 30
STEPS, STEP_MIB = 100, 5
DISK_MIB, RANDOM_BLOCKS = 512, 5000

# Changes memory and disk when it is told to, and checksums all that memory each time it is asked.
_WORKLOAD = """
import mmap, os, sys, zlib
memory_mib, disk_mib = map(int, sys.argv[1:])
memory = mmap.mmap(-1, memory_mib << 20)
while True:
    if "change" in open("ask").read():
        block = os.urandom(1 << 20)
        memory.seek(0)
        for _ in range(memory_mib):
            memory.write(block)
        with open("changed", "wb") as file:
            for _ in range(disk_mib):
                file.write(block)
        os.sync()
    with open("answer", "w") as answer:
        print(zlib.crc32(memory), file=answer)
"""
_CHANGE, _CHECKSUM = "echo change >ask; cat answer", "echo >ask; cat answer"
# Past the guest's cache. It prints MiB/s for each of `names.DISK`.
_DISK_WORKLOAD = """
import mmap, os, random, sys, time
size, blocks = int(sys.argv[1]) << 20, int(sys.argv[2])
fd, large = os.open("disk", os.O_RDWR | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 1 << 20)
large.write(os.urandom(1 << 20))
scattered = [random.randrange(size >> 12) << 12 for _ in range(blocks)]
for buffer, offsets in (large, range(0, size, 1 << 20)), (memoryview(large)[:4096], scattered):
    for call in os.pwritev, os.preadv:
        began = time.monotonic()
        for offset in offsets:
            call(fd, [buffer], offset)
        print(len(offsets) * len(buffer) / 2**20 / (time.monotonic() - began))
"""


class Guest(Protocol):
    """A VM of any subject."""

    async def run(self, command: str) -> str:
        """Run a command in a login shell, as the SDKs do. Return its output, or raise."""

    async def pause(self) -> None:
        """Save the guest and stop it."""

    async def resume(self) -> None:
        """Run a paused guest again."""

    async def snapshot(self) -> None:
        """Save the guest, which runs on."""

    async def make_durable(self) -> None:
        """Wait until the latest pause or snapshot would survive a crash of the host."""

    async def snapshot_bytes(self) -> int:
        """Return what the latest snapshot added to the store."""

    async def fork(self, count: int) -> Sequence[Self]:
        """Start copies of the guest."""

    async def kill(self) -> None:
        """End the guest, and delete its snapshots."""


class Subject(Protocol):
    """What a scenario drives."""

    async def create(self) -> Guest:
        """Start a guest from the template."""

    async def settle(self) -> None:
        """Wait for the work that is done between requests."""


async def start_and_resume(subject: Subject, samples: Samples) -> Guest:
    """Time a create, commands, a pause and a resume, and return the guest."""
    await subject.settle()
    with samples.timing(names.CREATE_AND_COMMAND):
        with samples.timing("create"):
            guest = await subject.create()
        with samples.timing("first command"):
            await guest.run("true")
    await subject.settle()
    await guest.run("true")
    with samples.timing(names.LATER_COMMAND):
        await guest.run("true")
    with samples.timing("pause, until durable"):
        with samples.timing("pause"):
            await guest.pause()
        await guest.make_durable()
    await subject.settle()
    with samples.timing("resume and first command"):
        with samples.timing("resume"):
            await guest.resume()
        await guest.run("true")
    return guest


async def idle_guest(subject: Subject, samples: Samples) -> None:
    """Time the whole life of a guest that does nothing."""
    guest = await start_and_resume(subject, samples)
    await subject.settle()
    with samples.timing("snapshot, until durable"):
        with samples.timing("snapshot"):
            await guest.snapshot()
        await guest.make_durable()
    with samples.timing("snapshot and next command"):
        await guest.snapshot()
        await guest.run("true")
    await guest.kill()


async def wide_fork(
    subject: Subject, samples: Samples, scale: float, *, inherits: bool = True
) -> None:
    """Time a fork of many. The floor's children start from the template, and inherit nothing."""
    guest = await subject.create()
    count = scaled(FORKS, scale)
    await guest.run("echo parent >file")
    await subject.settle()
    with samples.timing(f"fork {count} and a command in each"):
        with samples.timing(f"fork {count}"):
            children = await guest.fork(count)
        await gather_all(*(child.run("true") for child in children))
    if inherits:
        for child in children:
            await child.run("grep parent file")
    for member in (*children, guest):
        await member.kill()


async def heavy_changes(subject: Subject, samples: Samples, scale: float) -> None:
    """Time a pause and a snapshot of a guest that has changed much memory and disk."""
    guest = await subject.create()
    sizes = f"{scaled(CHANGED_MEMORY_MIB, scale)} {scaled(CHANGED_DISK_MIB, scale)}"
    await guest.run(f"mkfifo ask answer; python3 -c {shlex.quote(_WORKLOAD)} {sizes} & true")
    before = await guest.run(_CHANGE)
    await subject.settle()
    with samples.timing(names.READ_BACK):
        with samples.timing(names.HEAVY_PAUSE):
            await guest.pause()
        await guest.resume()
        after = await guest.run(_CHECKSUM)
    if after != before:
        raise HostError("the guest's memory changed across a pause")
    await guest.snapshot()
    await guest.make_durable()

    await guest.run(_CHANGE)
    with samples.timing("that snapshot, until durable"):
        with samples.timing("that snapshot and next command"):
            with samples.timing(names.HEAVY_SNAPSHOT):
                await guest.snapshot()
            await guest.run("true")
        await guest.make_durable()
    await guest.run("head -c 1M /dev/urandom >small; sync")
    await guest.snapshot()
    samples[names.SECOND_SNAPSHOT].append(await guest.snapshot_bytes() / 2**20)
    await guest.kill()


async def snapshot_loop(subject: Subject, samples: Samples, scale: float) -> None:
    """Time a loop of snapshots, and its first and last tenths: one step alone is mostly noise."""
    guest = await subject.create()
    count = scaled(STEPS, scale)
    steps = Samples()
    for _ in range(3):
        await guest.run(f"yes | head -c {STEP_MIB}M >/dev/shm/changed")
    await subject.settle()
    with samples.timing(names.LOOP):
        for number in range(count):
            with steps.timing("step"):
                await guest.run(f"yes {number} | head -c {STEP_MIB}M >/dev/shm/changed")
                with samples.timing("a snapshot in that loop"):
                    await guest.snapshot()
                await guest.run("true")
    ends = max(1, count // 10)
    samples[names.FIRST_STEPS] += steps["step"][:ends]
    samples[names.LAST_STEPS] += steps["step"][-ends:]
    await guest.kill()


async def disk(subject: Subject, samples: Samples, scale: float) -> None:
    """Measure the guest's disk, past its cache."""
    guest = await subject.create()
    sizes = f"{scaled(DISK_MIB, scale)} {scaled(RANDOM_BLOCKS, scale)}"
    await subject.settle()
    rates = await guest.run(f"python3 -c {shlex.quote(_DISK_WORKLOAD)} {sizes}")
    for name, rate in zip(names.DISK, rates.split(), strict=True):
        samples[name].append(float(rate))
    await guest.kill()


async def repeated_forks(subject: Subject, samples: Samples, scale: float, *, chain: bool) -> None:
    """Time the first and last of many forks: of one parent, or each of the latest child."""
    guest = await subject.create()
    count = scaled(GENERATIONS, scale)
    series = "fork in a chain" if chain else "fork of one parent"
    # So that the pools serve the first as they do the last.
    await (await guest.fork(1))[0].kill()
    for number in range(count):
        await guest.run(f"head -c 1M /dev/urandom >{number}; sync")
        if place := {0: "first", count - 1: "last"}.get(number):
            await subject.settle()
        with samples.timing(f"{place} {series}") if place else contextlib.nullcontext():
            (child,) = await guest.fork(1)
        await child.run(f"test -s 0 && test -s {number}")
        if chain:
            guest, child = child, guest
        await child.kill()
    await guest.kill()
