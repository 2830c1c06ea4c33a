"""Room for work that is under way. Nothing in it outlives the server."""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path

from agentenv.errors import TooLarge
from agentenv.storage.layers.store import as_storage_errors

_PIECE = 1 << 20


class Staging:
    def __init__(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(0o700)
        self._directory = directory

    @contextlib.asynccontextmanager
    async def room(self) -> AsyncIterator[Path]:
        path = self._directory / secrets.token_hex(8)
        try:
            with as_storage_errors("stage an image"):
                path.mkdir()
                yield path
        finally:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)


async def receive(content: AsyncIterable[bytes], path: Path, limit: int) -> None:
    with await asyncio.to_thread(path.open, "wb") as file:
        held, size = bytearray(), 0
        async for piece in content:
            if (size := size + len(piece)) > limit:
                raise TooLarge(f"the upload is over {limit >> 20} MiB (machine.disk_size_mib)")
            held += piece
            if len(held) >= _PIECE:
                await asyncio.to_thread(file.write, held)
                held.clear()
        await asyncio.to_thread(file.write, held)
