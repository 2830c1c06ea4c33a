"""The scenarios that run alike on every subject: our server, the stock VMM and the floor."""

import asyncio
import contextlib
import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, Self, TypeVar

from agentenv.errors import HostError
from agentenv.tasks import gather_all
from agentenv_bench import samples as names
from agentenv_bench import task
from agentenv_bench.samples import Samples, busy_seconds, scaled
from agentenv_bench.task import COMMAND, DIRECTORY

# Between two steps, so that the one does not run into the other.
QUIET_SECONDS = 0.2
GUEST_MIB = 1024
CHANGED_MEMORY_MIB = 512
CHANGED_DISK_MIB = 1024
FORKS = 16
# The rollouts of one task, and how long the policy thinks between two steps.
GROUP, THINKING_SECONDS = 8, 1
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


class Worker(Protocol):
    """A VM or a container of any subject, as a rollout uses it."""

    async def run(self, command: str) -> str:
        """Run a command in a login shell, as the SDKs do. Return its output, or raise."""

    async def pause(self) -> None:
        """Save the guest and stop it."""

    async def resume(self) -> None:
        """Run a paused guest again."""

    async def make_durable(self) -> None:
        """Wait until the latest pause or snapshot would survive a crash of the host."""

    async def fork(self, count: int) -> Sequence[Self]:
        """Start copies of the guest."""

    async def kill(self) -> None:
        """End the guest, and delete its snapshots."""


class Guest(Worker, Protocol):
    """A VM of any subject."""

    async def snapshot(self) -> None:
        """Save the guest, which runs on."""

    async def snapshot_bytes(self) -> int:
        """Return what the latest snapshot added to the store."""

    async def rewind(self) -> None:
        """Go back to the latest snapshot."""

    async def create_from_snapshot(self) -> Self:
        """Start another guest from the latest snapshot."""


W = TypeVar("W", bound=Worker)


class Subject(Protocol):
    """What a scenario drives."""

    async def create(self) -> Guest:
        """Start a guest from the template."""

    async def settle(self) -> None:
        """Wait for the work that is done between requests."""


async def create_and_command(
    create: Callable[[], Awaitable[W]], samples: Samples, name: str = "create"
) -> W:
    """Time a start until the answer of the first command, and return the guest."""
    with samples.timing(f"{name} and command"):
        with samples.timing(name):
            guest = await create()
        await guest.run(COMMAND)
    return guest


async def warm_command(guest: Worker, samples: Samples) -> None:
    """Time the command in a guest that has just run it."""
    await guest.run(COMMAND)
    with samples.timing(names.WARM_COMMAND):
        await guest.run(COMMAND)


async def start_and_resume(subject: Subject, samples: Samples) -> Guest:
    """Time a create, a pause and a resume, each until a command has answered. Return the guest."""
    await subject.settle()
    guest = await create_and_command(subject.create, samples)
    await subject.settle()
    await warm_command(guest, samples)
    with samples.timing(names.RESUME_AND_COMMAND):
        with samples.timing("pause, until durable"):
            with samples.timing("pause"):
                await guest.pause()
            await guest.make_durable()
        with samples.timing("resume"):
            await guest.resume()
        await guest.run(COMMAND)
    return guest


async def lifecycle(subject: Subject, samples: Samples) -> None:
    """Time each operation in the life of a guest, until the answer of the next command."""
    guest = await start_and_resume(subject, samples)
    with samples.timing(names.SNAPSHOT_AND_COMMAND):
        with samples.timing("snapshot, until durable"):
            with samples.timing("snapshot"):
                await guest.snapshot()
            await guest.make_durable()
        await guest.run(COMMAND)
    # The second finds the snapshot in use, as every later rollout of its task would.
    for name in (f"first {names.FROM_SNAPSHOT}", names.FROM_SNAPSHOT):
        await (await create_and_command(guest.create_from_snapshot, samples, name)).kill()
        await subject.settle()
    await guest.kill()


async def rewinds(subject: Subject, samples: Samples) -> None:
    """Time a guest's first rewind and its second, each until the answer of the next command."""
    await subject.settle()
    guest = await subject.create()
    await warm_command(guest, samples)
    await guest.snapshot()
    await guest.make_durable()
    for name in (names.FIRST_REWIND, names.REWIND):
        await guest.run(f"touch {DIRECTORY}/later")
        with samples.timing(f"{name} and command"):
            with samples.timing(name):
                await guest.rewind()
            await guest.run(f"test ! -e {DIRECTORY}/later && {COMMAND}")
    await guest.kill()


async def wide_forks(
    subject: Subject, samples: Samples, scale: float, *, inherits: bool = True
) -> None:
    """Time two groups of forks in a row. The floor's inherit nothing from their parent."""
    guest = await subject.create()
    await guest.run(f"echo parent >file; {COMMAND}" if inherits else COMMAND)
    await subject.settle()
    for name in (names.FIRST_FORK, names.FORK):
        with samples.timing(f"{name} and a command in each"):
            with samples.timing(name):
                children = await guest.fork(scaled(FORKS, scale))
            await gather_all(*(child.run(COMMAND) for child in children))
        if name == names.FORK:
            with samples.timing(names.WARM_GROUP):
                await gather_all(*(child.run(COMMAND) for child in children))
        for child in children:
            if inherits:
                await child.run("grep parent file")
            await child.kill()
    await guest.kill()


async def training(create: Callable[[], Awaitable[Worker]], samples: Samples, scale: float) -> None:
    """Count the rollouts for each hour of the host's CPU time, in one group that is then graded."""

    async def roll_out(worker: Worker) -> None:
        for step in task.STEPS:
            await worker.run(step)
            await worker.pause()
            await worker.make_durable()
            await asyncio.sleep(THINKING_SECONDS * scale)
            await worker.resume()
        await worker.run(task.GRADE)
        await worker.kill()

    count, began = scaled(GROUP, scale), busy_seconds()
    parent = await create()
    await parent.run(f"! ({task.GRADE}) >/dev/null")
    await gather_all(*map(roll_out, await parent.fork(count)))
    await parent.kill()
    samples[names.ROLLOUTS].append(count * 3600 / (busy_seconds() - began))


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
    with samples.timing("that snapshot and command"):
        with samples.timing(names.HEAVY_DURABLE):
            with samples.timing(names.HEAVY_SNAPSHOT):
                await guest.snapshot()
            await guest.make_durable()
        await guest.run(COMMAND)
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
