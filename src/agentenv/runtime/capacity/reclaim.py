"""Takes memory back from sandboxes: their idle file cache, and then all of it, idlest first."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from agentenv.background import Tasks
from agentenv.errors import AenvError
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import usage
from agentenv.runtime.hibernation import Hibernation
from agentenv.runtime.instance import Instance

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
# Sooner than this, a sandbox is not idle but between two calls.
_LEAST_IDLE_SECONDS = 2
_RETRY_SECONDS = 5
# About what a guest's cache has from its template, which is shared and costs nothing.
_KEPT_CACHE = 48 << 20
_GROWTH = 4 << 20


class MemoryReclaimer:
    def __init__(
        self,
        runtime: RuntimeContext,
        running: Mapping[str, Instance],
        admission: Admission,
        hibernation: Hibernation,
    ) -> None:
        self._settings, self._store = runtime.settings.sandbox, runtime.store
        self._running, self._admission, self._hibernation = running, admission, hibernation
        self._tasks = Tasks()
        # Sandboxes that are being hibernated, and those for which that has just failed.
        self._leaving: set[str] = set()
        self._spared: set[str] = set()
        self._sizes: dict[str, int] = {}

    def start(self) -> None:
        self._tasks.start(self._run(), "relief")

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._admission.measure()
            self._attend_to_the_idle()
            admission = self._admission
            is_needed = admission.waiting_for_memory or admission.is_stalled
            if is_needed or admission.free_bytes < admission.reserve:
                await self._make_room()

    def _awake(self) -> list[Instance]:
        busy = self._leaving | self._spared
        return [
            each
            for each in self._running.values()
            if not each.is_hibernating and each.sandbox.id not in busy
        ]

    def _attend_to_the_idle(self) -> None:
        reclaim_after = self._settings.reclaim_after_secs
        if self._admission.shortfall > 0 and reclaim_after:
            reclaim_after = _LEAST_IDLE_SECONDS
        for running in self._awake():
            idle, limit = running.idle_seconds, running.sandbox.spec.options.hibernate_seconds
            limit = self._settings.hibernate_after_secs if limit is None else limit
            if 0 < limit <= idle:
                self._hibernate(running, f"it was idle for {limit:g} s")
            elif 0 < reclaim_after <= idle and running.reclaimed_at < running.idle_since:
                running.reclaimed_at = time.monotonic()
                self._tasks.start(self._reclaim(running), "reclaiming")

    async def _reclaim(self, running: Instance) -> None:
        # An old envd cannot, and a guest may not answer.
        with contextlib.suppress(AenvError):
            if running.machine.private_bytes > _KEPT_CACHE:
                await usage.reclaim(running.machine.envd, _KEPT_CACHE)

    async def _make_room(self) -> None:
        admission, everyone = self._admission, list(self._running.values())
        frozen = self._store.frozen_processes()

        def measure() -> tuple[dict[str, int], int]:
            sizes = {each.sandbox.id: each.machine.private_bytes for each in everyone}
            return sizes, sum(process.private_bytes() for process in frozen)

        before, (self._sizes, draining) = self._sizes, await asyncio.to_thread(measure)
        sizes = self._sizes
        coming = draining + sum(sizes.get(each, 0) for each in self._leaving)
        # A stall says that memory is short, but not by how much.
        needed = max(admission.shortfall, int(admission.is_stalled)) - coming
        is_urgent = admission.free_bytes < admission.reserve
        is_dire = admission.free_bytes < admission.reserve // 2

        def order(running: Instance) -> tuple[float, int]:
            return running.idle_seconds, sizes.get(running.sandbox.id, 0)

        for running in sorted(self._awake(), key=order, reverse=True):
            size = sizes.get(running.sandbox.id, 0)
            # What is being drained is not free yet, so meanwhile nobody may take more.
            must_stop = is_dire and size > before.get(running.sandbox.id, size) + _GROWTH
            may_go = is_urgent or running.idle_seconds >= _LEAST_IDLE_SECONDS
            if must_stop or (needed > 0 and may_go):
                self._hibernate(running, "the host was short of memory", even_if_busy=is_urgent)
                needed -= size

    def _hibernate(self, running: Instance, why: str, *, even_if_busy: bool = False) -> None:
        sandbox_id = running.sandbox.id

        async def work() -> None:
            try:
                await self._hibernation.hibernate(running, why, even_if_busy=even_if_busy)
            except AenvError as error:
                log.warning("sandbox %s was not hibernated: %s", sandbox_id, error)
                self._spared.add(sandbox_id)
                asyncio.get_running_loop().call_later(
                    _RETRY_SECONDS, self._spared.discard, sandbox_id
                )
            finally:
                self._leaving.remove(sandbox_id)

        if running.machine.can_move:
            self._leaving.add(sandbox_id)
            self._tasks.start(work(), f"hibernating {sandbox_id}")
