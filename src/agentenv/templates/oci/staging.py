"""Temporary directories for work on images. Nothing in them outlives the server."""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path

from agentenv.errors import TooLarge
from agentenv.storage.layers.store import as_storage_errors

_CHUNK_BYTES = 1 << 20


class Staging:
    """The parent of the temporary directories, which is emptied at each start."""

    def __init__(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(0o700)
        self._directory = directory

    @contextlib.asynccontextmanager
    async def room(self) -> AsyncIterator[Path]:
        """Yield a new directory, and remove it afterwards. An OSError becomes a StorageError."""
        path = self._directory / secrets.token_hex(8)
        try:
            with as_storage_errors("stage an image"):
                path.mkdir()
                yield path
        finally:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)


async def receive(content: AsyncIterable[bytes], path: Path, limit: int) -> None:
    """Write an upload to a file, or raise TooLarge past `limit` bytes."""
    with await asyncio.to_thread(path.open, "wb") as file:
        held, size = bytearray(), 0
        async for chunk in content:
            size += len(chunk)
            if size > limit:
                raise TooLarge(f"the upload is over {limit >> 20} MiB (machine.disk_size_mib)")
            held += chunk
            if len(held) >= _CHUNK_BYTES:
                await asyncio.to_thread(file.write, held)
                held.clear()
        await asyncio.to_thread(file.write, held)
