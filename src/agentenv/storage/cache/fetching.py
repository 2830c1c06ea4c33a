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

_MAX_REQUEST_BYTES = 4096
_OUTAGE_GAP_SECONDS = 600
_RECENT_SECONDS = 30


class Fetcher:
    """The socket at which blockd asks for missing chunks. Outages are borne for `patience` s."""

    def __init__(self, cache: LayerCache, patience: float) -> None:
        self._cache = cache
        self._patience = patience
        # For each layer that cannot be fetched: when that was first seen, and last.
        self._outages: dict[str, tuple[float, float]] = {}
        # The last read of each layer that was failed: when, and why.
        self._failures: dict[str, tuple[float, str]] = {}
        # How many requests are open for each layer.
        self._open: Counter[str] = Counter()
        self._tasks = Tasks()
        self._server: asyncio.Server | None = None

    async def start(self, socket_path: Path) -> None:
        """Listen for blockd's requests."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._answer(reader, writer), "a request of blockd's")

        self._server = await asyncio.start_unix_server(accept, sock=listen_at(socket_path))

    async def close(self) -> None:
        """Stop listening, and abandon the requests that are open."""
        if self._server:
            self._server.close()
        await self._tasks.cancel()

    def recent_failure(self, layer_ids: Iterable[str]) -> str | None:
        """Return why a read of one of these layers has just failed, if one has."""
        found = max(filter(None, map(self._failures.get, layer_ids)), default=None)
        return found[1] if found and found[0] > time.monotonic() - _RECENT_SECONDS else None

    def is_fetching(self, layer_ids: Iterable[str]) -> bool:
        """Return whether a guest is waiting for one of these layers."""
        return not self._open.keys().isdisjoint(layer_ids)

    def _is_past_patience(self, layer_id: str, cause: str) -> bool:
        now = time.monotonic()
        first, last = self._outages.get(layer_id, (now, now))
        # Nobody asked for a while, so this is another outage.
        first = now if now - last > _OUTAGE_GAP_SECONDS else first
        if first == now:
            log.warning("cannot fetch a part of layer %s, and its guests wait: %s", layer_id, cause)
        self._outages[layer_id] = first, now
        return now - first >= self._patience

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one request. With no answer blockd asks again; an error loses the sandbox."""
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            fields = wire.Fields((await wire.read_frame(reader, _MAX_REQUEST_BYTES))[1])
            layer_id = fields.text()
            answer = wire.OK
            self._open[layer_id] += 1
            try:
                await (await self._cache.copy_of(layer_id)).ensure(fields.number(), fields.number())
                self._outages.pop(layer_id, None)
            except (AenvError, OSError) as error:
                cause = str(error)
                if isinstance(error, OSError):
                    cause = str(StorageError.from_errno(error.errno, f"cannot cache: {error}"))
                is_transient = isinstance(
                    error, RegistryUnreachable | RepositoryUnreachable | OSError
                )
                if is_transient and not self._is_past_patience(layer_id, cause):
                    return
                log.warning("cannot fetch a part of layer %s: %s", layer_id, cause)
                self._failures[layer_id] = (time.monotonic(), cause)
                answer = wire.ERROR
            finally:
                self._open -= Counter([layer_id])
            if not writer.is_closing():
                writer.write(wire.frame(answer))
