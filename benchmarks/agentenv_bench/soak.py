"""Mixed operations for a long time, after which the server must hold what it held before."""

import asyncio
import contextlib
import json
import os
import random
import re
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from agentenv.config import CPUS, Settings
from agentenv.errors import HostError
from agentenv.host.processes import marked_under
from agentenv.tasks import gather_all
from agentenv.templates.tools import Progress
from agentenv_bench import hostile
from agentenv_bench.report import print_table
from agentenv_bench.samples import scratch_directory
from agentenv_bench.server import Server, ServerGuest, own_variables

_WEIGHTS = {
    "command": 20,
    "write": 18,
    "read": 18,
    "info": 10,
    "list": 5,
    "timeout": 3,
    "pause": 5,
    "snapshot": 5,
    "rewind": 3,
    "fork": 3,
    "create": 3,
    "hibernate": 2,
    "kill": 5,
}
_MAX_GUESTS, _MAX_SNAPSHOTS = 3, 3
# Threads, caches and the allocator's arenas grow to their working size in this share.
_WARM_UP = 0.1
_MEMORY_SLACK, _DISK_SLACK_MIB = 1.1, 1
_SETTLING_SECONDS, _GC_SECONDS = 120, 3
_PLACES = "/home/user/word", "/dev/shm/word"


@dataclass(frozen=True)
class Plan:
    """How many mixed operations a soak has, and how many rollouts of a hostile policy."""

    operations: int
    rollouts: int


@dataclass(frozen=True)
class Resources:
    """What a server and its helpers together hold of the host."""

    processes: int
    descriptors: int
    mounts: int
    namespaces: int
    cgroups: int
    memory_mib: float
    # The home and the repository, less the catalog.
    files: int
    disk_mib: float
    # The catalog keeps each sandbox's log for a week.
    catalog_mib: float


def _family(server: int, runtime: Path) -> set[int]:
    found = {server, *(pid for pid, _ in marked_under(runtime))}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parent = Path("/proc", entry, "stat").read_text().rpartition(") ")[2].split()[1]
            if int(parent) == server:
                found.add(int(entry))
    return found


def _links(directory: Path) -> list[str]:
    found = []
    for path in directory.iterdir():
        with contextlib.suppress(OSError):
            found.append(os.readlink(path))
    return found


def _resources(server: int, home: Path, runtime: Path) -> Resources:
    """Count what a server holds. This blocks, and raises OSError if a process ends meanwhile."""
    family = [Path(f"/proc/{pid}") for pid in _family(server, runtime)]
    open_files = [link for proc in family for link in _links(proc / "fd")]
    joined = [link for proc in family for link in _links(proc / "ns")]
    mounts = {line for proc in family for line in (proc / "mountinfo").read_text().splitlines()}
    statuses = "".join((proc / "status").read_text() for proc in family)
    sizes = {path: path.lstat().st_blocks * 512 for path in home.rglob("*") if not path.is_dir()}
    catalog = sum(sizes.pop(path, 0) for path in home.glob("catalog.db*"))
    record = runtime / "cgroups"
    tops = set(json.loads(record.read_text())[1].values()) if record.exists() else set()
    return Resources(
        processes=len(family),
        descriptors=len(open_files),
        mounts=len(mounts),
        namespaces=len({link for link in open_files + joined if re.match("(net|mnt|pid):", link)}),
        cgroups=sum(len(list(Path(top).glob("*/"))) for top in tops),
        memory_mib=round(sum(map(int, re.findall(r"RssAnon:\s*(\d+)", statuses))) / 1024, 1),
        files=len(sizes),
        disk_mib=round(sum(sizes.values()) / 2**20, 1),
        catalog_mib=round(catalog / 2**20, 1),
    )


@dataclass(frozen=True)
class Results:
    """Everything that a soak reports."""

    operations: dict[str, int]
    rollouts: hostile.Tally
    seconds: int
    failures: list[str]
    before: Resources
    after: Resources
    leaks: list[str]

    def print(self) -> None:
        """Print the results as text and a table."""
        counts = ", ".join(f"{count} {kind}" for kind, count in self.operations.items())
        print(f"In {self.seconds} s: {counts}.\n{self.rollouts}\n{len(self.failures)} failed.")
        print(*map(ascii, self.failures), sep="\n")
        before, after = asdict(self.before), asdict(self.after)
        rows = ([n, before[n], after[n], "YES" if n in self.leaks else ""] for n in before)
        print_table(["held", "before", "after", "leaks"], rows)


@dataclass
class _Rollout:
    guest: ServerGuest
    # What its disk and its memory must have, now and in each of its snapshots.
    word: str
    saved: dict[str, str] = field(default_factory=dict)


