"""One sandbox's way out: its link to the hub, its rules, and what the server answers in it."""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Self

from agentenv.background import Tasks
from agentenv.errors import AenvError
from agentenv.host import probes
from agentenv.runtime.network import links, nftables, rules
from agentenv.runtime.network.node_network import NodeNetwork, inside
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.proxy import EgressProxy
from agentenv.runtime.network.relay import Streams, reset
from agentenv.runtime.network.slot import WORKLOAD, NetworkSlot

# Connections and questions that one guest can keep the server busy with.
MAX_CONNECTIONS = 512
_ORIGINAL_DESTINATION, _NAMESPACE_COOKIE = 80, 71


class _Questions(asyncio.DatagramProtocol):
    def __init__(self, on_question: Callable[[bytes, Any], None]) -> None:
        self._on_question = on_question

    def datagram_received(self, data: bytes, sender: Any) -> None:
        self._on_question(data, sender)


class Egress:
    def __init__(
        self,
        hub: NodeNetwork,
        slot: NetworkSlot,
        policy: Policy,
        volumes: Callable[[Streams], Awaitable[None]],
    ) -> None:
        self._hub, self._slot, self._volumes = hub, slot, volumes
        self._gate = EgressProxy(hub, slot, policy)
        self._tasks = Tasks()
        self._resources = contextlib.ExitStack()
        # Each names one run of counts: the kernel's outlasts the server, and the gate's does not.
        self._kernel_epoch, self._gate_epoch = "", secrets.token_hex(8)
        self._datagrams: asyncio.DatagramTransport

    @property
    def policy(self) -> Policy:
        return self._gate.policy

    async def open(self) -> Self:
        def prepare() -> tuple[socket.socket, socket.socket]:
            is_new = not links.exists(rules.UPLINK)
            # The rules first, so that there is never a link without them.
            nftables.run(rules.for_sandbox(self._gate.policy, self._hub.limits, is_new=is_new))
            self._hub.join()
            listener = socket.create_server((WORKLOAD.host_address, rules.GATE_PORT), backlog=512)
            questions = socket.socket(type=socket.SOCK_DGRAM)
            questions.bind((WORKLOAD.host_address, rules.DNS_PORT))
            return listener, questions

        listener, questions = await inside(self._slot.namespace, prepare)
        cookie = listener.getsockopt(socket.SOL_SOCKET, _NAMESPACE_COOKIE, 8)
        self._kernel_epoch = probes.boot_id() + cookie.hex()
        self._resources.callback((await asyncio.start_server(self._accept, sock=listener)).close)
        self._datagrams, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: _Questions(self._on_question), sock=questions
        )
        self._resources.callback(self._datagrams.close)
        return self

    async def close(self) -> None:
        self._resources.close()
        await self._tasks.cancel()

    async def change(self, policy: Policy) -> None:
        text = rules.for_sandbox(policy, self._hub.limits, is_new=False)
        await inside(self._slot.namespace, lambda: nftables.run(text))
        self._gate.change(policy)

    async def refusals(self) -> dict[str, Counter[str]]:
        """For each run of counts, how often each destination has been refused so far."""
        counted = await inside(self._slot.namespace, rules.refusals)
        return {self._kernel_epoch: counted, self._gate_epoch: self._gate.refusals.copy()}

    def _on_question(self, packet: bytes, sender: Any) -> None:
        async def answer() -> None:
            if reply := await self._gate.answer(packet, is_datagram=True):
                self._datagrams.sendto(reply, sender)

        if len(self._tasks) < MAX_CONNECTIONS:
            self._tasks.start(answer(), "a guest's question")

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._tasks) < MAX_CONNECTIONS:
            self._tasks.start(self._serve((reader, writer)), "a guest's connection")
        else:
            reset(writer)

    async def _serve(self, guest: Streams) -> None:
        reader, writer = guest
        try:
            connection = writer.get_extra_info("socket")
            sent_to = connection.getsockopt(socket.SOL_IP, _ORIGINAL_DESTINATION, 16)
            port, packed = struct.unpack_from("!2xH4s", sent_to)
            if port == rules.DNS_PORT:
                while size := int.from_bytes(await reader.readexactly(2)):
                    packet = await reader.readexactly(size)
                    reply = await self._gate.answer(packet, is_datagram=False) or b""
                    writer.write(len(reply).to_bytes(2) + reply)
                    await writer.drain()
            elif (address := socket.inet_ntoa(packed)) != WORKLOAD.host_address:
                await self._gate.pass_on(guest, address, port)
            elif port == rules.PROXY_PORT:
                await self._gate.pass_to_proxy(guest)
            else:
                await self._volumes(guest)
            writer.close()
        # uvloop raises the last on a write to a connection that has closed.
        except (OSError, EOFError, AenvError, RuntimeError):
            reset(writer)
        except BaseException:
            reset(writer)
            raise
