"""Runs the operations that change sandboxes: each to its end, and one at a time on a sandbox."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from agentenv.config import CPUS
from agentenv.errors import ShuttingDown
from agentenv.host.tasks import cancel

T = TypeVar("T")

_LONGEST_TURN_SECONDS = 1


class Turns:
    """Lets only so many work at once. One that is slow, as for a fetch, makes way for the next."""

    def __init__(self) -> None:
        # More at once would only make each slower.
        self._free = asyncio.Semaphore(2 * CPUS)

    @contextlib.asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        await self._free.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._free.release)
            timer = asyncio.get_running_loop().call_later(_LONGEST_TURN_SECONDS, turn.close)
            turn.callback(timer.cancel)
            yield


class Operations:
    def __init__(self, *, is_open: bool = True) -> None:
        """Until it is open, operations wait."""
        self.is_open = asyncio.Event()
        if is_open:
            self.is_open.set()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._under_way: set[asyncio.Task[Any]] = set()
        self._shared: dict[str, asyncio.Task[Any]] = {}
        self._closed = False

    def lock(self, subject: str) -> asyncio.Lock:
        return self._locks.setdefault(subject, asyncio.Lock())

    async def run(self, subject: str, work: Callable[[], Awaitable[T]]) -> T:
        """Cancelling the caller does not stop the work: half of an operation is worse than all."""
        await self.is_open.wait()
        return await asyncio.shield(self._begin(subject, work))

    async def share(self, subject: str, work: Callable[[], Awaitable[T]]) -> T:
        """Like `run`, but those who ask meanwhile get the same outcome, even a failure."""
        if subject not in self._shared:
            self._shared[subject] = self._begin(subject, work)
            self._shared[subject].add_done_callback(lambda _: self._shared.pop(subject))
        task: asyncio.Task[T] = self._shared[subject]
        await asyncio.wait([task])
        if task.cancelled():
            raise ShuttingDown("the server is shutting down")
        return task.result()

    def _begin(self, subject: str, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        if self._closed:
            raise ShuttingDown("the server is shutting down")

        async def in_turn() -> T:
            async with self.lock(subject):
                return await work()

        task = asyncio.create_task(in_turn(), name=f"operation on {subject}")
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
        # Its caller may have gone.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def abandon(self) -> None:
        """Like `close`, for work that may be long and leaves nothing if it is stopped."""
        self._closed = True
        await cancel(*self._under_way)

    async def close(self) -> None:
        """Refuses new operations, and waits for the others."""
        self._closed = True
        if self._under_way:
            await asyncio.wait(self._under_way)
