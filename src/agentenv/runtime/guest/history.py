"""What is remembered of clients' commands, and of how long the host held a guest up."""

from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Stall:
    """The seconds for which the host held a guest up, by what the guest lacked."""

    cpu: float = 0
    storage: float = 0
    memory: float = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: own + vars(other)[name] for name, own in vars(self).items()})

    def __sub__(self, other: Self) -> Self:
        return type(self)(**{name: own - vars(other)[name] for name, own in vars(self).items()})

    @property
    def seconds(self) -> float:
        """The total of all causes."""
        return self.cpu + self.storage + self.memory

    def __str__(self) -> str:
        named = {"CPU": self.cpu, "storage": self.storage, "memory": self.memory}
        parts = (
            f"{seconds:.1f} s for {name}" for name, seconds in named.items() if seconds >= 0.05
        )
        return f"{self.seconds:.1f} s (it waited {', '.join(parts) or 'briefly'})"


@dataclass(frozen=True)
class CommandStarted:
    """The start of a client's command."""

    pid: int
    time: int
    arguments: list[str]
    user: str


@dataclass(frozen=True)
class CommandFinished:
    """The end of a client's command."""

    pid: int
    time: int
    status: Literal["exited", "signalled", "timed_out"]
    exit_code: int | None
    stalled_seconds: float
    # Whether it timed out after so long a stall that it might otherwise have finished.
    was_starved: bool = False
