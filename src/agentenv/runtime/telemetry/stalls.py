"""Measures how long the host holds up the sandboxes that have requests open."""

import asyncio
import time
from collections.abc import Mapping

from agentenv import metrics
from agentenv.host import pressure
from agentenv.host.pressure import ThreadStats
from agentenv.runtime.guest.client import Stall
from agentenv.runtime.instance import Instance, InstanceTable

_MIN_INTERVAL_SECONDS = 0.25
# With many sandboxes, the interval is this many times as long as a measurement takes.
_INTERVAL_PER_COST = 20
# Any host keeps a thread waiting for this share of the time.
_NOISE = 0.05

Threads = dict[int, ThreadStats]


class StallMeter:
    """Compares the threads of each busy sandbox's VMM from one measurement to the next."""

    def __init__(self, instances: InstanceTable) -> None:
        self._instances = instances
        self._threads: dict[str, Threads] = {}
        self._measured_at = time.monotonic()
        self._cost = 0.0

    def interval(self) -> float:
        """Return how long to wait before the next measurement."""
        return max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_COST * self._cost)

    async def measure(self) -> None:
        """Add to each busy sandbox the stall that it has had since the last call."""
        busy = {each.id: each for each in self._instances.live() if each.open_requests}
        pids = {sandbox_id: instance.machine.pid for sandbox_id, instance in busy.items()}
        before = self._threads
        self._threads, self._cost = await asyncio.to_thread(_read, pids) if pids else ({}, 0)
        seconds = time.monotonic() - self._measured_at
        self._measured_at = time.monotonic()
        for sandbox_id in self._threads.keys() & before.keys():
            instance = busy[sandbox_id]
            stall = _stall(instance, before[sandbox_id], self._threads[sandbox_id], seconds)
            if stall.seconds:
                instance.machine.envd.stall += stall
                for resource, amount in vars(stall).items():
                    metrics.STALLS.labels(resource).inc(amount)


def _read(pids: Mapping[str, int | None]) -> tuple[dict[str, Threads], float]:
    """Read each VMM's threads, and return also the CPU time that this took."""
    began = time.thread_time()
    found = {key: pressure.threads_of(pid) if pid else {} for key, pid in pids.items()}
    return found, time.thread_time() - began


def _stall(instance: Instance, before: Threads, after: Threads, seconds: float) -> Stall:
    if instance.is_hibernating:
        return Stall(memory=seconds)
    machine = instance.machine
    pairs = [(before[tid], thread) for tid, thread in after.items() if tid in before]
    # A guest that is merely busy with its disk is always in some read, but never in the same one.
    is_stuck = machine.lacks_disk_space or any(
        new.is_in_io and (new.turns == old.turns or machine.is_fetching) for old, new in pairs
    )
    if is_stuck:
        return Stall(storage=seconds)
    if any(thread.is_stopped for thread in after.values()):
        return Stall(cpu=seconds)
    delay = max((new.delay_seconds - old.delay_seconds for old, new in pairs), default=0)
    return Stall(cpu=delay if delay > _NOISE * seconds else 0)
