"""Measures how long the host keeps waiting those sandboxes that have requests open."""

import asyncio
import time
from collections.abc import Mapping

from agentenv import metrics
from agentenv.host import pressure
from agentenv.host.pressure import ThreadStats
from agentenv.runtime.guest.history import Stall
from agentenv.runtime.instance import Instance

_TICK_SECONDS = 0.25
# With many sandboxes it looks less often.
_REST_PER_LOOK = 20
# Any host keeps a thread waiting a little.
_NOISE = 0.05

Threads = dict[int, ThreadStats]


def _stall(running: Instance, before: Threads, after: Threads, seconds: float) -> Stall:
    if running.is_hibernating:
        return Stall(memory=seconds)
    pairs = [(before[tid], thread) for tid, thread in after.items() if tid in before]
    # A guest that is merely busy with its disk is always in some read, but never in the same one.
    is_stuck = running.lacks_room or any(
        new.is_in_io and (new.turns == old.turns or running.machine.is_fetching)
        for old, new in pairs
    )
    if is_stuck:
        return Stall(storage=seconds)
    if any(thread.is_stopped for thread in after.values()):
        return Stall(cpu=seconds)
    delay = max((new.delay_seconds - old.delay_seconds for old, new in pairs), default=0)
    return Stall(cpu=delay if delay > _NOISE * seconds else 0)


async def measure_forever(everyone: Mapping[str, Instance]) -> None:
    seen: dict[str, Threads] = {}
    looked_at, rest = time.monotonic(), _TICK_SECONDS

    def look(pids: Mapping[str, int | None]) -> tuple[dict[str, Threads], float]:
        began = time.thread_time()
        found = {key: pressure.threads_of(pid) if pid else {} for key, pid in pids.items()}
        return found, time.thread_time() - began

    while True:
        await asyncio.sleep(rest)
        visited = {key: each for key, each in everyone.items() if each.open_requests}
        pids = {key: each.machine.pid for key, each in visited.items()}
        found, cost = await asyncio.to_thread(look, pids) if pids else ({}, 0)
        seconds, looked_at = time.monotonic() - looked_at, time.monotonic()
        for key in found.keys() & seen.keys():
            if (stall := _stall(visited[key], seen[key], found[key], seconds)).seconds:
                visited[key].machine.envd.add_stall(stall)
                for resource, amount in vars(stall).items():
                    metrics.STALLS.labels(resource).inc(amount)
        seen, rest = found, max(_TICK_SECONDS, _REST_PER_LOOK * cost)
