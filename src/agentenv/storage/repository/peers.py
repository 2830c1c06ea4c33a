"""Nodes serve each other chunks, over iroh. Nothing that a peer sends is trusted."""

import asyncio
import contextlib
import ctypes
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import iroh
from blake3 import blake3

from agentenv import wire
from agentenv.background import Tasks
from agentenv.config.storage import PeerSettings
from agentenv.errors import AenvError, HostError
from agentenv.storage.layers.copies import CHUNK, SEGMENT_CHUNKS
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import NodeDocument
from agentenv.storage.repository.packs import Pack
from agentenv.storage.repository.store import Repository
from agentenv.tasks import logging_failure

log = logging.getLogger(__name__)

ALPN = b"agentenv/chunks/1"

_MAX_PEERS_ASKED = 3
_AT_ONCE = 4
_MAX_REQUEST_BYTES = 4096
_MAX_ANSWER_BYTES = SEGMENT_CHUNKS * (CHUNK + 32)
_HOLDERS_SECONDS = 30
_REMEMBERED_LAYERS = 4096
_MEMBER_SECONDS = 600
_FIRST_BACKOFF_SECONDS = 15
_MAX_BACKOFF_SECONDS = 900

# It is given a digest, chunks' numbers, and whether to fetch those that it lacks.
Serve = Callable[[str, Sequence[int], bool], Awaitable[dict[int, bytes]]]


def _write_at_once(builder: Any, value: bytes) -> None:
    with builder._reserve(len(value)):
        start = ctypes.addressof(builder.rbuf.data.contents) + builder.rbuf.len if value else 0
        ctypes.memmove(start, bytes(value), len(value))


# The binding copies what is sent a byte at a time, in Python, at under 10 MB/s.
iroh.iroh_ffi._UniffiRustBufferBuilder.write = _write_at_once  # type: ignore[method-assign]


@dataclass
class _Peer:
    id: str
    connecting: asyncio.Task[iroh.Connection] | None = None
    failures: int = 0
    retry_at: float = 0
    # A request's timeout begins once it has a slot. Requests that may make the peer fetch have
    # slots of their own, or two nodes could each wait for the other.
    slots: dict[bool, asyncio.Semaphore] = field(
        default_factory=lambda: {each: asyncio.Semaphore(_AT_ONCE) for each in (False, True)}
    )


