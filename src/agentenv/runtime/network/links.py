"""Network devices in the calling thread's namespace. Every function blocks."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

_NEW_LINK, _DELETE_LINK, _NEW_ADDRESS, _GET_ADDRESS, _NEW_ROUTE = 16, 17, 20, 22, 24
_REQUEST_AND_ACK, _CREATE, _DUMP = 0x5, 0x600, 0x300
_ERROR, _DONE = 2, 3
_ROUTING, _NETFILTER, _DELETE_CONNECTIONS = 0, 12, 0x102
_NAME, _LINK_INFO, _NAMESPACE_FD, _KIND, _DATA, _PEER = 3, 18, 28, 1, 2, 1
_LOCAL, _GATEWAY, _HOPS, _MAC = 2, 5, 9, 1
_NEW_NEIGHBOUR, _REPLACE, _PERMANENT, _DESTINATION, _LINK_ADDRESS = 28, 0x500, 0x80, 1, 2
_MAIN_TABLE, _STATIC, _UNICAST, _UP = 254, 4, 1, 1
_ON_LINK, _DEVICE = 253, 4


def apply_settings(settings: Mapping[str, str]) -> None:
    """Write settings under /proc/sys/net."""
    for name, value in settings.items():
        # Older kernels lack some, and a kernel may have no IPv6.
        with contextlib.suppress(FileNotFoundError):
            Path("/proc/sys/net", name).write_text(value)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _link(name: str, flags: int = 0) -> bytes:
    return struct.pack("8xII", flags, flags) + _attribute(_NAME, name.encode() + b"\0")


def _exchange(kind: int, flags: int, body: bytes, family: int = _ROUTING) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as netlink:
        netlink.send(struct.pack("IHH8x", 16 + len(body), kind, _REQUEST_AND_ACK | flags) + body)
        while data := netlink.recv(1 << 16):
            while data:
                size, answer, code = struct.unpack_from("IH10xi", data)
                if answer in (_ERROR, _DONE):
                    if code:
                        raise OSError(-code, os.strerror(-code))
                    return
                yield data[16:size]
                data = data[size + -size % 4 :]


def _change(kind: int, flags: int, body: bytes) -> None:
    list(_exchange(kind, flags, body))


def mac_of(address: str) -> bytes:
    """Return the MAC address of the device that has this IP address."""
    return b"\x06\x00" + socket.inet_aton(address)


def add_pair(name: str, peer: str, peer_namespace: int) -> None:
    """Create two veth devices, or raise FileExistsError if a name is taken."""
    other = _link(peer) + _attribute(_NAMESPACE_FD, struct.pack("i", peer_namespace))
    info = _attribute(_KIND, b"veth") + _attribute(_DATA, _attribute(_PEER, other))
    _change(_NEW_LINK, _CREATE, _link(name) + _attribute(_LINK_INFO, info))


def add_neighbour(name: str, address: str) -> None:
    """Give a device a permanent ARP entry.

    All namespaces share one table, which by default has room for only 1024 entries of other kinds.
    """
    header = struct.pack("B3xiH2x", socket.AF_INET, socket.if_nametoindex(name), _PERMANENT)
    place = _attribute(_DESTINATION, socket.inet_aton(address))
    _change(_NEW_NEIGHBOUR, _REPLACE, header + place + _attribute(_LINK_ADDRESS, mac_of(address)))


def bring_up(name: str, address: str, peer_address: str) -> None:
    """Give a device its address on a link that has two, and bring it up."""
    header = struct.pack("BB2xI", socket.AF_INET, 31, socket.if_nametoindex(name))
    _change(_NEW_ADDRESS, _CREATE, header + _attribute(_LOCAL, socket.inet_aton(address)))
    _change(_NEW_LINK, 0, _link(name, _UP) + _attribute(_MAC, mac_of(address)))
    add_neighbour(name, peer_address)


def bring_up_towards(name: str, own_address: str, peer_address: str) -> None:
    """Bring up a device that gets no address, and route one peer's address through it."""
    _change(_NEW_LINK, 0, _link(name, _UP) + _attribute(_MAC, mac_of(own_address)))
    add_neighbour(name, peer_address)
    header = struct.pack("BB2xBBBB4x", socket.AF_INET, 32, _MAIN_TABLE, _STATIC, _ON_LINK, _UNICAST)
    device = _attribute(_DEVICE, struct.pack("i", socket.if_nametoindex(name)))
    place = _attribute(_DESTINATION, socket.inet_aton(peer_address))
    _change(_NEW_ROUTE, _REPLACE, header + place + device)


def add_default_route(gateway: str) -> None:
    """Route everything through `gateway`."""
    header = struct.pack("B3xBBxB4x", socket.AF_INET, _MAIN_TABLE, _STATIC, _UNICAST)
    _change(_NEW_ROUTE, _CREATE, header + _attribute(_GATEWAY, socket.inet_aton(gateway)))


def spread_default_route(gateway: str, names: Iterable[str]) -> None:
    """Route everything through these devices, each of which has a `gateway`, flow by flow."""
    via = _attribute(_GATEWAY, socket.inet_aton(gateway))
    hops = (struct.pack("H2xi", 8 + len(via), socket.if_nametoindex(name)) + via for name in names)
    header = struct.pack("B3xBBxB4x", socket.AF_INET, _MAIN_TABLE, _STATIC, _UNICAST)
    _change(_NEW_ROUTE, _REPLACE, header + _attribute(_HOPS, b"".join(hops)))


def add_address(name: str, address: str, prefix: int) -> None:
    """Give a device an address, and bring it up."""
    header = struct.pack("BB2xI", socket.AF_INET, prefix, socket.if_nametoindex(name))
    _change(_NEW_ADDRESS, _CREATE, header + _attribute(_LOCAL, socket.inet_aton(address)))
    _change(_NEW_LINK, 0, _link(name, _UP))


def delete(name: str) -> None:
    """Delete a device."""
    _change(_DELETE_LINK, 0, _link(name))


def forget_connections() -> None:
    """Empty the namespace's table of tracked connections."""
    list(_exchange(_DELETE_CONNECTIONS, 0, struct.pack("B3x", socket.AF_INET), _NETFILTER))


def exists(name: str) -> bool:
    """Tell whether there is a device of this name."""
    with contextlib.suppress(OSError):
        return bool(socket.if_nametoindex(name))
    return False


def addresses() -> list[str]:
    """List the IPv4 addresses of all devices."""
    found = []
    for message in _exchange(_GET_ADDRESS, _DUMP, struct.pack("B7x", socket.AF_INET)):
        at = 8
        while at < len(message):
            size, kind = struct.unpack_from("HH", message, at)
            if kind == _LOCAL:
                found.append(socket.inet_ntoa(message[at + 4 : at + 8]))
            at += size + -size % 4
    return found
