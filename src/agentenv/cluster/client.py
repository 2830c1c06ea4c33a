"""HTTP connections to nodes, each of which has proved which node it leads to."""

import asyncio
import collections
import contextlib
import functools
import hmac
import json
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import h11

from agentenv.cluster import auth
from agentenv.cluster.auth import ClusterAuth
from agentenv.cluster.nodes import NodeRecord
from agentenv.errors import NodeConnectionLost, NodeError, NodeUnreachable

Headers = Sequence[tuple[bytes, bytes]]

_CONNECT_SECONDS, _HELLO_SECONDS = 3, 15
_MAX_IDLE = 32
_READ_BYTES = 256 * 1024
# A command may be silent for days, so only the kernel's probes can tell that its node has gone.
_PROBES = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 12}


@functools.cache
def _context(authority: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority)
    # A node's own authority signs nothing else, and may not know the address that it is reached at.
    context.check_hostname = not authority
    return context


class NodeConnection:
    """One HTTP/1.1 connection to a node. Its failures are raised as NodeConnectionLost."""

    def __init__(
        self, member: NodeRecord, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.member = member
        self.reader = reader
        self.writer = writer
        self.http = h11.Connection(h11.CLIENT)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, h11.RemoteProtocolError) as error:
            raise NodeConnectionLost(f"the connection to {self.member} broke: {error}") from None

    async def send(self, *events: h11.Event) -> None:
        """Send parts of a request."""
        with self._translating():
            for event in events:
                self.writer.writelines(self.http.send_with_data_passthrough(event) or ())
            await self.writer.drain()

    async def next(self) -> object:
        """Return the next part of the response."""
        with self._translating():
            while (event := self.http.next_event()) is h11.NEED_DATA:
                data = await self.reader.read(_READ_BYTES)
                if not data and self.http.their_state is h11.SEND_RESPONSE:
                    raise ConnectionResetError("there was no answer")
                self.http.receive_data(data)
        if isinstance(event, h11.ConnectionClosed):
            raise NodeConnectionLost(f"{self.member} closed the connection")
        return event

    async def exchange(self, request: h11.Request, body: bytes) -> tuple[h11.Response, bytes]:
        """Send a whole request, and return the response's head and body."""
        await self.send(request, h11.Data(body), h11.EndOfMessage())
        head = await self.next()
        content = b""
        assert isinstance(head, h11.Response)
        while isinstance(event := await self.next(), h11.Data):
            content += event.data
        return head, content

    def recycle(self) -> bool:
        """Prepare for another request, and return whether the last one was complete."""
        is_done = self.http.our_state is self.http.their_state is h11.DONE
        if is_done:
            self.http.start_next_cycle()
        return is_done

    @property
    def is_open(self) -> bool:
        """Whether neither end has closed it."""
        return not (self.reader.at_eof() or self.reader.exception() or self.writer.is_closing())


class NodeClient:
    """A pool of connections to the cluster's nodes."""

    def __init__(self, proofs: ClusterAuth) -> None:
        self.trust = proofs
        self._idle = collections.defaultdict[str, list[NodeConnection]](list)
        self._busy: set[NodeConnection] = set()

    async def _dial(self, member: NodeRecord) -> NodeConnection:
        url = urlsplit(member.url)
        nonce = secrets.token_hex(16)
        context = _context(member.authority) if url.scheme == "https" else None
        with contextlib.ExitStack() as undo:
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    port = url.port or (443 if context else 80)
                    streams = await asyncio.open_connection(url.hostname, port, ssl=context)
                undo.callback(streams[1].transport.abort)
                own = streams[1].get_extra_info("socket")
                own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _PROBES.items():
                    own.setsockopt(socket.IPPROTO_TCP, option, value)
                connection = NodeConnection(member, *streams)
                headers = [("host", url.netloc), (auth.NONCE, nonce)]
                async with asyncio.timeout(_HELLO_SECONDS):
                    hello = h11.Request(method="GET", target=auth.HELLO, headers=headers)
                    head, _ = await connection.exchange(hello, b"")
            except (OSError, NodeConnectionLost) as error:
                cause = str(error) or "it does not answer"
                raise NodeUnreachable(member.id, f"{member} cannot be reached: {cause}") from None
            given = dict(head.headers).get(auth.PROOF.encode(), b"")
            if not hmac.compare_digest(given, self.trust.proof(member.id, nonce).encode()):
                problem = f"what answers at {member.url} is not {member}, or has another API key"
                raise NodeUnreachable(member.id, problem)
            connection.recycle()
            undo.pop_all()
        return connection

    @contextlib.asynccontextmanager
    async def connected(self, member: NodeRecord) -> AsyncIterator[NodeConnection]:
        """Lend out a connection to a node, or raise NodeUnreachable."""
        idle = self._idle[member.id]
        while idle and not (idle[-1].is_open and idle[-1].member.url == member.url):
            idle.pop().writer.transport.abort()
        connection = idle.pop() if idle else await self._dial(member)
        self._busy.add(connection)
        try:
            yield connection
        finally:
            self._busy.discard(connection)
            if connection.recycle() and len(idle) < _MAX_IDLE:
                idle.append(connection)
            else:
                connection.writer.transport.abort()

    def request(
        self, member: NodeRecord, method: str, target: bytes, headers: Headers
    ) -> h11.Request:
        """Return the head of a request, signed for that node."""
        proof = auth.PASS.encode(), self.trust.pass_for(member.id, method).encode()
        return h11.Request(method=method, target=target, headers=[*headers, proof])

    async def call(
        self, member: NodeRecord, method: str, path: str, key: str, body: object = None
    ) -> Any:
        """Make a JSON request of a node's control plane with `key`, and return the answer."""
        content = b"" if body is None else json.dumps(body).encode()
        fields = {"host": urlsplit(member.url).netloc, "content-length": str(len(content))}
        headers = [(n.encode(), v.encode()) for n, v in (fields | {"x-api-key": key}).items()]
        async with self.connected(member) as connection:
            request = self.request(member, method, path.encode(), headers)
            head, content = await connection.exchange(request, content)
        answer = json.loads(content or b"null")
        if head.status_code >= 300:
            raise NodeError(head.status_code, answer["message"])
        return answer

    @property
    def node_ids(self) -> set[str]:
        """The nodes that have a request under way."""
        return {each.member.id for each in self._busy}

    def cut(self, node_id: str) -> None:
        """Abort all connections to a node."""
        for connection in (*self._busy, *self._idle.get(node_id, ())):
            if connection.member.id == node_id:
                connection.writer.transport.abort()

    def close(self) -> None:
        """Abort all connections."""
        for node_id in {*self._idle, *self.node_ids}:
            self.cut(node_id)
