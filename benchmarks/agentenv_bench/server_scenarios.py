"""The scenarios that a stock VMM has no counterpart for: crowds, the CLI, the catalog."""

import asyncio
import contextlib
import functools
import mmap
import os
import random
import re
import sqlite3
import subprocess
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection

from agentenv.config import SandboxSettings
from agentenv.errors import HostError
from agentenv.host.processes import marked_under
from agentenv.runtime import records
from agentenv.runtime.repository_ownership import Offer
from agentenv.storage.catalog.database import Database
from agentenv.storage.snapshots import records as snapshots
from agentenv.storage.snapshots.names import new_id
from agentenv.tasks import cancel, gather_all, map_bounded
from agentenv_bench import samples as names
from agentenv_bench.samples import Samples, busy_seconds, scaled
from agentenv_bench.scenarios import GUEST_MIB, Guest, Subject, create_and_command
from agentenv_bench.server import Server, ServerGuest
from agentenv_bench.task import COMMAND

BURST, TEMPLATES = 128, 16
IDLE = 40
CYCLES = 100
PAUSED = {"few": 1000, "many": 10_000}
USERS, USED_MIB = 64, 500
# The time that guests take to report the memory that they have freed.
_SETTLING_SECONDS = 20
# Long enough for each of the server's periodic tasks to run.
_IDLE_SECONDS = 60
_AT_ONCE = 2
_WAKES = 10
_LISTED = 3
_PING_SECONDS = 0.05


