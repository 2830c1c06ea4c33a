"""Things that are made ahead of need, as many as recent bursts have asked for."""

import collections
import time
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from agentenv.network.policy import Policy

# Requests this close together are one burst.
_BURST_SECONDS = 1


class Item(Protocol):
    @property
    def is_sound(self) -> bool: ...

    async def abandon(self) -> None: ...


T = TypeVar("T", bound=Item)


class Shelf(Generic[T]):
    def __init__(self, make: Callable[[Policy], Awaitable[T]], seconds: float) -> None:
        """It remembers demand for that many `seconds`."""
        self.make = make
        self.ready: collections.deque[T] = collections.deque()
        # The latest that was asked for. The next is likely the same.
        self.policy = Policy()
        self._seconds = seconds
        self._asked: collections.deque[float] = collections.deque()
        self._burst: collections.deque[float] = collections.deque()
        # When each burst was, and its size. Sizes fall from the left, where the largest is.
        self._peaks: collections.deque[tuple[float, int]] = collections.deque()

    def note_demand(self, policy: Policy) -> None:
        now, self.policy = time.monotonic(), policy
        self._asked.append(now)
        self._burst.append(now)
        while self._burst[0] < now - _BURST_SECONDS:
            self._burst.popleft()
        while self._peaks and self._peaks[-1][1] <= len(self._burst):
            self._peaks.pop()
        self._peaks.append((now, len(self._burst)))

    def forget_demand(self, before: float | None = None) -> None:
        before = time.monotonic() - self._seconds if before is None else before
        for times in (self._asked, self._burst):
            while times and times[0] <= before:
                times.popleft()
        while self._peaks and self._peaks[0][0] <= before:
            self._peaks.popleft()

    @property
    def requests(self) -> int:
        return len(self._asked)

    @property
    def peak(self) -> int:
        return self._peaks[0][1] if self._peaks else 0

    def take(self) -> T | None:
        item = next((each for each in self.ready if each.is_sound), None)
        if item:
            self.ready.remove(item)
        return item

    def take_surplus(self, wanted: int) -> list[T]:
        kept = [each for each in self.ready if each.is_sound][:wanted]
        surplus = [each for each in self.ready if each not in kept]
        self.ready = collections.deque(kept)
        return surplus
