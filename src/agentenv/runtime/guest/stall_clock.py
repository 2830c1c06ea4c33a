"""The time for which the host has held one guest up, which is not its workload's to answer for."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

_CAUSES = {"cpu": "CPU", "storage": "storage", "memory": "memory", "stopped": "its node"}


@dataclass(frozen=True)
class Stall:
    """The seconds for which the host held a guest up, by what the guest lacked."""

    cpu: float = 0
    storage: float = 0
    memory: float = 0
    # Its VMM was stopped by a signal, as when the node has lost its lease.
    stopped: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: own + vars(other)[name] for name, own in vars(self).items()})

    def __sub__(self, other: Self) -> Self:
        return type(self)(**{name: own - vars(other)[name] for name, own in vars(self).items()})

    @property
    def seconds(self) -> float:
        """The total of all causes."""
        return self.cpu + self.frozen_seconds

    @property
    def frozen_seconds(self) -> float:
        """The time in which the guest stood still, and was not merely sharing a CPU."""
        return self.storage + self.memory + self.stopped

    def at_most(self, seconds: float) -> Self:
        """Return this stall, scaled down if it is longer than `seconds`."""
        if self.seconds <= seconds:
            return self
        share = seconds / self.seconds
        return type(self)(**{name: own * share for name, own in vars(self).items()})

    def __str__(self) -> str:
        parts = (
            f"{seconds:.1f} s for {_CAUSES[name]}"
            for name, seconds in vars(self).items()
            if seconds >= 0.05
        )
        return f"{self.seconds:.1f} s (it waited {', '.join(parts) or 'briefly'})"


class _Freeze(NamedTuple):
    cause: str
    since: float
    is_owed: bool


class StallClock:
    """Adds up one guest's stalls: those that the server causes, and those that it samples.

    Some stalls are *owed*: the sandbox's own timeout is put off by that much.
    """

    def __init__(self) -> None:
        self._total = Stall()
        self._freeze: _Freeze | None = None
        self._owed_seconds = 0.0
        self._fair_commands = 0

    @property
    def total(self) -> Stall:
        """All stalls so far."""
        if not self._freeze:
            return self._total
        return self._total + Stall(**{self._freeze.cause: time.monotonic() - self._freeze.since})

    @property
    def is_frozen(self) -> bool:
        """Whether the server has stopped the guest, or taken its VMM away."""
        return self._freeze is not None

    def freeze(self, cause: Literal["storage", "memory"], *, is_owed: bool = False) -> None:
        """Count all time from now until `thaw` as a stall."""
        self.thaw()
        self._freeze = _Freeze(cause, time.monotonic(), is_owed)

    def thaw(self) -> None:
        """End a freeze, if there is one."""
        if self._freeze and self._freeze.is_owed:
            self._owed_seconds += time.monotonic() - self._freeze.since
        self._total, self._freeze = self.total, None

    def add(self, stall: Stall) -> None:
        """Count a stall that has been sampled."""
        self._total += stall
        self._owed_seconds += stall.seconds if self._fair_commands else stall.frozen_seconds

    @contextlib.contextmanager
    def owing_cpu(self) -> Iterator[None]:
        """Owe the waits for a CPU too, while a command runs whose timeout leaves them out."""
        self._fair_commands += 1
        try:
            yield
        finally:
            self._fair_commands -= 1

    @property
    def owed_seconds(self) -> float:
        """The stalls that the sandbox's deadline does not allow for yet."""
        return self._owed_seconds

    def repay(self, seconds: float) -> None:
        """Note that the sandbox's deadline has been put off by this much."""
        self._owed_seconds = max(0, self._owed_seconds - seconds)


class Stopwatch:
    """The time since some moment, and how much of it the host withheld from a guest."""

    def __init__(self, clock: StallClock) -> None:
        self._clock = clock
        self._began = time.monotonic()
        self._earlier = clock.total

    @property
    def seconds(self) -> float:
        """The time that has passed."""
        return time.monotonic() - self._began

    @property
    def stall(self) -> Stall:
        """The part that was withheld. A sample can reach back to before the start."""
        return (self._clock.total - self._earlier).at_most(self.seconds)

    @property
    def granted_seconds(self) -> float:
        """The part in which the guest could run."""
        return self.seconds - self.stall.seconds
