"""A node's lease. While the node has none, nothing runs on it."""

import time
from typing import Any

from agentenv.cluster import nodes
from agentenv.storage.catalog.shared import SharedDatabase

# A node stops this share of its lease before anybody may give it up.
_MARGIN = 0.1


def _now() -> float:
    """Read a clock that goes on while the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    """The time until which the cluster is sure not to give a node up."""

    def __init__(self, database: SharedDatabase, node_id: str, seconds: float) -> None:
        self.seconds = seconds
        self._database = database
        self._node_id = node_id
        self._ends_at = 0.0

    @property
    def is_held(self) -> bool:
        """Whether the node may run guests now."""
        return _now() < self._ends_at

    async def renew(self, values: dict[str, Any], seconds: float | None = None) -> bool:
        """Renew the lease and save `values` in the node's row. Return False if it is too late."""
        began, length = _now(), seconds or self.seconds
        is_renewed = await self._database.attempt(
            lambda db: nodes.renew(db, self._node_id, length, values), is_urgent=True
        )
        self._ends_at = began + (1 - _MARGIN) * self.seconds if is_renewed else 0
        return is_renewed
