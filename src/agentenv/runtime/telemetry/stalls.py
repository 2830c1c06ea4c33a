"""Samples how long the host holds up each sandbox that has a VMM."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentenv import metrics
from agentenv.host.pressure import HostLoad, ThreadStats
from agentenv.runtime.guest.stall_clock import Stall
from agentenv.runtime.instance import Instance, InstanceTable
from agentenv.runtime.microvm import MicroVm

_MIN_INTERVAL_SECONDS = 0.25
# With many sandboxes, the interval is this many times as long as a measurement takes.
_INTERVAL_PER_COST = 20
# Any host keeps a thread waiting for this share of the time.
_NOISE = 0.05
_NEW_THREAD = ThreadStats(0, 0, 0, False, False)

Threads = dict[int, ThreadStats]


class _Sample(NamedTuple):
    time: float
    # They are read only while the sandbox has a request open.
    threads: Threads | None


class StallMeter:
    """Compares each VMM's threads from one sample to the next, and tells the guest's clock."""

    def __init__(self, instances: InstanceTable, load: HostLoad) -> None:
        self._instances = instances
        self._load = load
        self._samples: dict[str, _Sample] = {}
        self._sampling = asyncio.Lock()
        self._cost = 0.0

    def interval(self) -> float:
        """Return how long to wait before the next call of `sample_all`."""
        return max(
            _MIN_INTERVAL_SECONDS, _INTERVAL_PER_COST * self._cost, self._instances.sweep_seconds
        )

    async def sample_all(self) -> None:
        """Bring the stalls of all live sandboxes up to date."""
        self._cost = await self.sample(self._instances.live())
        for sandbox_id in self._samples.keys() - self._instances.by_id.keys():
            del self._samples[sandbox_id]

    async def sample(self, instances: Sequence[Instance]) -> float:
        """Bring these sandboxes' stalls up to date, and return the CPU time that this took."""
        async with self._sampling:
            pids = {each.id: each.machine.pid for each in instances if each.open_requests}
            threads, cost = await asyncio.to_thread(self._read, pids) if pids else ({}, 0)
            now = time.monotonic()
            for instance in instances:
                before = self._samples.get(instance.id)
                after = self._samples[instance.id] = _Sample(now, threads.get(instance.id))
                if before and (stall := _stall(instance.machine, before, after)):
                    instance.machine.envd.stalls.add(stall)
                    for resource, amount in vars(stall).items():
                        metrics.STALLS.labels(resource).inc(amount)
        return cost

    def _read(self, pids: Mapping[str, int | None]) -> tuple[dict[str, Threads], float]:
        began = time.thread_time()
        found = {key: self._load.threads_of(pid) if pid else {} for key, pid in pids.items()}
        return found, time.thread_time() - began


def _stall(machine: MicroVm, before: _Sample, after: _Sample) -> Stall | None:
    seconds = after.time - before.time
    if machine.envd.stalls.is_frozen or not machine.is_alive:
        # The clock counts that time itself.
        return None
    if machine.lacks_disk_space:
        return Stall(storage=seconds)
    if machine.vm.jail.process.is_suspended:
        return Stall(stopped=seconds)
    if before.threads is None or not after.threads:
        return None
    pairs = [(before.threads.get(tid, _NEW_THREAD), new) for tid, new in after.threads.items()]
    # A guest that is merely busy with its disk is always in some read, but never in the same one.
    if any(new.is_in_io and (new.turns == old.turns or machine.is_fetching) for old, new in pairs):
        return Stall(storage=seconds)
    if any(new.is_stopped for _, new in pairs):
        return Stall(stopped=seconds)
    # Threads that wait for each other add their delays. Those that work side by side do not, and
    # no time was withheld in which the busiest one ran.
    delays = sum(new.delay_seconds - old.delay_seconds for old, new in pairs)
    busiest = max(new.run_seconds - old.run_seconds for old, new in pairs)
    withheld = min(delays, seconds - busiest)
    return Stall(cpu=withheld) if withheld > _NOISE * seconds else None
