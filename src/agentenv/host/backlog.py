"""Background work that a catalog lists, and that is tried again until it is done."""

import asyncio
import contextlib
import logging
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import Context
from typing import Any

from agentenv.errors import AenvError, ShuttingDown
from agentenv.host.tasks import cancel

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 30
_AT_ONCE = 8
# A long list takes longer to look through, and must still leave the catalog to others.
_REST_PER_LOOK, _LONGEST_REST_SECONDS = 20, 5


class Backlog:
    def __init__(
        self,
        name: str,
        due: Callable[[], Awaitable[Sequence[str]]],
        work: Callable[[str], Coroutine[Any, Any, None]],
    ) -> None:
        """`work` does all that is left for one subject, which may be nothing."""
        self._name, self._due, self._work = name, due, work
        self._running: dict[str, asyncio.Task[None]] = {}
        # When each that has failed may be tried again, and how long that wait is.
        self._retries: dict[str, tuple[float, float]] = {}

    async def run(self) -> None:
        try:
            while True:
                began, due = time.monotonic(), list[str]()
                with contextlib.suppress(AenvError):
                    due += await self._due()
                    self._retries = {s: self._retries[s] for s in self._retries.keys() & due}
                now = time.monotonic()
                rested = [s for s in due if self._retries.get(s, (now,))[0] <= now]
                for subject in (fresh := [s for s in rested if s not in self._running]):
                    while len(self._running) >= _AT_ONCE:
                        await asyncio.wait(self._running.values(), return_when=FIRST_COMPLETED)
                    self._begin(subject)
                rest = min(_LONGEST_REST_SECONDS, _REST_PER_LOOK * (now - began))
                await asyncio.sleep(max(rest, _POLL_SECONDS / 10 if fresh else _POLL_SECONDS))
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

        if subject not in self._running:
            # It is the node's work, whoever has asked for it.
            self._running[subject] = asyncio.create_task(self._work(subject), context=Context())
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
