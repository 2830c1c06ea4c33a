"""Background work that a catalog lists, and that is tried again until it is done."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from agentenv.errors import AenvError, ShuttingDown
from agentenv.host.tasks import cancel

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 30
_AT_ONCE = 8


class Backlog:
    def __init__(
        self,
        name: str,
        due: Callable[[], Awaitable[Sequence[str]]],
        work: Callable[[str], Awaitable[None]],
    ) -> None:
        """`work` does all that is left for one subject, which may be nothing."""
        self._name, self._due, self._work = name, due, work
        self._running: dict[str, asyncio.Task[None]] = {}
        # When each that has failed may be tried again, and how long that wait is.
        self._retries: dict[str, tuple[float, float]] = {}
        self._progress = asyncio.Event()

    async def run(self) -> None:
        try:
            while True:
                self._progress.clear()
                with contextlib.suppress(AenvError):
                    due, now = await self._due(), time.monotonic()
                    self._retries = {s: self._retries[s] for s in self._retries.keys() & due}
                    for subject in due:
                        is_rested = self._retries.get(subject, (now,))[0] <= now
                        if is_rested and len(self._running) < _AT_ONCE:
                            self._begin(subject)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._progress.wait()
        finally:
            await cancel(*self._running.values())

    def _begin(self, subject: str) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            del self._running[subject]
            if not task.cancelled() and (error := task.exception()):
                if subject not in self._retries:
                    trace = None if isinstance(error, AenvError) else error
                    log.warning("%s %s waits: %s", self._name, subject, error, exc_info=trace)
                last = self._retries.get(subject, (0, _FIRST_RETRY_SECONDS / 2))[1]
                wait = min(2 * last, _LONGEST_RETRY_SECONDS)
                self._retries[subject] = time.monotonic() + wait, wait
            else:
                self._retries.pop(subject, None)
                self._progress.set()

        if subject not in self._running:
            self._running[subject] = asyncio.ensure_future(self._work(subject))
            self._running[subject].add_done_callback(finish)
        return self._running[subject]

    async def finish(self, subject: str) -> None:
        """Does it now, due or not, and raises if that fails. Attempts go on all the same."""
        if earlier := self._running.get(subject):
            await asyncio.wait([earlier])
        await asyncio.wait([task := self._begin(subject)])
        if task.cancelled():
            raise ShuttingDown("the server is shutting down")
        task.result()
