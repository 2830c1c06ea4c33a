"""What the benchmark drives: our server, the stock VMM, or the bare one."""

from collections.abc import Sequence
from typing import Protocol, Self

# Between two steps, so that the one does not run into the other.
QUIET_SECONDS = 0.2


class Guest(Protocol):
    async def run(self, command: str) -> str:
        """In a login shell, as the SDKs do. Returns its output, and raises if it fails."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def snapshot(self) -> None: ...

    async def make_durable(self) -> None:
        """Waits until the latest pause or snapshot would survive a crash of the host."""

    async def snapshot_bytes(self) -> int:
        """What the latest snapshot added to the store."""

    async def fork(self, count: int) -> Sequence[Self]: ...

    async def kill(self) -> None:
        """Deletes its snapshots too."""


class Subject(Protocol):
    async def create(self) -> Guest: ...

    async def settle(self) -> None:
        """Waits for what it does between requests."""
