"""What every backend offers.

Nothing needs conditional writes, which some S3 services lack. A read or a listing must show every
write that had finished before it began.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    """An object in a listing."""

    key: str
    size: int
    # Unix seconds, by the backend's clock.
    modified: float
    # It changes with the content.
    etag: str


class ObjectStore(Protocol):
    """A backend. Keys are lower-case words joined by slashes. Its `str` names it in messages."""

    async def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Read up to `length` bytes, or raise NotFound. A negative `start` counts from the end."""

    async def exists(self, key: str) -> bool:
        """Return whether there is an object under `key`."""

    async def write(self, key: str, content: bytes) -> None:
        """Write an object atomically and durably."""

    async def upload(self, key: str, pieces: AsyncIterator[bytes], max_bytes: int) -> None:
        """Write an object that is too large to hold in memory, atomically and durably."""

    async def delete(self, key: str) -> None:
        """Delete an object, if it exists."""

    def list(self, prefix: str, after: str = "") -> AsyncGenerator[Entry, None]:
        """Yield the objects under a prefix that ends in a slash, in the order of their keys."""
