"""Runs the operations that change sandboxes: each to its end, and one at a time on a sandbox."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agentenv.errors import ShuttingDown

T = TypeVar("T")


class Operations:
    def __init__(self, *, is_open: bool = True) -> None:
        """Until it is open, operations wait."""
        self.is_open = asyncio.Event()
        if is_open:
            self.is_open.set()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._under_way: set[asyncio.Task[Any]] = set()
        self._closed = False

    def lock(self, subject: str) -> asyncio.Lock:
        return self._locks.setdefault(subject, asyncio.Lock())

    async def run(self, subject: str, work: Callable[[], Awaitable[T]]) -> T:
        """Cancelling the caller does not stop the work: half of an operation is worse than all."""
        await self.is_open.wait()
        if self._closed:
            raise ShuttingDown("the server is shutting down")

        async def in_turn() -> T:
            async with self.lock(subject):
                return await work()

        task = asyncio.create_task(in_turn(), name=f"operation on {subject}")
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
        return await asyncio.shield(task)

    async def close(self) -> None:
        """Refuses new operations, and waits for the others."""
        self._closed = True
        if self._under_way:
            await asyncio.wait(self._under_way)
