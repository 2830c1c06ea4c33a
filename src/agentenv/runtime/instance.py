"""Watches running sandboxes for their deadlines and their troubles."""

import asyncio
import contextlib
import functools
import logging
import re
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from agentenv import logs
from agentenv.background import Tasks
from agentenv.errors import AenvError, ShuttingDown, VmmError
from agentenv.runtime import endings
from agentenv.runtime.endings import Ending
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.records import Sandbox
from agentenv.runtime.telemetry.observer import Observer
from agentenv.runtime.vmm.interface import StopReason
from agentenv.storage.catalog.schema import now
from agentenv.tasks import KeyedExecutor

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = re.compile(r"Kernel panic[^\n]*(Out of memory|deadlocked on memory)")
_RETRY_SECONDS = 2
_PANIC_CHARACTERS = 6000


@dataclass
class Instance:
    sandbox: Sandbox
    machine: MicroVm
    observer: Observer
    chores: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    # Clients' requests to its guest that are open, and when the last one ended.
    open_requests: int = 0
    idle_since: float = field(default_factory=time.monotonic)
    reclaimed_at: float = 0
    # Its VMM has stopped, and waits for room on the host's disk.
    lacks_room: bool = False
    # Why its VMM is being killed.
    fate: Ending | None = None

    @property
    def is_hibernating(self) -> bool:
        return self.sandbox.hibernated_at is not None

    @property
    def idle_seconds(self) -> float:
        return 0 if self.open_requests else time.monotonic() - self.idle_since

    @contextlib.contextmanager
    def serving_request(self) -> Iterator[None]:
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1
            self.idle_since = time.monotonic()


async def _ending_for(trouble: StopReason, machine: MicroVm) -> Ending:
    vm = machine.vm
    if trouble is StopReason.GUEST_SHUT_DOWN:
        return endings.SHUT_DOWN
    if trouble is StopReason.GUEST_PANICKED:
        console = (await vm.console())[-_PANIC_CHARACTERS:]
        log.warning("a guest that panicked last printed %r", console)
        return endings.GUEST_OUT_OF_MEMORY if _OUT_OF_MEMORY.search(console) else endings.PANICKED
    if trouble is StopReason.STORAGE_FAILED:
        return machine.explain(endings.STORAGE_FAILED)
    if await asyncio.to_thread(vm.jail.was_killed_for_memory):
        return endings.HOST_OUT_OF_MEMORY
    return machine.explain(Ending.of_loss(VmmError(f"its VMM ended ({vm.exit_summary()})")))


class Supervisor:
    def __init__(
        self,
        operations: KeyedExecutor,
        running: dict[str, Instance],
        expire: Callable[[Instance], Awaitable[None]],
        end: Callable[[Instance, Ending], Awaitable[None]],
    ) -> None:
        """The last two are called inside an operation."""
        self._operations, self._running = operations, running
        self._expire, self._end = expire, end
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.cancel()

    def add(self, running: Instance, observing_seconds: float) -> None:
        self._running[running.sandbox.id] = running
        if not running.is_hibernating:
            self.watch(running)
        self.set_alarm(running)
        self.begin_chore(running, "observer", running.observer.keep_observing(observing_seconds))

    def let_go(self, running: Instance) -> None:
        self._running.pop(running.sandbox.id, None)
        for task in running.chores.values():
            task.cancel()

    def is_current(self, running: Instance) -> bool:
        return self._running.get(running.sandbox.id) is running

    def end_chore(self, running: Instance, name: str) -> None:
        if name in running.chores:
            running.chores.pop(name).cancel()

    def begin_chore(self, running: Instance, name: str, chore: Coroutine[Any, Any, None]) -> None:
        self.end_chore(running, name)
        # It is no part of the request that happens to begin it.
        (context := Context()).run(logs.sandbox_id.set, running.sandbox.id)
        running.chores[name] = self._tasks.start(chore, f"{name} of {running.sandbox.id}", context)

    def set_alarm(self, running: Instance) -> None:
        async def expire() -> None:
            if self.is_current(running) and running.sandbox.ends_at <= now():
                await self._expire(running)

        async def wait() -> None:
            while self.is_current(running):
                await asyncio.sleep((running.sandbox.ends_at - now()) / 10**6)
                try:
                    await self._operations.run(running.sandbox.id, expire)
                except AenvError as error:
                    log.warning("sandbox %s is past its timeout: %s", running.sandbox.id, error)
                    await asyncio.sleep(_RETRY_SECONDS)

        self.begin_chore(running, "deadline", wait())

    def watch(self, running: Instance) -> None:
        vm, sandbox_id = running.machine.vm, running.sandbox.id

        async def react(trouble: StopReason) -> None:
            if not self.is_current(running) or not running.machine.runs_on(vm):
                return
            if trouble is StopReason.STORAGE_FULL:
                with contextlib.suppress(VmmError):
                    await vm.resume()
                await running.machine.envd.catch_up_clock()
                return
            ending = running.fate or await _ending_for(trouble, running.machine)
            log.warning("sandbox %s ended: %s", sandbox_id, ending)
            await self._end(running, ending)

        async def watch() -> None:
            with contextlib.suppress(ShuttingDown):
                while self.is_current(running):
                    trouble = await vm.wait_for_stop()
                    if trouble is StopReason.STORAGE_FULL:
                        log.warning("sandbox %s waits: the server's disk is full", sandbox_id)
                        running.lacks_room = True
                        try:
                            await asyncio.sleep(_RETRY_SECONDS)
                        finally:
                            running.lacks_room = False
                    await self._operations.run(sandbox_id, functools.partial(react, trouble))

        self.begin_chore(running, "watcher", watch())
