"""Answers blockd when a guest reads a part of an overlaybd layer that is still in its registry."""

import asyncio
import collections
import contextlib
import functools
import logging
import time
from dataclasses import astuple

from sqlalchemy import Connection, insert, select

from agentenv import wire
from agentenv.catalog.schema import remote_layers
from agentenv.errors import AenvError, NotFound, RegistryUnreachable
from agentenv.host.processes import listen_at
from agentenv.host.tasks import Tasks
from agentenv.images import oci
from agentenv.images.logins import Login
from agentenv.images.references import Reference
from agentenv.images.registry import Registries, Repository
from agentenv.layers.blobs import Blob, Copy
from agentenv.snapshots.store import SnapshotStore

log = logging.getLogger(__name__)

_LARGEST_REQUEST = 4096
_OPEN_LAYERS = 256


def note_origin(db: Connection, layer_id: str, origin: Repository, blob: oci.Descriptor) -> None:
    values = {"reference": astuple(origin.reference), "digest": blob.digest, "size": blob.size}
    login = astuple(origin.login) if origin.login else None
    db.execute(insert(remote_layers), {"layer_id": layer_id, "login": login, **values})


class Fetcher:
    def __init__(self, store: SnapshotStore, registries: Registries) -> None:
        self._store, self._registries = store, registries
        # Least recently used first.
        self._copies: collections.OrderedDict[str, Copy] = collections.OrderedDict()
        self._opening: collections.defaultdict[str, asyncio.Lock] = collections.defaultdict(
            asyncio.Lock
        )
        # For each layer whose registry is away: when that was first seen, and last.
        self._outages: dict[str, tuple[float, float]] = {}
        self._tasks = Tasks()
        self._server: asyncio.Server

    async def start(self) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._answer(reader, writer), "a request of blockd's")

        listener = listen_at(self._store.layers.blockd.fetcher_socket)
        self._server = await asyncio.start_unix_server(accept, sock=listener)

    async def close(self) -> None:
        self._server.close()
        await self._tasks.cancel()
        for copy in self._copies.values():
            await copy.close()

    async def _copy(self, layer_id: str) -> Copy:
        async with self._opening[layer_id]:
            if layer_id not in self._copies:
                query = select(remote_layers).where(remote_layers.c.layer_id == layer_id)
                if not (
                    row := await self._store.database.run(lambda db: db.execute(query).first())
                ):
                    raise NotFound("the catalog does not say where it is")
                login = Login(*row.login) if row.login else None
                origin = self._registries.open(Reference(*row.reference), login)
                blob = await Blob.open(functools.partial(origin.read, row.digest), row.size)
                path = self._store.layers.path(layer_id)
                self._copies[layer_id] = await asyncio.to_thread(Copy, path, blob)
        self._copies.move_to_end(layer_id)
        if len(self._copies) > _OPEN_LAYERS:
            self._copies.popitem(last=False)
        return self._copies[layer_id]

    def _is_past_patience(self, layer_id: str) -> bool:
        now, patience = time.monotonic(), self._registries.settings.fetch_patience_secs
        first, last = self._outages.get(layer_id, (now, now))
        # Nobody asked for a while, so this is another outage.
        first = now if now - last > max(patience, 600) else first
        self._outages[layer_id] = first, now
        return now - first >= patience

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """With no answer, blockd asks again, and the guest waits. An error loses its sandbox."""
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            fields = wire.Fields((await wire.read_frame(reader, _LARGEST_REQUEST))[1])
            layer_id, answer = fields.text(), wire.OK
            try:
                await (await self._copy(layer_id)).ensure(fields.number(), fields.number())
                self._outages.pop(layer_id, None)
            except (AenvError, OSError) as error:
                log.warning("cannot fetch a part of layer %s: %s", layer_id, error)
                may_pass = isinstance(error, RegistryUnreachable | OSError)
                if may_pass and not self._is_past_patience(layer_id):
                    return
                answer = wire.ERROR
            if not writer.is_closing():
                writer.write(wire.frame(answer))
