"""VMMs that are started ahead of need."""

import asyncio
import collections
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from agentenv.errors import AenvError
from agentenv.host.tasks import Tasks, gather_all
from agentenv.vmm.interface import Vm

log = logging.getLogger(__name__)

V = TypeVar("V", bound=Vm)

# So that a replacement does not compete with the start that it is to replace.
_DELAY_SECONDS = 0.05
_RETRY_SECONDS = 10


class Spares(Generic[V]):
    def __init__(self, start: Callable[[], Awaitable[V]]) -> None:
        self._start = start
        self._ready: collections.deque[V] = collections.deque()
        self._dead: list[V] = []
        self._was_used = asyncio.Event()
        self._tasks = Tasks()

    def keep(self, count: int) -> None:
        self._tasks.start(self._refill(count), "spare VMMs")

    def take(self) -> V | None:
        self._was_used.set()
        while self._ready and self._ready[0].jail.process.exited.is_set():
            self._dead.append(self._ready.popleft())
        return self._ready.popleft() if self._ready else None

    async def _refill(self, count: int) -> None:
        while True:
            self._was_used.clear()
            try:
                while self._dead:
                    await self._dead[0].kill()
                    del self._dead[0]
                while len(self._ready) < count:
                    self._ready.append(await self._start())
            except AenvError as error:
                log.warning("cannot start a spare VMM: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            await self._was_used.wait()
            await asyncio.sleep(_DELAY_SECONDS)

    async def close(self) -> None:
        await self._tasks.cancel()
        await gather_all(*(vm.kill() for vm in (*self._ready, *self._dead)))
        self._ready.clear()
