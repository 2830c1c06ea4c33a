"""Mixed operations for a long time, after which the server must hold what it held before."""

import asyncio
import contextlib
import random
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from agentenv.config import CPUS, Settings
from agentenv.errors import HostError
from agentenv.tasks import gather_all
from agentenv.templates.dependencies.tools import Progress
from agentenv_bench import holdings
from agentenv_bench.holdings import Holdings
from agentenv_bench.served import Served, ServedGuest, own_variables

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
_MOST_GUESTS, _MOST_SNAPSHOTS = 3, 3
# Threads, caches and the allocator's arenas grow to their working size in this share.
_WARM_UP = 0.1
_MEMORY_SLACK, _DISK_SLACK_MIB = 1.1, 1
_SETTLING_SECONDS, _GC_SECONDS = 120, 3
_PLACES = "/home/user/word", "/dev/shm/word"


@dataclass(frozen=True)
class Results:
    operations: dict[str, int]
    seconds: int
    failures: list[str]
    before: Holdings
    after: Holdings
    leaks: list[str]


@dataclass
class _Rollout:
    guest: ServedGuest
    # What its disk and its memory must have, now and in each of its snapshots.
    word: str
    saved: dict[str, str] = field(default_factory=dict)


class _Client:
    def __init__(self, served: Served, seed: str, done: Counter[str], failures: list[str]) -> None:
        self._served, self._random = served, random.Random(seed)
        self._done, self._failures = done, failures
        self._rollouts: list[_Rollout] = []

    async def _write(self, guest: ServedGuest) -> str:
        word = self._random.randbytes(16).hex()
        for place in _PLACES:
            await guest.write(place, word)
        return word

    async def _create(self, origin: _Rollout | None) -> None:
        if origin and origin.saved:
            name, word = self._random.choice(list(origin.saved.items()))
            self._rollouts.append(_Rollout(await self._served.create(name), word))
        else:
            self._rollouts.append(new := _Rollout(await self._served.create(), ""))
            new.word = await self._write(new.guest)

    async def _snapshot(self, rollout: _Rollout) -> None:
        await rollout.guest.snapshot()
        rollout.saved[rollout.guest.snapshots[-1]] = rollout.word
        if len(rollout.saved) > _MOST_SNAPSHOTS:
            del rollout.saved[oldest := rollout.guest.snapshots.pop(0)]
            await self._served.call("DELETE", f"/templates/{oldest}")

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
                await self._served.call("GET", guest.path)
            case "list":
                await self._served.call("GET", "/v2/sandboxes")
            case "timeout":
                await self._served.call("POST", f"{guest.path}/timeout", {"timeout": 86400})
            case "pause":
                await guest.pause()
                await guest.resume()
            case "snapshot":
                await self._snapshot(rollout)
            case "rewind":
                await guest.rewind()
                rollout.word = rollout.saved[guest.snapshots[-1]]
            case "fork":
                self._rollouts += [_Rollout(each, rollout.word) for each in await guest.fork(1)]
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
        elif kind in ("create", "fork") and len(self._rollouts) >= _MOST_GUESTS:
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

    async def work(self, total: int, progress: Progress) -> None:
        while self._done.total() < total:
            if self._done.total() % 1000 == 999:
                progress(f"{self._done.total() + 1} operations")
            await self._step()
        for each in self._rollouts:
            await each.guest.kill()


def _leaks(before: Holdings, after: Holdings) -> list[str]:
    allowed = asdict(before) | {
        "memory_mib": before.memory_mib * _MEMORY_SLACK,
        "disk_mib": before.disk_mib + _DISK_SLACK_MIB,
        "catalog_mib": after.catalog_mib,
    }
    return [name for name, value in asdict(after).items() if value > allowed[name]]


async def _at_rest(served: Served, root: Path, like: Holdings | None = None) -> Holdings:
    """Once nothing has changed for the time of two collections, or it holds no more than `like`."""
    deadline, last = time.monotonic() + _SETTLING_SECONDS, None
    while True:
        await served.empty_pools()
        await asyncio.sleep(2 * _GC_SECONDS)
        with contextlib.suppress(OSError):
            now = await asyncio.to_thread(holdings.measure, served.pid, root / "home", root / "run")
            is_steady = last and not _leaks(last, now) and not _leaks(now, last)
            if (not _leaks(like, now) if like else is_steady) or time.monotonic() > deadline:
                return now
            last = now


async def soak(settings: Settings, config: Path | None, total: int, progress: Progress) -> Results:
    """The caller has fetched the dependencies."""
    failures: list[str] = []

    async def mix(seed: str, count: int) -> Counter[str]:
        done = Counter[str]()
        clients = [_Client(served, f"{seed} {n}", done, failures) for n in range(max(2, CPUS))]
        await gather_all(*(each.work(count, progress) for each in clients))
        return done

    settings.home_path.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory("", "soak-", settings.home_path) as name:
        variables = own_variables(settings, config, root := Path(name))
        variables["AENV_SNAPSHOT_GC_INTERVAL_SECS"] = str(_GC_SECONDS)
        progress("Starting a server")
        async with Served.start(variables, root / "log") as served:
            progress("Warming up")
            await mix("warm-up", round(total * _WARM_UP))
            before, began = await _at_rest(served, root), time.monotonic()
            progress("Soaking")
            done = await mix("soak", total)
            seconds, after = round(time.monotonic() - began), await _at_rest(served, root, before)
            failures += await served.platform_failures()
    return Results(
        dict(done.most_common()), seconds, failures, before, after, _leaks(before, after)
    )