@dataclass
class _Holders:
    ids: set[str] = field(default_factory=set)
    listed_at: float = -math.inf
    listing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Peers:
    """This node's iroh endpoint, which serves chunks to other nodes and fetches from them."""

    def __init__(self, settings: PeerSettings, repository: Repository, serve: Serve) -> None:
        self._settings = settings
        self._repository = repository
        self._serve = serve
        self._peers: dict[str, _Peer] = {}
        self._holders: OrderedDict[str, _Holders] = OrderedDict()
        self._tasks = Tasks()
        self._endpoint: iroh.Endpoint
        self.id = ""

    async def open(self, secret: bytes) -> list[str]:
        """Start serving, and return the addresses at which other nodes can reach this one."""
        settings = self._settings
        options = iroh.EndpointOptions(
            preset=iroh.preset_minimal(),
            relay_mode=iroh.RelayMode.disabled(),
            bind_addr=settings.listen_addr,
            secret_key=secret,
            alpns=[ALPN],
        )
        try:
            self._endpoint = await iroh.Endpoint.bind(options)
        except iroh.IrohError as error:
            raise HostError(
                f"cannot serve peers on {settings.listen_addr}: {error.message()};"
                " set p2p.listen_addr to another"
            ) from None
        self.id = self._endpoint.id().to_bytes().hex()
        self._tasks.supervise(self._accept_forever, "accepting peers")
        return list(settings.advertise_addrs) or self._endpoint.addr().direct_addresses()

    async def close(self) -> None:
        """Stop serving, and close all connections."""
        await self._tasks.cancel()
        for peer in self._peers.values():
            if peer.connecting:
                peer.connecting.cancel()
        if self.id:
            await self._endpoint.close()

    async def _accept_forever(self) -> None:
        while incoming := await self._endpoint.accept_next():
            self._tasks.start(self._serve_connection(incoming), "a peer's connection")

    async def _serve_connection(self, incoming: iroh.Incoming) -> None:
        # An IrohError is how the end of a connection shows.
        with contextlib.suppress(iroh.IrohError):
            connection = await (await incoming.accept()).connect()
            peer_id = connection.remote_id().to_bytes().hex()
            checked_at = -math.inf
            try:
                while True:
                    stream = await connection.accept_bi()
                    if time.monotonic() > checked_at + _MEMBER_SECONDS:
                        # Only who can write to the repository can put a key there.
                        if not await self._repository.objects.exists(documents.NODES + peer_id):
                            log.warning("peer %s is no member, and was refused", peer_id)
                            return
                        checked_at = time.monotonic()
                    self._tasks.start(self._answer(peer_id, stream), "a peer's request")
            finally:
                connection.close(1, b"refused")

    async def _answer(self, peer_id: str, stream: iroh.BiStream) -> None:
        with contextlib.suppress(iroh.IrohError, wire.Malformed):
            fields = wire.Fields(await stream.recv().read_to_end(_MAX_REQUEST_BYTES))
            digest = fields.text()
            may_fetch = bool(fields.number())
            numbers = [fields.number() for _ in range(min(fields.number(), SEGMENT_CHUNKS))]
            if digest in self._holders:
                self._holders[digest].ids.add(peer_id)
            chunks: dict[int, bytes] = {}
            with logging_failure("serving chunks to a peer"):
                chunks = await self._serve(digest, sorted(set(numbers)), may_fetch)
            sending = stream.send()
            await sending.write_all(wire.pack(*chunks.items()))
            await sending.finish()

    async def holders(self, digest: str) -> set[str]:
        """Return the IDs of the other nodes that have pinned a layer."""
        holders = self._holders[digest] = self._holders.pop(digest, _Holders())
        if len(self._holders) > _REMEMBERED_LAYERS:
            self._holders.popitem(last=False)

        async def refresh() -> None:
            async with holders.listing:
                if time.monotonic() > holders.listed_at + _HOLDERS_SECONDS:
                    with logging_failure("listing a layer's holders"):
                        keys = await self._repository.keys(f"{documents.PINS}{digest}/")
                        holders.ids = {documents.pin_of(key)[1] for key in keys}
                    holders.listed_at = time.monotonic()

        # Only the first listing is waited for: while the repository is away, peers matter most.
        if holders.listed_at == -math.inf:
            await refresh()
        elif time.monotonic() > holders.listed_at + _HOLDERS_SECONDS:
            self._tasks.start(refresh(), "a layer's holders")
        return holders.ids - {self.id}

    async def _connect(self, peer_id: str) -> iroh.Connection:
        member = await self._repository.load(documents.NODES + peer_id, NodeDocument)
        if not member or not member.addresses:
            raise ConnectionRefusedError("it serves no peers")
        identity = iroh.EndpointId.from_bytes(bytes.fromhex(peer_id))
        async with asyncio.timeout(self._settings.timeout_secs):
            address = iroh.EndpointAddr(identity, None, member.addresses)
            return await self._endpoint.connect(address, ALPN)

    def _connection(self, peer: _Peer) -> asyncio.Task[iroh.Connection]:
        task = peer.connecting
        if not task or (task.done() and (task.exception() or task.result().close_reason())):
            task = peer.connecting = asyncio.create_task(self._connect(peer.id), name="a peer")
            # Its error is logged by the request that needs the connection, if one does.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _ask(
        self, peer: _Peer, pack: Pack, numbers: list[int], may_fetch: bool
    ) -> dict[int, bytes]:
        stream = await (await asyncio.shield(self._connection(peer))).open_bi()
        sending = stream.send()
        await sending.write_all(wire.pack(pack.packed.digest, may_fetch, numbers))
        await sending.finish()
        fields = wire.Fields(await stream.recv().read_to_end(_MAX_ANSWER_BYTES))
        chunks = {}
        while fields:
            number = fields.number()
            chunks[number] = fields.data()
        if not chunks.keys() <= set(numbers) or not await pack.are_sound(chunks):
            raise wire.Malformed("it sent wrong bytes")
        return chunks

    def _back_off(self, peer: _Peer, error: Exception) -> None:
        if peer.retry_at > time.monotonic():
            return
        peer.failures += 10 if isinstance(error, wire.Malformed) else 1
        seconds = min(_FIRST_BACKOFF_SECONDS << peer.failures - 1, _MAX_BACKOFF_SECONDS)
        peer.retry_at = time.monotonic() + seconds
        peer.connecting = None
        cause = error.message() if isinstance(error, iroh.IrohError) else str(error)
        level = logging.INFO if isinstance(error, ConnectionRefusedError) else logging.WARNING
        log.log(level, "peer %s is left out for %d s: %s", peer.id, seconds, cause or "it is slow")

    async def fetch(self, pack: Pack, numbers: Sequence[int]) -> dict[int, bytes]:
        """Fetch those of one segment's stored chunks that peers can supply quickly.

        All nodes rank a segment's holders alike. A chunk that nobody has is fetched by the first
        holder, so the repository is asked once. Such a request only goes up the ranks, and so never
        in a circle.
        """
        subject = f"{pack.packed.digest} {numbers[0] // SEGMENT_CHUNKS}"

        def rank(node_id: str) -> bytes:
            return blake3(f"{subject} {node_id}".encode()).digest()

        ids = sorted(await self.holders(pack.packed.digest), key=rank)
        peers = [self._peers.setdefault(peer_id, _Peer(peer_id)) for peer_id in ids]
        peers = [peer for peer in peers if peer.retry_at < time.monotonic()][:_MAX_PEERS_ASKED]
        for peer in peers:
            self._connection(peer)
        steps = [(peer, False) for peer in peers]
        steps += [(peer, True) for peer in peers[:1] if rank(peer.id) < rank(self.id)]
        found: dict[int, bytes] = {}
        for peer, may_fetch in steps:
            missing = [number for number in numbers if number not in found]
            if not missing:
                break
            async with peer.slots[may_fetch]:
                if peer.retry_at > time.monotonic():
                    continue
                try:
                    async with asyncio.timeout(self._settings.timeout_secs):
                        found |= await self._ask(peer, pack, missing, may_fetch)
                    peer.failures = 0
                except (iroh.IrohError, AenvError, OSError, ValueError) as error:
                    self._back_off(peer, error)
                    if isinstance(error, TimeoutError):
                        break
        return found
