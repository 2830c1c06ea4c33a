"""A sandbox's own network namespace, with a tap for each of the guest's two cards.

Every slot has the same addresses, so a snapshot restores in any. native/envd/network.c holds the
guest's half of them.
"""

import contextlib
import errno
import fcntl
import io
import socket
import struct
from dataclasses import dataclass
from typing import Self

from agentenv.config import NetworkRateLimit
from agentenv.errors import HostError, VmmError
from agentenv.host.confinement import tap_group
from agentenv.host.linux import NetworkNamespace, os_errors_as
from agentenv.runtime.network import links, nftables
from agentenv.tasks import in_thread


@dataclass(frozen=True)
class Card:
    """One of a guest's network cards, and the tap at its other end."""

    tap: str
    host_address: str
    guest_address: str

    @property
    def host_mac(self) -> bytes:
        """The tap's MAC address."""
        return links.mac_of(self.host_address)

    @property
    def guest_mac(self) -> bytes:
        """The card's MAC address."""
        return links.mac_of(self.guest_address)


WORKLOAD = Card("workload", "10.254.1.1", "10.254.1.2")
CONTROL = Card("control", "10.254.0.1", "10.254.0.2")
# In the guest's order: eth0, eth1.
CARDS = (WORKLOAD, CONTROL)
_NETMASK = "255.255.255.252"
# It must hold several of the 64 KiB packets that offloading makes.
_BURST_BYTES = 256 * 1024

_SETTINGS = {
    "ipv6/conf/default/disable_ipv6": "1",
    "ipv4/conf/all/forwarding": "0",
    # A closed connection must not keep the namespace alive, nor use up its ports.
    "ipv4/tcp_max_tw_buckets": "0",
    "ipv4/tcp_orphan_retries": "2",
    # Packets are lost only while the guest moves to a fresh VMM.
    "ipv4/tcp_rto_min_us": "30000",
    "ipv4/tcp_slow_start_after_idle": "0",
    "ipv4/icmp_ratelimit": "0",
}
_CARD_SETTINGS = {
    f"ipv4/conf/{WORKLOAD.tap}/forwarding": "1",
    # Otherwise the workload could pose as envd.
    f"ipv4/conf/{WORKLOAD.tap}/rp_filter": "1",
    "ipv4/conf/all/rp_filter": "1",
}

_TUNSETIFF, _TUNSETPERSIST, _TUNSETGROUP = 0x400454CA, 0x400454CB, 0x400454CE
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_SIOCSIFHWADDR = 0x8924
_IFF_UP, _IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x2, 0x1000, 0x4000
_ARPHRD_ETHER = 1


def _inet(address: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(address))


def _ether(mac: bytes) -> bytes:
    return struct.pack("H14s", _ARPHRD_ETHER, mac)


def _open_tap(card: Card) -> io.FileIO:
    flags = struct.pack("H", _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR)
    with contextlib.ExitStack() as undo:
        tun = undo.enter_context(io.FileIO("/dev/net/tun", "r+"))
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16s24s", card.tap.encode(), flags))
        undo.pop_all()
    return tun


def _add_tap(control: socket.socket, card: Card) -> None:
    def request(value: bytes) -> bytes:
        return struct.pack("16s24s", card.tap.encode(), value)

    with _open_tap(card) as tun:
        fcntl.ioctl(tun, _TUNSETGROUP, tap_group())
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
    fcntl.ioctl(control, _SIOCSIFHWADDR, request(_ether(card.host_mac)))
    fcntl.ioctl(control, _SIOCSIFADDR, request(_inet(card.host_address)))
    fcntl.ioctl(control, _SIOCSIFNETMASK, request(_inet(_NETMASK)))
    fcntl.ioctl(control, _SIOCSIFFLAGS, request(struct.pack("H", _IFF_UP)))
    links.add_neighbour(card.tap, card.guest_address)


def _add_taps() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        for card in CARDS:
            _add_tap(control, card)
    links.apply_settings(_CARD_SETTINGS)


def _replace_taps() -> None:
    for card in CARDS:
        links.delete(card.tap)
    _add_taps()


def _limit_rate(limit: NetworkRateLimit) -> None:
    """Limit the traffic on the workload's card. envd's card is not limited."""
    rate = limit.bytes_per_second
    if not rate:
        return
    excess = f'"{WORKLOAD.tap}" limit rate over {rate} bytes/second burst {_BURST_BYTES} bytes drop'
    chains = "".join(
        f"chain {hook} {{ type filter hook {hook} priority raw; {side} {excess}; }}\n"
        for hook, side in (("prerouting", "iifname"), ("postrouting", "oifname"))
    )
    nftables.run(f"table ip rate {{\n{chains}}}\n")


def _create_namespace(limit: NetworkRateLimit) -> NetworkNamespace:
    def configure() -> None:
        links.apply_settings(_SETTINGS)
        _add_taps()
        _limit_rate(limit)

    namespace = NetworkNamespace.create()
    try:
        namespace.run(configure)
    except BaseException:
        namespace.close()
        raise
    return namespace


class NetworkSlot:
    """A network namespace with the taps for one guest."""

    def __init__(self, namespace: NetworkNamespace) -> None:
        self.namespace = namespace

    @classmethod
    async def create(cls, limit: NetworkRateLimit) -> Self:
        """Create a slot, which has no way out yet."""
        with os_errors_as(HostError, "make a sandbox's network"):
            return cls(
                await in_thread(lambda: _create_namespace(limit), undo=NetworkNamespace.close)
            )

    @classmethod
    def of_process(cls, pid: int) -> Self:
        """Open the slot that a VMM runs in."""
        try:
            return cls(NetworkNamespace.of_process(pid))
        except OSError as error:
            raise VmmError(f"the VMM has ended: {error.strerror}") from error

    async def open_taps(self) -> list[io.FileIO]:
        """Open the taps, in the cards' order. If another process has them, they are replaced."""

        def open_all() -> list[io.FileIO]:
            try:
                return list(map(_open_tap, CARDS))
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            _replace_taps()
            return list(map(_open_tap, CARDS))

        with os_errors_as(HostError, "open a sandbox's network"):
            return await in_thread(lambda: self.namespace.run(open_all))

    def socket(self) -> socket.socket:
        """Return a TCP socket that reaches the guest, and what the node's network lets through."""
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        return self.namespace.run(lambda: socket.socket(type=kind))

    def workload_packets(self) -> tuple[int, int]:
        """Return the index of the workload's tap, and how many packets have passed through it."""

        def read() -> tuple[int, int]:
            with open("/proc/thread-self/net/dev", "rb", buffering=0) as file:
                counts = file.read(4096).partition(f"{WORKLOAD.tap}:".encode())[2].split()
            return socket.if_nametoindex(WORKLOAD.tap), int(counts[1]) + int(counts[9])

        return self.namespace.run(read)

    def close(self) -> None:
        """Release the namespace, which ends with its last user."""
        self.namespace.close()


async def replace_taps_of(pid: int) -> None:
    """Take its taps away from a VMM. Connections go on over new ones."""
    with (
        contextlib.closing(NetworkSlot.of_process(pid)) as slot,
        os_errors_as(HostError, "renew a sandbox's network"),
    ):
        await in_thread(lambda: slot.namespace.run(_replace_taps))