def used_mib() -> float:
    """Return the host's memory, less what is free and the cache that nothing has mapped."""
    found = dict(re.findall(r"(\S+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    spare = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    used_kib = int(found["MemTotal"]) - sum(int(found[n]) for n in spare) + int(found["Mapped"])
    # Each CPU keeps some free pages to itself.
    kept = sum(map(int, re.findall(r" count:\s+(\d+)", Path("/proc/zoneinfo").read_text())))
    return used_kib / 1024 - kept * mmap.PAGESIZE / 2**20


def _processes_mib(server: Server) -> float:
    """Return the memory of the server and all its processes. What they share counts once."""
    total_kib = 0
    for pid in (server.pid, *(pid for pid, _ in marked_under(server.runtime_path))):
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{pid}/smaps_rollup").read_text()
            total_kib += sum(map(int, re.findall(r"^Pss: +(\d+)", text, re.MULTILINE)))
    return total_kib / 1024


def _cpu_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


async def _start(create: Callable[[], Awaitable[Guest]]) -> Guest:
    guest = await create()
    await guest.run(COMMAND)
    return guest


async def _kill(guests: Sequence[Guest]) -> None:
    await map_bounded(lambda guest: guest.kill(), guests, 2 * _AT_ONCE)


async def cold_create(server: Server, samples: Samples) -> None:
    """Time a create that no pool serves."""
    await server.empty_pools()
    await (await create_and_command(server.create, samples, "first create")).kill()


async def server_cpu(server: Server, samples: Samples, scale: float) -> None:
    """Measure the server's own CPU time for short sandboxes, one after another."""
    await server.prime()
    count, began = scaled(CYCLES, scale), _cpu_seconds(server.pid)
    for _ in range(count):
        guest = await server.create()
        await guest.run("true")
        await guest.kill()
    await server.settle()
    samples[names.SERVER_CPU].append(1000 * (_cpu_seconds(server.pid) - began) / count)


async def burst_on_the_floor(floor: Subject, samples: Samples, scale: float) -> None:
    """Time the bare VMM on as many starts at once as `burst` makes."""
    with samples.timing(names.BURST):
        guests = await gather_all(*(_start(floor.create) for _ in range(scaled(BURST, scale))))
    await _kill(guests)


async def burst(server: Server, samples: Samples, scale: float) -> None:
    """Time many creates at once from several snapshots, and /health meanwhile."""

    async def ping() -> None:
        while True:
            with samples.timing("a request for /health meanwhile"):
                await server.call("GET", "/health")
            await asyncio.sleep(_PING_SECONDS)

    maker = await server.create()
    for number in range(scaled(TEMPLATES, scale)):
        await maker.run(f"echo {number} >number; sync")
        await maker.snapshot()
        await maker.make_durable()
    await server.empty_pools()
    creates = [functools.partial(server.create, snapshot) for snapshot in maker.snapshots]
    pinging = asyncio.create_task(ping())
    try:
        with samples.timing(names.BURST):
            count = scaled(BURST, scale)
            guests = await gather_all(*(_start(creates[n % len(creates)]) for n in range(count)))
    finally:
        await cancel(pinging)
    await _kill([*guests, maker])


async def _at_rest(server: Server, scale: float) -> float:
    await server.empty_pools()
    await asyncio.sleep(_SETTLING_SECONDS * scale)
    return used_mib()


async def idle_crowd(server: Server, samples: Samples, scale: float) -> None:
    """Measure the memory and CPU of idle sandboxes, in each of their states."""

    async def pause_and_resume(guest: Guest) -> None:
        await guest.pause()
        await guest.make_durable()
        await guest.resume()
        await guest.run(COMMAND)

    async def weigh(measure: str) -> None:
        samples[measure].append((await _at_rest(server, scale) - before) / count)

    async def wake(guest: ServerGuest) -> None:
        with samples.timing("wake and command"):
            await guest.run(COMMAND)

    count = scaled(IDLE, scale)
    before = await _at_rest(server, scale / 2)
    guests = await map_bounded(server.create, [server.template] * count, _AT_ONCE)
    await weigh(names.IDLE_MEMORY)
    await map_bounded(lambda guest: guest.run(COMMAND), guests, _AT_ONCE)
    await weigh(names.USED_MEMORY)
    await asyncio.sleep(SandboxSettings().reclaim_after_secs)
    await weigh(names.RESTED_MEMORY)
    samples[names.PROCESS_MEMORY].append(await asyncio.to_thread(_processes_mib, server) / count)
    began, busy = time.monotonic(), busy_seconds()
    await asyncio.sleep(_IDLE_SECONDS * scale)
    share = (busy_seconds() - busy) / (time.monotonic() - began)
    samples[names.IDLE_CPU].append(1000 * share / count)
    await map_bounded(pause_and_resume, guests, _AT_ONCE)
    await weigh(names.RESUMED_MEMORY)
    await map_bounded(ServerGuest.hibernate, guests, 4 * _AT_ONCE)
    await weigh(names.HIBERNATING_MEMORY)
    await map_bounded(wake, guests[:_WAKES], 1)
    await _kill(guests)


async def overcommit(server: Server, samples: Samples, scale: float) -> None:
    """Compare the guests' memory with the host's, as each in turn uses much and frees it."""

    async def watch() -> None:
        while True:
            readings.append(used_mib())
            await asyncio.sleep(_PING_SECONDS * 4)

    count = scaled(USERS, scale)
    before = await _at_rest(server, scale / 2)
    guests = await map_bounded(_start, [server.create] * count, _AT_ONCE)
    readings: list[float] = []
    watching = asyncio.create_task(watch())
    try:
        for guest in guests:
            await guest.run(f"dd if=/dev/zero of=/dev/null bs={USED_MIB}M count=1 iflag=fullblock")
        after = await _at_rest(server, scale)
    finally:
        await cancel(watching)
    for name, used in ((names.OVERCOMMIT, after), (names.PEAK_OVERCOMMIT, max(readings))):
        samples[name].append(count * GUEST_MIB / max(1, used - before))
    await _kill(guests)


async def listings(server: Server, samples: Samples, rounds: int) -> None:
    """Time `aenv ls`, in turns with Python's own start."""
    guests = [await server.create() for _ in range(_LISTED)]
    await server.empty_pools()

    def run(measure: str, *arguments: str) -> None:
        command = [sys.executable, *arguments]
        variables = {**os.environ, **server.exports}
        with samples.timing(measure):
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise HostError(f"{measure} failed: {done.stderr}")

    for _ in range(rounds):
        await asyncio.to_thread(run, names.LISTING, "-m", "agentenv", "ls")
        await asyncio.to_thread(run, names.PYTHON, "-c", "import json, http.client")
    for guest in guests:
        await guest.kill()


def _insert_copies(db: Connection, count: int) -> list[str]:
    ids = records.ids(db)
    first = records.get(db, ids[0])
    manifest = snapshots.manifest_of(db, first.binding.head)
    state = snapshots.device_state_of(db, manifest.id)
    for number in range(len(ids), count):
        head = manifest.changed(id=str(uuid.uuid4()))
        snapshots.add_snapshot(db, head, state)
        copy = replace(first, id=new_id(), started_at=first.started_at + number)
        records.add(db, replace(copy, binding=replace(first.binding, head=head.id)))
    return records.ids(db)


async def copy_paused(catalog: Path, count: int) -> list[str]:
    """Copy the one paused sandbox while no server runs, and return all the IDs.

    Each copy has its own rows and snapshot, and the server publishes it, but all share their
    layers.
    """
    async with Database.open(catalog) as database:
        return await database.run(_insert_copies, count)


def _published(catalog: Path) -> int:
    with contextlib.closing(sqlite3.connect(catalog)) as db:
        query = "select count(*) from offers where state = ?"
        return int(db.execute(query, [Offer.OPEN]).fetchone()[0])


async def wait_until_published(catalog: Path, count: int) -> None:
    """Wait until the server has published `count` paused sandboxes."""
    while await asyncio.to_thread(_published, catalog) < count:
        await asyncio.sleep(1)


async def among_paused(
    server: Server, samples: Samples, ids: list[str], rounds: int, label: str
) -> None:
    """Time a create, a list and an info on a node that has many paused sandboxes."""
    await server.prime()
    for _ in range(rounds):
        await server.settle()
        with samples.timing(f"create, {label} paused"):
            guest = await server.create()
        await guest.kill()
        with samples.timing(f"list, {label} paused"):
            await server.call("GET", "/v2/sandboxes?state=paused")
        with samples.timing(f"info, {label} paused"):
            await server.call("GET", f"/sandboxes/{random.choice(ids)}")
