"""The links between sandboxes' namespaces and their node's."""

import contextlib
import resource
import socket

import pytest

from agentenv.host.linux import NetworkNamespace
from agentenv.runtime.network import node_network

pytestmark = pytest.mark.root


@pytest.mark.parametrize("count", [3, pytest.param(600, marks=pytest.mark.slow)])
def test_more_sandboxes_use_the_network_than_the_kernels_arp_table_has_room_for(count):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(contextlib.closing(NetworkNamespace.create()))
        server = stack.enter_context(hub.run(lambda: socket.socket(type=socket.SOCK_DGRAM)))
        server.bind(("", 7))
        server.settimeout(10)
        clients = []
        for number in range(count):
            with stack.enter_context(contextlib.closing(NetworkNamespace.create())).entered():
                node_network._link_to(hub, "s", node_network._SLOTS, [number])
                clients.append(stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)))
        for client in clients:
            client.settimeout(10)
            client.sendto(b"ping", (str(node_network._SLOTS), 7))
            server.sendto(*server.recvfrom(9))
            assert client.recv(9) == b"ping"
        # This also holds on a host whose table has been made larger.
        with hub.entered(), open("/proc/thread-self/net/arp") as table:
            assert [line.split()[2] for line in table][1:] == ["0x6"] * count
