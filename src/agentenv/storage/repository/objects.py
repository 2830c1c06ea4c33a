"""What every backend offers.

Nothing needs conditional writes, which some S3 services lack. A read or a listing must show every
write that had finished before it began.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    key: str
    size: int
    # Unix seconds, by the backend's clock.
    modified: float
    # It changes with the content.
    etag: str


class ObjectStore(Protocol):
    """A key is lower-case words with slashes between them. Its `str` names it for people."""

    async def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """A negative `start` counts from the end. Raises NotFound. A short object gives less."""

    async def exists(self, key: str) -> bool: ...

    async def write(self, key: str, content: bytes) -> None:
        """Whole and durable, or not at all."""

    async def upload(self, key: str, pieces: AsyncIterator[bytes], most_bytes: int) -> None:
        """Like `write`, for what is too large to hold."""

    async def delete(self, key: str) -> None:
        """Harmless if there is none."""

    def list(self, prefix: str, after: str = "") -> AsyncGenerator[Entry, None]:
        """All under a prefix that ends in a slash, in the order of their keys."""
