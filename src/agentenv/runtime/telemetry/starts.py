"""Counts how many sandboxes each key has started on this node, and how long it waited for them."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from agentenv.storage.catalog import owners

SLOT_SECONDS = 10
KEPT_SECONDS = 24 * 3600


@dataclass
class StartCount:
    """The starts that ended in some span of time. The waits are those of the successful ones."""

    started: int = 0
    failed: int = 0
    total_wait_seconds: float = 0
    longest_wait_seconds: float = 0

    def add(self, other: "StartCount") -> None:
        """Add other starts to these."""
        self.started += other.started
        self.failed += other.failed
        self.total_wait_seconds += other.total_wait_seconds
        self.longest_wait_seconds = max(self.longest_wait_seconds, other.longest_wait_seconds)


class StartLog:
    """The starts of the last day, in slots of ten seconds. It is lost when the server stops."""

    def __init__(self) -> None:
        # By the Unix time at which a slot begins, oldest first, and then by owner.
        self._slots: dict[int, defaultdict[str, StartCount]] = {}

    @contextlib.contextmanager
    def counting(self, owner: str) -> Iterator[None]:
        """Count the body as one start, which has failed if the body raises."""
        began = time.monotonic()
        try:
            yield
        except Exception:
            self._add(owner, StartCount(failed=1))
            raise
        wait = time.monotonic() - began
        self._add(owner, StartCount(1, 0, wait, wait))

    def _add(self, owner: str, count: StartCount) -> None:
        slot = int(time.time()) // SLOT_SECONDS * SLOT_SECONDS
        self._slots.setdefault(slot, defaultdict(StartCount))[owner].add(count)
        while (oldest := next(iter(self._slots))) < slot - KEPT_SECONDS:
            del self._slots[oldest]

    def by_interval(self, since: int, seconds: int) -> dict[int, StartCount]:
        """Add up the starts that the caller may see, by the Unix time of each interval's start."""
        counts = defaultdict[int, StartCount](StartCount)
        for slot, by_owner in self._slots.items():
            for owner, count in by_owner.items():
                if slot >= since and owners.may_see(owner):
                    counts[slot // seconds * seconds].add(count)
        return counts
