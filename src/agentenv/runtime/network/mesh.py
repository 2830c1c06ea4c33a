"""A group's private network: a pair of veth devices between each two members' namespaces.

Every guest has the same address, so a member's *number* gives it another, by which its peers know
it. The receiver's namespace rewrites each packet, and keeps no state. An open connection therefore
exists only in the two guests, and goes on in whichever namespaces they are restored. The functions
that change devices block.
"""

import errno
import socket
from collections.abc import Mapping
from ipaddress import IPv4Network

from agentenv.host.linux import NetworkNamespace
from agentenv.runtime.network import links, nftables
from agentenv.runtime.network.slot import WORKLOAD

MAX_MEMBERS = 32
RANGE = IPv4Network("10.254.2.0/24")
# The device that leads to a peer has this name, followed by the peer's number.
DEVICE = "member"
NUMBERS = range(1, MAX_MEMBERS + 1)

_REMOVAL = "add table ip mesh\ndelete table ip mesh\n"


def address_of(number: int) -> str:
    """Return the address by which the others of its group reach a member."""
    return str(RANGE[number])


def install_rules() -> None:
    """Prepare the calling thread's namespace for a member."""
    senders = ", ".join(f'"{DEVICE}{number}" : {address_of(number)}' for number in NUMBERS)
    rewrite = f"ip saddr set iifname map {{ {senders} }} ip daddr set {WORKLOAD.guest_address}"
    # A peer that is not linked yet is about to be. A refusal would end its connections.
    nftables.run(f"""{_REMOVAL}table ip mesh {{
        chain prerouting {{
            type filter hook prerouting priority raw;
            iifname "{WORKLOAD.tap}" ip daddr {RANGE} notrack
            iifname "{DEVICE}*" {rewrite} notrack
        }}
        chain forward {{
            type filter hook forward priority filter - 1;
            ip daddr {RANGE} oifname != "{DEVICE}*" drop
        }}
    }}\n""")


def _delete(name: str) -> None:
    try:
        links.delete(name)
    except OSError as error:
        # A device goes by itself when the namespace at its other end does.
        if error.errno != errno.ENODEV:
            raise


def _unlink_all() -> None:
    for _, name in socket.if_nameindex():
        if name.startswith(DEVICE):
            _delete(name)


def _bring_up(own: int, peer: int) -> None:
    links.bring_up_towards(f"{DEVICE}{peer}", address_of(own), address_of(peer))
    links.apply_settings({f"ipv4/conf/{DEVICE}{peer}/forwarding": "1"})


def link(own: int, peers: Mapping[int, NetworkNamespace]) -> None:
    """Link the calling thread's namespace to these peers, by their numbers, and to no others."""
    _unlink_all()
    for peer, namespace in peers.items():
        # It may still lead to an earlier namespace of this member's.
        with namespace.entered():
            _delete(f"{DEVICE}{own}")
        links.add_pair(f"{DEVICE}{peer}", f"{DEVICE}{own}", namespace.fd)
        _bring_up(own, peer)
        with namespace.entered():
            _bring_up(peer, own)


def leave() -> None:
    """Remove the calling thread's namespace from its group."""
    _unlink_all()
    nftables.run(_REMOVAL)
