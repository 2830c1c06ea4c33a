"""Answers blockd when a guest reads a part of a layer that the node does not have."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from agentenv import wire
from agentenv.background import Tasks
from agentenv.errors import AenvError, RegistryUnreachable, RepositoryUnreachable, StorageError
from agentenv.host.processes import listen_at
from agentenv.storage.cache.layer_cache import LayerCache

log = logging.getLogger(__name__)

_LARGEST_REQUEST = 4096
_FORGOTTEN_SECONDS = 600
_RECENT_SECONDS = 30


class Fetcher:
    def __init__(self, cache: LayerCache, patience: float) -> None:
        self._cache, self._patience = cache, patience
        # For each layer that cannot be fetched: when that was first seen, and last.
        self._outages: dict[str, tuple[float, float]] = {}
        # The last read of each layer that was failed: when, and why.
        self._failures: dict[str, tuple[float, str]] = {}
        # How many requests are open for each layer.
        self._open: Counter[str] = Counter()
        self._tasks = Tasks()
        self._server: asyncio.Server | None = None

    async def start(self, socket_path: Path) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._answer(reader, writer), "a request of blockd's")

        self._server = await asyncio.start_unix_server(accept, sock=listen_at(socket_path))

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await self._tasks.cancel()

    def recent_failure(self, layer_ids: Iterable[str]) -> str | None:
        found = max(filter(None, map(self._failures.get, layer_ids)), default=None)
        return found[1] if found and found[0] > time.monotonic() - _RECENT_SECONDS else None

    def is_fetching(self, layer_ids: Iterable[str]) -> bool:
        return not self._open.keys().isdisjoint(layer_ids)

    def _is_past_patience(self, layer_id: str, cause: str) -> bool:
        now = time.monotonic()
        first, last = self._outages.get(layer_id, (now, now))
        # Nobody asked for a while, so this is another outage.
        first = now if now - last > _FORGOTTEN_SECONDS else first
        if first == now:
            log.warning("cannot fetch a part of layer %s, and its guests wait: %s", layer_id, cause)
        self._outages[layer_id] = first, now
        return now - first >= self._patience

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """With no answer, blockd asks again, and the guest waits. An error loses its sandbox."""
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            fields = wire.Fields((await wire.read_frame(reader, _LARGEST_REQUEST))[1])
            layer_id, answer = fields.text(), wire.OK
            self._open[layer_id] += 1
            try:
                await (await self._cache.copy_of(layer_id)).ensure(fields.number(), fields.number())
                self._outages.pop(layer_id, None)
            except (AenvError, OSError) as error:
                cause = str(error)
                if isinstance(error, OSError):
                    cause = str(StorageError.from_errno(error.errno, f"cannot cache: {error}"))
                may_pass = isinstance(error, RegistryUnreachable | RepositoryUnreachable | OSError)
                if may_pass and not self._is_past_patience(layer_id, cause):
                    return
                log.warning("cannot fetch a part of layer %s: %s", layer_id, cause)
                self._failures[layer_id], answer = (time.monotonic(), cause), wire.ERROR
            finally:
                self._open -= Counter([layer_id])
            if not writer.is_closing():
                writer.write(wire.frame(answer))
