"""Background work: tasks that have an owner, supervised loops, and queues that retry."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import Context
from typing import Any

from agentenv.errors import AenvError, ShuttingDown
from agentenv.tasks import cancel, log_failure, logging_failure

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1
# A restarted loop counts as healthy once it has run for this long.
_PROBATION_SECONDS = 5
_FIRST_CLEANUP_RETRY_SECONDS = 0.02

_POLL_SECONDS = 1
_FIRST_RETRY_SECONDS = 2
_MAX_RETRY_SECONDS = 30
_AT_ONCE = 8
# A long queue takes longer to list, and must still leave the catalog to others.
_REST_PER_LISTING, _MAX_REST_SECONDS = 20, 5

_failing: dict[asyncio.Task[Any] | None, str] = {}


def failing_loops() -> list[str]:
    """Name the loops that have raised an unexpected error and have not recovered since."""
    return sorted(_failing.values())


class Tasks:
    """Owns background tasks. Unlike in a TaskGroup, one task's failure is only logged."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(
        self, work: Coroutine[Any, Any, None], name: str, context: Context | None = None
    ) -> asyncio.Task[None]:
        """Run `work` once. The log says "`name` failed" if it raises."""
        task = asyncio.create_task(work, name=name, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def every(
        self,
        seconds: float | Callable[[], float],
        work: Callable[[], Awaitable[object]],
        name: str,
        context: Context | None = None,
    ) -> asyncio.Task[None]:
        """Call `work` again and again, sleeping before each call. No error ends the loop.

        An AenvError is an expected failure, such as a full disk, and is logged. Any other error
        also puts the loop in `failing_loops` until a call succeeds.
        """
        return self.start(_repeat(seconds, work, name), name, context or Context())

    def supervise(
        self, loop: Callable[[], Awaitable[object]], name: str, context: Context | None = None
    ) -> asyncio.Task[None]:
        """Run a loop that waits for its own events, and start it again whenever it raises.

        Errors are treated as in `every`. A loop that returns is not started again.
        """
        return self.start(_restart_on_error(loop, name), name, context or Context())

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        _failing.pop(task, None)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ShuttingDown):
            log_failure(task.get_name(), error)

    def cancel_soon(self) -> None:
        """Cancel all tasks without waiting for them."""
        for task in self._tasks:
            task.cancel()

    async def join(self) -> None:
        """Wait until all tasks have ended by themselves."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        """Cancel all tasks, and return once they have stopped."""
        await cancel(*self._tasks)


def _note_failure(name: str, error: Exception, previous: str) -> str:
    """Log a loop's error unless it repeats the previous one, and return it for that comparison."""
    if not isinstance(error, AenvError):
        _failing[asyncio.current_task()] = name
    if repr(error) != previous and not isinstance(error, ShuttingDown):
        log_failure(name, error)
    return repr(error)


async def _repeat(
    seconds: float | Callable[[], float], work: Callable[[], Awaitable[object]], name: str
) -> None:
    previous = ""
    while True:
        await asyncio.sleep(seconds() if callable(seconds) else seconds)
        try:
            await work()
        except Exception as error:
            previous = _note_failure(name, error, previous)
        else:
            previous = ""
            _failing.pop(asyncio.current_task(), None)


async def _restart_on_error(loop: Callable[[], Awaitable[object]], name: str) -> None:
    previous, task = "", asyncio.current_task()
    while True:
        probation = asyncio.get_running_loop().call_later(
            _PROBATION_SECONDS, _failing.pop, task, None
        )
        try:
            await loop()
            return
        except Exception as error:
            previous = _note_failure(name, error, previous)
        finally:
            probation.cancel()
        await asyncio.sleep(_RESTART_SECONDS)


