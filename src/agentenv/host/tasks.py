"""Background work with an owner."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any, TypeVar

from agentenv.errors import ShuttingDown

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")


class Tasks:
    """Like a TaskGroup, but one task's failure is logged and leaves the others running."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(
        self, work: Coroutine[Any, Any, None], name: str, context: Context | None = None
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name=name, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("%s failed", task.get_name(), exc_info=task.exception())

    async def cancel(self) -> None:
        await cancel(*self._tasks)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Returns once they have stopped."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def unless(stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work, and raises, if the event is set first."""
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(working, stopping)
    if working.cancelled():
        raise ShuttingDown("stopped by a signal")
    return working.result()


async def gather_all(*work: Awaitable[T]) -> list[T]:
    """Like `asyncio.gather`, but nothing is still running when it raises."""
    futures = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]


async def each_of(work: Callable[[U], Awaitable[T]], items: Sequence[U], at_once: int) -> list[T]:
    """After a failure no more are begun, and those under way are finished."""
    results, waiting = dict[int, T](), list(reversed(range(len(items))))

    async def worker() -> None:
        try:
            while waiting:
                place = waiting.pop()
                results[place] = await work(items[place])
        finally:
            waiting.clear()

    await gather_all(*(worker() for _ in range(min(at_once, len(items)))))
    return [results[place] for place in range(len(items))]


@contextlib.asynccontextmanager
async def undone_on_failure(undo: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await undo()
        raise


async def in_thread(
    work: Callable[[], T], *, undo: Callable[[T], None] = lambda _: None, spoils: bool = False
) -> T:
    """Acquires something in a thread. A thread cannot be cancelled, so if the caller is, this
    waits for the result and undoes it. Work that `spoils` its thread gets one that ends with it."""
    own = ThreadPoolExecutor(1) if spoils else None
    future = asyncio.get_running_loop().run_in_executor(own, work)
    if own:
        own.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            undo(await future)
        raise