class _Client:
    def __init__(self, server: Server, seed: str, done: Counter[str], failures: list[str]) -> None:
        self._server = server
        self._random = random.Random(seed)
        self._done, self._failures = done, failures
        self._rollouts: list[_Rollout] = []

    async def _write(self, guest: ServerGuest) -> str:
        word = self._random.randbytes(16).hex()
        for place in _PLACES:
            await guest.write(place, word)
        return word

    async def _create(self, origin: _Rollout | None) -> None:
        if origin and origin.saved:
            name, word = self._random.choice(list(origin.saved.items()))
            self._rollouts.append(_Rollout(await self._server.create(name), word))
        else:
            new = _Rollout(await self._server.create(), "")
            self._rollouts.append(new)
            new.word = await self._write(new.guest)

    async def _snapshot(self, rollout: _Rollout) -> None:
        await rollout.guest.snapshot()
        rollout.saved[rollout.guest.snapshots[-1]] = rollout.word
        if len(rollout.saved) > _MAX_SNAPSHOTS:
            oldest = rollout.guest.snapshots.pop(0)
            del rollout.saved[oldest]
            await self._server.call("DELETE", f"/templates/{oldest}")

    async def _perform(self, kind: str, rollout: _Rollout) -> None:
        guest, seen = rollout.guest, None
        match kind:
            case "command":
                seen = await guest.run(f"cat {' '.join(_PLACES)}")
            case "read":
                seen = "".join([await guest.read(place) for place in _PLACES])
            case "write":
                rollout.word = await self._write(guest)
            case "info":
                await self._server.call("GET", guest.path)
            case "list":
                await self._server.call("GET", "/v2/sandboxes")
            case "timeout":
                await self._server.call("POST", f"{guest.path}/timeout", {"timeout": 86400})
            case "pause":
                await guest.pause()
                await guest.resume()
            case "snapshot":
                await self._snapshot(rollout)
            case "rewind":
                await guest.rewind()
                rollout.word = rollout.saved[guest.snapshots[-1]]
            case "fork":
                self._rollouts += [_Rollout(child, rollout.word) for child in await guest.fork(1)]
            case "hibernate":
                await guest.hibernate()
            case "create":
                await self._create(rollout)
            case "kill":
                self._rollouts.remove(rollout)
                await guest.kill()
        if seen is not None and seen != rollout.word * len(_PLACES):
            raise HostError(f"{guest.path} has {seen!r}, and should have {rollout.word!r}")

    async def _step(self) -> None:
        (kind,) = self._random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        rollout = self._random.choice(self._rollouts) if self._rollouts else None
        if not rollout:
            kind = "create"
        elif kind in ("create", "fork") and len(self._rollouts) >= _MAX_GUESTS:
            kind = "kill"
        elif kind == "rewind" and not rollout.saved:
            kind = "snapshot"
        self._done[kind] += 1
        try:
            await (self._perform(kind, rollout) if rollout else self._create(None))
        except HostError as error:
            self._failures.append(f"{kind}: {error}")
            if rollout in self._rollouts:
                self._rollouts.remove(rollout)
                with contextlib.suppress(HostError):
                    await rollout.guest.kill()

    async def run(self, total: int, progress: Progress) -> None:
        while self._done.total() < total:
            if self._done.total() % 1000 == 999:
                progress(f"{self._done.total() + 1} operations")
            await self._step()
        for rollout in self._rollouts:
            await rollout.guest.kill()


def _leaks(before: Resources, after: Resources) -> list[str]:
    allowed = asdict(before) | {
        "memory_mib": before.memory_mib * _MEMORY_SLACK,
        "disk_mib": before.disk_mib + _DISK_SLACK_MIB,
        "catalog_mib": after.catalog_mib,
    }
    return [name for name, value in asdict(after).items() if value > allowed[name]]


async def _at_rest(server: Server, root: Path, like: Resources | None = None) -> Resources:
    """Measure once nothing has changed for two collections, or no more is held than `like`."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    last = None
    while True:
        await server.empty_pools()
        await asyncio.sleep(2 * _GC_SECONDS)
        with contextlib.suppress(OSError):
            now = await asyncio.to_thread(_resources, server.pid, root / "home", root / "run")
            is_steady = last and not _leaks(last, now) and not _leaks(now, last)
            if (not _leaks(like, now) if like else is_steady) or time.monotonic() > deadline:
                return now
            last = now


async def soak(settings: Settings, plan: Plan, progress: Progress) -> Results:
    """Run random operations and hostile rollouts, and look for leaks. It fetches nothing."""
    failures: list[str] = []

    async def mix(seed: str, count: int) -> Counter[str]:
        done = Counter[str]()
        clients = [_Client(server, f"{seed} {n}", done, failures) for n in range(max(2, CPUS))]
        await gather_all(*(client.run(count, progress) for client in clients))
        return done

    with scratch_directory(settings.home_path) as root:
        variables = own_variables(settings, root)
        variables["AENV_SNAPSHOT_GC_INTERVAL_SECS"] = str(_GC_SECONDS)
        progress("Starting a server")
        async with Server.start(variables, root / "log") as server:
            progress("Warming up")
            await mix("warm-up", round(plan.operations * _WARM_UP))
            first_rollouts = max(hostile.AT_ONCE, round(plan.rollouts * _WARM_UP))
            await hostile.run(server, min(plan.rollouts, first_rollouts), failures, progress)
            before = await _at_rest(server, root)
            began = time.monotonic()
            progress("Soaking")
            done = await mix("soak", plan.operations)
            tally = await hostile.run(server, plan.rollouts, failures, progress)
            seconds = round(time.monotonic() - began)
            after = await _at_rest(server, root, before)
            failures += await server.platform_failures()
    leaks = _leaks(before, after)
    return Results(dict(done.most_common()), tally, seconds, failures, before, after, leaks)
