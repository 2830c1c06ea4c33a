"""Tools for concurrent work that asyncio lacks: undoing, cancelling, limiting and serializing."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from agentenv.config import CPUS
from agentenv.errors import AenvError, ShuttingDown

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

_MAX_SLOT_SECONDS = 1


def log_failure(what: str, error: BaseException) -> None:
    """Log an error that has no caller to go to. Only an unexpected error gets a traceback."""
    if isinstance(error, AenvError):
        log.warning("%s failed: %s", what, error)
    else:
        log.error("%s failed", what, exc_info=error)


@contextlib.contextmanager
def logging_failure(what: str) -> Iterator[None]:
    """Log an error of the body and carry on, for a step whose failure must not stop the next."""
    try:
        yield
    except Exception as error:
        log_failure(what, error)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancel the tasks, and return once they have stopped."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def cancel_on(stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, but cancel it and raise ShuttingDown if the event is set first."""
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(working, stopping)
    if working.cancelled():
        raise ShuttingDown("stopped by a signal")
    return working.result()


async def shield(task: asyncio.Task[T]) -> T:
    """Wait for a task that goes on if the caller is cancelled. Its failure is then logged."""

    def report(_: object) -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            log_failure(f"{task.get_name()}, whose caller has gone,", error)

    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.add_done_callback(report)
        raise
    if task.cancelled():
        raise ShuttingDown("the server is shutting down")
    return task.result()


async def gather_all(*work: Awaitable[T]) -> list[T]:
    """Run all of `work` to its end, and only then raise the first failure."""
    futures = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]


async def map_bounded(
    work: Callable[[U], Awaitable[T]], items: Sequence[U], at_once: int
) -> list[T]:
    """Apply `work` to the items, at most `at_once` at a time, and return the results in order.

    After a failure no more items are begun, and those under way are finished.
    """
    results: dict[int, T] = {}
    waiting = list(reversed(range(len(items))))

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
    """Call `undo` if the body raises or is cancelled. The body's error is the one raised."""
    try:
        yield
    except BaseException:
        with logging_failure("undoing a failed step"):
            await undo()
        raise


async def in_thread(
    work: Callable[[], T],
    *,
    undo: Callable[[T], None] = lambda _: None,
    dedicated_thread: bool = False,
) -> T:
    """Acquire something in a thread, without leaking it if the caller is cancelled.

    A thread cannot be cancelled, so this waits for the result and passes it to `undo`. Work that
    changes its thread for good, as by entering a namespace, needs a `dedicated_thread`.
    """
    executor = ThreadPoolExecutor(1) if dedicated_thread else None
    future = asyncio.get_running_loop().run_in_executor(executor, work)
    if executor:
        executor.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with logging_failure("undoing a cancelled step"):
            undo(await future)
        raise


class ConcurrencyLimiter:
    """A semaphore whose slots expire, so that a holder that waits for a download blocks nobody."""

    def __init__(self) -> None:
        # More at once would only make each slower.
        self._free = asyncio.Semaphore(2 * CPUS)

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait for a slot, and keep it until the body ends or a second has passed."""
        await self._free.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._free.release)
            timer = asyncio.get_running_loop().call_later(_MAX_SLOT_SECONDS, held.close)
            held.callback(timer.cancel)
            yield


class KeyedExecutor:
    """Runs operations to their end, one at a time for each key.

    Cancelling a caller does not stop its operation, since half of an operation is worse than all.
    """

    def __init__(self, *, is_open: bool = True) -> None:
        # Until this is set, operations wait.
        self.is_open = asyncio.Event()
        if is_open:
            self.is_open.set()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._under_way: set[asyncio.Task[Any]] = set()
        self._shared: dict[str, asyncio.Task[Any]] = {}
        self._is_closed = False

    def lock(self, key: str) -> asyncio.Lock:
        """Return the lock that an operation with this key holds."""
        return self._locks.setdefault(key, asyncio.Lock())

    async def run(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` once the earlier operations with this key have ended."""
        await self.is_open.wait()
        return await shield(self._begin(key, work))

    async def single_flight(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work`, and give its outcome also to all who ask for this key meanwhile."""
        await self.is_open.wait()
        if key not in self._shared:
            self._shared[key] = self._begin(key, work)
            self._shared[key].add_done_callback(lambda _: self._shared.pop(key))
        task: asyncio.Task[T] = self._shared[key]
        return await shield(task)

    def _begin(self, key: str, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        if self._is_closed:
            raise ShuttingDown("the server is shutting down")

        async def locked() -> T:
            async with self.lock(key):
                return await work()

        task = asyncio.create_task(locked(), name=f"an operation on {key}")
        self._under_way.add(task)
        task.add_done_callback(self._under_way.discard)
        return task

    async def abandon(self) -> None:
        """Refuse new operations, and cancel those under way. It suits long work with no effect."""
        self._is_closed = True
        await cancel(*self._under_way)

    async def close(self) -> None:
        """Refuse new operations, and wait for those under way."""
        self._is_closed = True
        if self._under_way:
            await asyncio.wait(self._under_way)
