"""What is measured of many sandboxes at once."""

import asyncio
import functools
import mmap
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from agentenv.tasks import cancel, gather_all, map_bounded
from agentenv_bench import samples as names
from agentenv_bench.samples import Samples, scaled
from agentenv_bench.scenarios import GUEST_MIB
from agentenv_bench.served import Served, ServedGuest
from agentenv_bench.subject import Guest, Subject

BURST, TEMPLATES = 128, 16
IDLE = 100
USERS, USED_MIB = 64, 500
# For guests to report the memory that they have freed.
_SETTLING_SECONDS = 20
# Every periodic chore of the server's falls into it.
_IDLE_SECONDS = 60
_AT_ONCE = 2
_WAKES = 10
_PING_SECONDS = 0.05


def used_mib() -> float:
    """All of the host's memory but what is free, and cache that nothing has mapped."""
    found = dict(re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    spare = sum(
        int(found[n]) for n in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    )
    # Each CPU keeps some free pages to itself.
    kept = sum(map(int, re.findall(r" count:\s+(\d+)", Path("/proc/zoneinfo").read_text())))
    return (
        int(found["MemTotal"]) - spare + int(found["Mapped"])
    ) / 1024 - kept * mmap.PAGESIZE / 2**20


def _busy_seconds() -> float:
    ticks = list(map(int, Path("/proc/stat").read_text().split()[1:8]))
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK")


async def _start(create: Callable[[], Awaitable[Guest]]) -> Guest:
    await (guest := await create()).run("true")
    return guest


async def _kill(guests: Sequence[Guest]) -> None:
    await map_bounded(lambda guest: guest.kill(), guests, 2 * _AT_ONCE)


async def cold_create(served: Served, samples: Samples) -> None:
    await served.empty_pools()
    with samples.timing(f"{names.CREATE_AND_COMMAND}, pools empty"):
        with samples.timing("create, pools empty"):
            guest = await served.create()
        await guest.run("true")
    await guest.kill()


async def burst_on_the_floor(floor: Subject, samples: Samples, scale: float) -> None:
    with samples.timing(names.BURST):
        guests = await gather_all(*(_start(floor.create) for _ in range(scaled(BURST, scale))))
    await _kill(guests)


async def burst(served: Served, samples: Samples, scale: float) -> None:
    async def ping() -> None:
        while True:
            with samples.timing("a request for /health meanwhile"):
                await served.call("GET", "/health")
            await asyncio.sleep(_PING_SECONDS)

    maker = await served.create()
    for number in range(scaled(TEMPLATES, scale)):
        await maker.run(f"echo {number} >task; sync")
        await maker.snapshot()
        await maker.make_durable()
    await served.empty_pools()
    creates = [functools.partial(served.create, each) for each in maker.snapshots]
    pinging = asyncio.create_task(ping())
    try:
        with samples.timing(names.BURST):
            count = scaled(BURST, scale)
            guests = await gather_all(*(_start(creates[n % len(creates)]) for n in range(count)))
    finally:
        await cancel(pinging)
    await _kill([*guests, maker])


async def _at_rest(served: Served, scale: float) -> float:
    await served.empty_pools()
    await asyncio.sleep(_SETTLING_SECONDS * scale)
    return used_mib()


async def idle_crowd(served: Served, samples: Samples, scale: float) -> None:
    async def pause_and_resume(guest: Guest) -> None:
        await guest.pause()
        await guest.make_durable()
        await guest.resume()
        await guest.run("true")

    async def weigh(measure: str) -> None:
        samples[measure].append((await _at_rest(served, scale) - before) / count)

    async def wake(guest: ServedGuest) -> None:
        with samples.timing("wake and first command"):
            await guest.run("true")

    count, before = scaled(IDLE, scale), await _at_rest(served, scale / 2)
    guests = await map_bounded(served.create, ["base"] * count, _AT_ONCE)
    await weigh(names.IDLE_MEMORY)
    await map_bounded(lambda guest: guest.run("true"), guests, _AT_ONCE)
    await weigh(names.USED_MEMORY)
    began, busy = time.monotonic(), _busy_seconds()
    await asyncio.sleep(_IDLE_SECONDS * scale)
    share = (_busy_seconds() - busy) / (time.monotonic() - began)
    samples[names.IDLE_CPU].append(1000 * share / count)
    await map_bounded(pause_and_resume, guests, _AT_ONCE)
    await weigh(names.RESUMED_MEMORY)
    await map_bounded(ServedGuest.hibernate, guests, 4 * _AT_ONCE)
    await weigh(names.HIBERNATING_MEMORY)
    await map_bounded(wake, guests[:_WAKES], 1)
    await _kill(guests)


async def overcommit(served: Served, samples: Samples, scale: float) -> None:
    async def watch() -> None:
        while True:
            readings.append(used_mib())
            await asyncio.sleep(_PING_SECONDS * 4)

    count, before = scaled(USERS, scale), await _at_rest(served, scale / 2)
    guests = await map_bounded(_start, [served.create] * count, _AT_ONCE)
    readings, watching = list[float](), asyncio.create_task(watch())
    try:
        for guest in guests:
            await guest.run(f"dd if=/dev/zero of=/dev/null bs={USED_MIB}M count=1 iflag=fullblock")
        after = await _at_rest(served, scale)
    finally:
        await cancel(watching)
    for name, used in ((names.OVERCOMMIT, after), (names.LEAST_OVERCOMMIT, max(readings))):
        samples[name].append(count * GUEST_MIB / max(1, used - before))
    await _kill(guests)
