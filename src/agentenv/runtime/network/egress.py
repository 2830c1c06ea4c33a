"""One sandbox's way out: its link to the node's network, its rules, and the server's listeners."""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Self

from agentenv.background import Tasks
from agentenv.errors import FileError
from agentenv.host import probes
from agentenv.runtime.network import links, nftables, rules
from agentenv.runtime.network.node_network import NodeNetwork, inside
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.proxy import EgressProxy
from agentenv.runtime.network.relay import Streams, reset
from agentenv.runtime.network.slot import WORKLOAD, NetworkSlot

# Connections and DNS queries that one guest can keep the server busy with.
MAX_CONNECTIONS = 512
_ORIGINAL_DESTINATION, _NAMESPACE_COOKIE = 80, 71


class _DnsProtocol(asyncio.DatagramProtocol):
    def __init__(self, on_query: Callable[[bytes, Any], None]) -> None:
        self._on_query = on_query

    def datagram_received(self, data: bytes, sender: Any) -> None:
        self._on_query(data, sender)


class Egress:
    """The enforcer of one sandbox's network policy, which also answers its DNS and NFS."""

    def __init__(
        self,
        node: NodeNetwork,
        slot: NetworkSlot,
        policy: Policy,
        volumes: Callable[[Streams], Awaitable[None]],
    ) -> None:
        self._node = node
        self._slot = slot
        self._serve_volumes = volumes
        self._proxy = EgressProxy(node, slot, policy)
        self._tasks = Tasks()
        self._resources = contextlib.ExitStack()
        # An epoch names counters that start from zero. The kernel's outlast the server, and the
        # proxy's do not.
        self._kernel_epoch = ""
        self._proxy_epoch = secrets.token_hex(8)
        self._datagrams: asyncio.DatagramTransport

    @property
    def policy(self) -> Policy:
        """The policy that is being enforced."""
        return self._proxy.policy

    async def open(self) -> Self:
        """Install the rules, link the slot to the node's network, and start listening."""

        def prepare() -> tuple[socket.socket, socket.socket]:
            is_new = not links.exists(rules.UPLINK)
            # The rules first, so that there is never a link without them.
            nftables.run(rules.for_sandbox(self._proxy.policy, self._node.limits, is_new=is_new))
            self._node.join()
            listener = socket.create_server(
                (WORKLOAD.host_address, rules.LISTENER_PORT), backlog=512
            )
            dns_socket = socket.socket(type=socket.SOCK_DGRAM)
            dns_socket.bind((WORKLOAD.host_address, rules.DNS_PORT))
            return listener, dns_socket

        listener, dns_socket = await inside(self._slot.namespace, prepare)
        cookie = listener.getsockopt(socket.SOL_SOCKET, _NAMESPACE_COOKIE, 8)
        self._kernel_epoch = probes.boot_id() + cookie.hex()
        self._resources.callback((await asyncio.start_server(self._accept, sock=listener)).close)
        self._datagrams, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: _DnsProtocol(self._on_query), sock=dns_socket
        )
        self._resources.callback(self._datagrams.close)
        return self

    async def close(self) -> None:
        """Stop listening, and reset the connections that pass through the server."""
        self._resources.close()
        await self._tasks.cancel()

    async def change(self, policy: Policy) -> None:
        """Enforce another policy, also on connections that are open."""
        text = rules.for_sandbox(policy, self._node.limits, is_new=False)
        await inside(self._slot.namespace, lambda: nftables.run(text))
        self._proxy.change(policy)

    async def refusals(self) -> dict[str, Counter[str]]:
        """Return, for each epoch, how often each destination has been refused so far."""
        counted = await inside(self._slot.namespace, rules.refusals)
        return {self._kernel_epoch: counted, self._proxy_epoch: self._proxy.refusals.copy()}

    def _on_query(self, packet: bytes, sender: Any) -> None:
        async def answer() -> None:
            if reply := await self._proxy.answer(packet, is_datagram=True):
                self._datagrams.sendto(reply, sender)

        if len(self._tasks) < MAX_CONNECTIONS:
            self._tasks.start(answer(), "a guest's DNS query")

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._tasks) < MAX_CONNECTIONS:
            self._tasks.start(self._serve((reader, writer)), "a guest's connection")
        else:
            reset(writer)

    async def _serve(self, guest: Streams) -> None:
        """Serve a redirected connection, according to where the guest sent it."""
        reader, writer = guest
        try:
            connection = writer.get_extra_info("socket")
            sent_to = connection.getsockopt(socket.SOL_IP, _ORIGINAL_DESTINATION, 16)
            port, packed = struct.unpack_from("!2xH4s", sent_to)
            address = socket.inet_ntoa(packed)
            if port == rules.DNS_PORT:
                while size := int.from_bytes(await reader.readexactly(2)):
                    packet = await reader.readexactly(size)
                    reply = await self._proxy.answer(packet, is_datagram=False) or b""
                    writer.write(len(reply).to_bytes(2) + reply)
                    await writer.drain()
            elif address != WORKLOAD.host_address:
                await self._proxy.forward(guest, address, port)
            elif port == rules.PROXY_PORT:
                await self._proxy.forward_to_upstream(guest)
            else:
                await self._serve_volumes(guest)
            writer.close()
        # uvloop raises RuntimeError on a write to a connection that has closed.
        except (OSError, EOFError, FileError, RuntimeError):
            reset(writer)
        except BaseException:
            reset(writer)
            raise
