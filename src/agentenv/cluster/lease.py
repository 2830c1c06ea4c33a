"""A node's lease. While it has none, nothing runs on it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from agentenv.cluster import nodes
from agentenv.errors import AenvError
from agentenv.storage.catalog.shared import SharedDatabase

log = logging.getLogger(__name__)

_LONGEST_REST_SECONDS = 2
# A node stops this share of its lease before anybody may give it up.
_MARGIN = 0.1
_TICK_SECONDS = 0.1


def _now() -> float:
    """It goes on while the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    def __init__(self, database: SharedDatabase, node_id: str, seconds: float) -> None:
        self._database, self._node_id, self.seconds = database, node_id, seconds
        self._ends_at = 0.0

    @property
    def is_held(self) -> bool:
        return _now() < self._ends_at

    async def renew(self, values: dict[str, Any], seconds: float | None = None) -> bool:
        """False if the node has been given up."""
        began, length = _now(), seconds or self.seconds
        is_renewed = await self._database.attempt(
            lambda db: nodes.renew(db, self._node_id, length, values), is_urgent=True
        )
        self._ends_at = began + (1 - _MARGIN) * self.seconds if is_renewed else 0
        return is_renewed

    async def keep(
        self, report: Callable[[], dict[str, Any]], join_again: Callable[[], Awaitable[None]]
    ) -> None:
        was_refused = is_given_up = False
        while True:
            try:
                # Until that has wholly succeeded, a renewal would let lost sandboxes go on.
                if is_given_up:
                    await join_again()
                    is_given_up = False
                if is_given_up := not await self.renew(report()):
                    continue
                was_refused = False
            except AenvError as error:
                if not was_refused:
                    log.warning("cannot renew the lease: %s", error)
                was_refused = True
            await asyncio.sleep(min(_LONGEST_REST_SECONDS, self.seconds / 10))

    async def guard(self, set_stopped: Callable[[bool], None]) -> None:
        """Guests are stopped and not killed, since it may be only the database that is away."""
        was_stopped = False
        while True:
            if (is_stopped := not self.is_held) != was_stopped:
                log.warning(
                    "the lease has run out, and guests are stopped"
                    if is_stopped
                    else "guests go on"
                )
            # Again and again, for VMMs that were being started.
            if is_stopped or was_stopped:
                set_stopped(is_stopped)
            was_stopped = is_stopped
            await asyncio.sleep(_TICK_SECONDS)