class Cleanup:
    """Runs steps that must happen in the end, such as freeing a resource, but must never raise."""

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._unfinished: list[tuple[Callable[[], Awaitable[object]], str]] = []

    def __len__(self) -> int:
        return len(self._unfinished)

    async def insist(self, step: Callable[[], Awaitable[object]], name: str) -> None:
        """Take a repeatable step now. If it fails or is cancelled, retry it until it succeeds."""
        try:
            await step()
        except asyncio.CancelledError:
            self._postpone(step, name, "")
            raise
        except Exception as error:
            log_failure(name, error)
            self._postpone(step, name, repr(error))

    def _postpone(self, step: Callable[[], Awaitable[object]], name: str, failure: str) -> None:
        self._unfinished.append((step, name))
        self._tasks.start(self._retry(step, name, failure), name, Context())

    async def _retry(self, step: Callable[[], Awaitable[object]], name: str, previous: str) -> None:
        seconds = _FIRST_CLEANUP_RETRY_SECONDS
        while True:
            await asyncio.sleep(seconds)
            try:
                await step()
                break
            except Exception as error:
                previous = _note_failure(name, error, previous)
                seconds = min(2 * seconds, _RESTART_SECONDS)
        self._unfinished.remove((step, name))

    async def finish(self) -> None:
        """Try each unfinished step for the last time. The next server removes what is left."""
        await self._tasks.cancel()
        while self._unfinished:
            step, name = self._unfinished.pop(0)
            with logging_failure(name):
                await step()


class RetryQueue:
    """Work that a catalog lists, and that is tried again, with backoff, until it is done."""

    def __init__(
        self,
        name: str,
        due: Callable[[], Awaitable[Sequence[str]]],
        work: Callable[[str], Coroutine[Any, Any, None]],
    ) -> None:
        """`due` lists the subjects. `work` does all that is left for one, which may be nothing."""
        self.name = name
        self._due, self._work = due, work
        self._running: dict[str, asyncio.Task[None]] = {}
        # For each subject that has failed: when it may be tried again, and how long that wait is.
        self._retries: dict[str, tuple[float, float]] = {}

    async def run(self) -> None:
        """Work through the queue for ever. Give this method to `Tasks.supervise`."""
        try:
            while True:
                await self._run_once()
        finally:
            await cancel(*self._running.values())

    async def _run_once(self) -> None:
        began = time.monotonic()
        try:
            due = await self._due()
        except AenvError as error:
            # Raising would cancel the work under way, which may not need the catalog yet.
            log_failure(f"listing the work for {self.name}", error)
            await asyncio.sleep(_MAX_REST_SECONDS)
            return
        now = time.monotonic()
        self._retries = {subject: self._retries[subject] for subject in self._retries.keys() & due}
        waiting = {subject for subject, (retry_at, _) in self._retries.items() if retry_at > now}
        ready = [each for each in due if each not in waiting and each not in self._running]
        for subject in ready:
            while len(self._running) >= _AT_ONCE:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            self._begin(subject)
        rest = min(_MAX_REST_SECONDS, _REST_PER_LISTING * (now - began))
        await asyncio.sleep(max(rest, _POLL_SECONDS / 10 if ready else _POLL_SECONDS))

    def _begin(self, subject: str) -> asyncio.Task[None]:
        if subject not in self._running:
            # It is the node's work, whoever has asked for it, so it gets an empty context.
            task = asyncio.create_task(self._work(subject), context=Context())
            task.add_done_callback(lambda _: self._on_done(subject, task))
            self._running[subject] = task
        return self._running[subject]

    def _on_done(self, subject: str, task: asyncio.Task[None]) -> None:
        del self._running[subject]
        error = None if task.cancelled() else task.exception()
        if not error:
            self._retries.pop(subject, None)
            return
        if subject in self._retries:
            wait = min(2 * self._retries[subject][1], _MAX_RETRY_SECONDS)
        else:
            wait = _FIRST_RETRY_SECONDS
            trace = None if isinstance(error, AenvError) else error
            log.warning("%s %s waits: %s", self.name, subject, error, exc_info=trace)
        self._retries[subject] = time.monotonic() + wait, wait

    async def finish(self, subject: str) -> None:
        """Do a subject's work now, due or not. If that fails it raises, and attempts go on."""
        earlier = self._running.get(subject)
        if earlier:
            await asyncio.wait([earlier])
        task = self._begin(subject)
        await asyncio.wait([task])
        if task.cancelled():
            raise ShuttingDown("the server is shutting down")
        task.result()
