"""One sandbox's network: its link to the node's network, its rules, and the server's listeners."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Any

from agentenv import failpoints
from agentenv.background import Tasks
from agentenv.config import NetworkRateLimit
from agentenv.errors import FileError, HostError
from agentenv.host import probes
from agentenv.host.linux import NetworkNamespace, os_errors_as
from agentenv.runtime.network import links, mesh, nftables, rules
from agentenv.runtime.network.node_network import NodeNetwork, inside
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.proxy import EgressProxy, Hosts
from agentenv.runtime.network.relay import Streams, reset
from agentenv.runtime.network.rules import ConnectionCounts
from agentenv.runtime.network.slot import WORKLOAD, NetworkSlot
from agentenv.runtime.records import SandboxOptions
from agentenv.runtime.vmm.interface import Vm
from agentenv.runtime.volumes.nfs import Exports
from agentenv.runtime.volumes.store import Volumes
from agentenv.tasks import in_thread

# Connections and DNS queries that one guest can keep the server busy with.
MAX_CONNECTIONS = 512
_ORIGINAL_DESTINATION, _NAMESPACE_COOKIE = 80, 71


class _DnsProtocol(asyncio.DatagramProtocol):
    def __init__(self, on_query: Callable[[bytes, Any], None]) -> None:
        self._on_query = on_query

    def datagram_received(self, data: bytes, sender: Any) -> None:
        self._on_query(data, sender)


class SandboxNetwork:
    """One sandbox's network namespace. It enforces the policy, and answers DNS and NFS."""

    def __init__(self, slot: NetworkSlot, node: NodeNetwork, volumes: Volumes) -> None:
        self.slot = slot
        # What its DNS answers by itself.
        self.hosts: Callable[[], Hosts] = list
        # Whether the others of its group may link to it.
        self.is_linked = False
        self._is_member = False
        self._node = node
        self._volumes = volumes
        self._tasks = Tasks()
        self._listeners = contextlib.ExitStack()
        self._datagrams: asyncio.DatagramTransport
        self._begin()

    def _begin(self) -> None:
        self._exported: set[str] = set()
        self._exports = Exports(self._volumes, self._exported)
        self._proxy = EgressProxy(
            self._node, self.slot, Policy(internet=False), lambda: self.hosts()
        )
        self._has_policy = False
        # The count of packets when the rules were new, for as long as it has not changed.
        self._silent_at: tuple[int, int] | None = None
        # An epoch names counters that start from zero. The kernel's outlast the server, and the
        # proxy's do not.
        self._kernel_epoch = ""
        self._proxy_epoch = secrets.token_hex(8)

    async def apply(self, options: SandboxOptions) -> None:
        """Enforce a sandbox's policy and export its volumes. Until then there is no way out.

        A change of policy also applies to the connections that are open.
        """
        with failpoints.step("network.apply"):
            self._exported |= {mount.volume_id for mount in options.mounts}
            if not self._has_policy:
                self._has_policy = True
                self._proxy.change(options.policy)
                await self._open()
            elif self._proxy.policy != options.policy:
                text = rules.for_sandbox(options.policy, self._node.limits, is_new=False)
                await inside(self.slot.namespace, lambda: nftables.run(text))
                self._proxy.change(options.policy)
            if not options.membership:
                await self._leave_group()
            elif not self._is_member:
                await inside(self.slot.namespace, mesh.install_rules)
                self._is_member = True

    async def link(
        self, number: int, find_peers: Callable[[], Mapping[int, "SandboxNetwork"]]
    ) -> None:
        """Link this member to the peers that `find_peers` gives, by number, and to no others."""
        with failpoints.step("network.link"), contextlib.ExitStack() as copies:

            def copy(network: SandboxNetwork) -> NetworkNamespace:
                # A sandbox may end meanwhile, and its descriptor become another's.
                namespace = NetworkNamespace(os.dup(network.slot.namespace.fd))
                return copies.enter_context(contextlib.closing(namespace))

            async with self._node.linking:
                own, peers = copy(self), {key: copy(each) for key, each in find_peers().items()}
                with os_errors_as(HostError, "link a group's members"):
                    await in_thread(lambda: own.run(lambda: mesh.link(number, peers)))
                self.is_linked = True

    async def _leave_group(self) -> None:
        if self._is_member:
            async with self._node.linking:
                self.is_linked = False
                await inside(self.slot.namespace, mesh.leave)
                self._is_member = False

    async def _open(self) -> None:
        """Install the rules, link the slot to the node's network, and start listening."""

        def prepare() -> tuple[socket.socket, socket.socket, int]:
            is_new = not links.exists(rules.UPLINK)
            if is_new:
                self._silent_at = self.slot.workload_packets()
            # The rules first, so that there is never a link without them.
            nftables.run(rules.for_sandbox(self._proxy.policy, self._node.limits, is_new=is_new))
            self._node.join()
            listener = socket.create_server(
                (WORKLOAD.host_address, rules.LISTENER_PORT), backlog=512
            )
            dns_socket = socket.socket(type=socket.SOCK_DGRAM)
            dns_socket.bind((WORKLOAD.host_address, rules.DNS_PORT))
            return listener, dns_socket, socket.if_nametoindex(rules.UPLINK)

        listener, dns_socket, link = await inside(self.slot.namespace, prepare)
        cookie = listener.getsockopt(socket.SOL_SOCKET, _NAMESPACE_COOKIE, 8)
        self._kernel_epoch = f"{probes.boot_id()}{cookie.hex()} {link}"
        self._listeners.callback((await asyncio.start_server(self._accept, sock=listener)).close)
        self._datagrams, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            lambda: _DnsProtocol(self._on_query), sock=dns_socket
        )
        self._listeners.callback(self._datagrams.close)

    def _is_silent(self) -> bool:
        """Tell whether the workload's card has yet to carry its first packet."""
        if self._silent_at:
            # A tap is missing while it is being replaced.
            with contextlib.suppress(OSError, IndexError):
                if self.slot.workload_packets() == self._silent_at:
                    return True
        self._silent_at = None
        return False

    async def reset(self) -> None:
        """Leave no trace of the last guest: no volume, no connection and no count of refusals."""

        def remove_all() -> None:
            # Without its link, no rule is needed. The next link has another address.
            if links.exists(rules.UPLINK):
                links.delete(rules.UPLINK)
            nftables.run(rules.REMOVAL)
            links.forget_connections()

        with failpoints.step("network.reset"):
            self.hosts = list
            await self._leave_group()
            if self._is_silent():
                self._exported.clear()
                return
            had_policy = self._has_policy
            self._listeners.close()
            await self._tasks.cancel()
            self._begin()
            if had_policy:
                await inside(self.slot.namespace, remove_all)

    async def close(self) -> None:
        """Reset the connections that pass through the server, and release the namespace."""
        with contextlib.closing(self.slot):
            self._listeners.close()
            await self._tasks.cancel()

    async def counts(self) -> list[ConnectionCounts]:
        """Return how often each destination has been refused so far, and how often it failed."""
        if not self._has_policy or self._is_silent():
            return []
        refused, failed = await inside(self.slot.namespace, rules.counts)
        kernel, proxy = self._kernel_epoch, self._proxy_epoch
        return [
            ConnectionCounts(kernel, "refused", refused),
            ConnectionCounts(proxy, "refused", self._proxy.refusals.copy()),
            ConnectionCounts(f"{kernel} failures", "failed", failed),
            ConnectionCounts(f"{proxy} failures", "failed", self._proxy.failures.copy()),
        ]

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
                await self._exports.serve(guest)
            writer.close()
        # uvloop raises RuntimeError on a write to a connection that has closed.
        except (OSError, EOFError, FileError, RuntimeError):
            reset(writer)
        except BaseException:
            reset(writer)
            raise


class Networks:
    """The factory of a node's sandbox networks."""

    def __init__(
        self, node_network: NodeNetwork, volumes: Volumes, rate_limit: NetworkRateLimit
    ) -> None:
        self._node_network = node_network
        self._volumes = volumes
        self._rate_limit = rate_limit

    async def create(self) -> SandboxNetwork:
        """Make a network that has no way out yet."""
        slot = await NetworkSlot.create(self._rate_limit)
        return SandboxNetwork(slot, self._node_network, self._volumes)

    def adopt(self, vm: Vm) -> SandboxNetwork:
        """Take over the network of a VMM that an earlier server started."""
        slot = NetworkSlot.of_process(vm.jail.process.pid)
        return SandboxNetwork(slot, self._node_network, self._volumes)
