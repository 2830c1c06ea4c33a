"""What the benchmark drives: our server, or the stock VMM."""

from collections.abc import Sequence
from typing import Protocol, Self


class Guest(Protocol):
    async def run(self, command: str) -> str:
        """In a login shell, as the SDKs do. Returns its output, and raises if it fails."""

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def snapshot(self) -> None: ...

    async def snapshot_bytes(self) -> int:
        """What the latest snapshot added to the store."""

    async def fork(self, count: int) -> Sequence[Self]: ...

    async def kill(self) -> None:
        """Deletes its snapshots too."""


class Subject(Protocol):
    async def create(self) -> Guest: ...
