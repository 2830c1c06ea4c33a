"""The nftables rules of a sandbox's namespace and of the node's."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from ipaddress import IPv4Network
from typing import Literal, NamedTuple

from agentenv.runtime.network import mesh, nftables
from agentenv.runtime.network.policy import Limits, Policy
from agentenv.runtime.network.slot import WORKLOAD

UPLINK = "uplink"
DNS_PORT, VOLUMES_PORT, PROXY_PORT = 53, 2049, 3128
# One listener takes all the TCP that the server answers, and tells it apart by where it was sent.
LISTENER_PORT = 3129
REMOVAL = "add table ip aenv\ndelete table ip aenv\n"

_REJECT = ("meta l4proto tcp reject with tcp reset", "reject with icmp type admin-prohibited")
_FROM_GUEST = f'iifname "{WORKLOAD.tap}"'
_MAX_REFUSALS = 2048
# The node tracks all its guests' connections in one table, which one guest must not fill.
_NEW_CONNECTIONS = "1000/second burst 10000 packets"
_HOOKS = {
    "forward": "type filter hook forward priority filter; policy drop;",
    "input": "type filter hook input priority filter;",
    "prerouting": "type nat hook prerouting priority dstnat;",
    "postrouting": "type nat hook postrouting priority srcnat;",
}


class ConnectionCounts(NamedTuple):
    """How often the connections to each destination were refused by a policy, or else failed."""

    # It names counters that started from zero together.
    epoch: str
    outcome: Literal["refused", "failed"]
    counts: Counter[str]


def _to(ranges: Sequence[IPv4Network], rest: str) -> list[str]:
    return [f"ip daddr {{ {', '.join(map(str, ranges))} }} {rest}"] if ranges else []


def _enforce(limits: Limits, refusal: str, otherwise: str) -> list[str]:
    return [
        *_to(limits.host_addresses, f"tcp dport {limits.api_port} {refusal}"),
        *(
            f"ip daddr {place} {f'th dport {port}' if port else ''} {otherwise}"
            for place, port in limits.opened
        ),
        *_to(limits.closed, refusal),
        otherwise,
    ]


def _table(name: str, chains: Mapping[str, Iterable[str]], *, is_new: bool, sets: str = "") -> str:
    """Return commands that replace the chains' rules, and leave the sets' content."""
    declared = "".join(f"chain {chain} {{ {_HOOKS.get(chain, '')} }}\n" for chain in chains)
    lines = [f"table ip {name} {{\n{sets}{declared}}}"]
    if not is_new:
        lines.append(f"flush table ip {name}")
    lines += [f"add rule ip {name} {chain} {rule}" for chain in chains for rule in chains[chain]]
    return "\n".join(lines) + "\n"


def for_node(limits: Limits) -> str:
    """Return the rules of the node's namespace, which keep sandboxes apart and within limits."""
    chains = {
        "refuse": _REJECT,
        "outwards": _enforce(limits, "goto refuse", "accept"),
        "forward": (
            f'iifname "{UPLINK}*" ct state established,related accept',
            f'iifname "s*" oifname "{UPLINK}*" goto outwards',
            'iifname "s*" goto refuse',
        ),
        "input": ("drop",),
        "postrouting": (f'oifname "{UPLINK}*" masquerade',),
    }
    return _table("aenv", chains, is_new=False)


def for_host(table: str, node_address: str) -> str:
    """Return the host's one rule, which masquerades the node's traffic on a veth uplink."""
    return _table(table, {"postrouting": (f"ip saddr {node_address} masquerade",)}, is_new=False)


def _redirections(policy: Policy) -> list[str]:
    """Send to the server the connections whose domain matters, since only it can tell that."""
    redirect = f"meta l4proto tcp redirect to :{LISTENER_PORT}"
    rules = _to(policy.allowed_ranges, "return")
    if policy.allowed_names or policy.denied_names:
        rules += [
            f"udp dport {DNS_PORT} redirect to :{DNS_PORT}",
            f"tcp dport {DNS_PORT} {redirect}",
        ]
    if policy.allowed_names:
        rules += _to(policy.denied_ranges, redirect)
    if policy.denied_names:
        rules.append(f"tcp dport {{ 80, 443 }} {redirect}")
    return rules


def for_sandbox(policy: Policy, limits: Limits, *, is_new: bool) -> str:
    """Return a sandbox's rules. They judge every packet, so a change reaches open connections."""
    kept = f"size {_MAX_REFUSALS}; flags dynamic;"
    sets = (
        f"set ports {{ type ipv4_addr . inet_proto . inet_service; {kept} }}\n"
        f"set others {{ type ipv4_addr . inet_proto; {kept} }}\n"
        f"set failed {{ type ipv4_addr . inet_service; {kept} }}\n"
    )
    own_ports = f"{{ {DNS_PORT}, {VOLUMES_PORT}, {PROXY_PORT} }}"
    chains = {
        "refuse": (
            "meta l4proto { tcp, udp } add @ports { ip daddr . meta l4proto . th dport counter }",
            "meta l4proto != { tcp, udp } add @others { ip daddr . meta l4proto counter }",
            *_REJECT,
        ),
        "fail": (
            "ct original protocol tcp"
            " add @failed { ct original ip daddr . ct original proto-dst counter }",
        ),
        "own": (
            f'oifname != "{UPLINK}" goto refuse',
            *_to(policy.allowed_ranges, "accept"),
            *_to(policy.denied_ranges, "goto refuse"),
            "accept",
        ),
        "outwards": _enforce(limits, "goto refuse", "goto own"),
        "steer": _redirections(policy),
        "forward": (
            f'iifname "{mesh.DEVICE}*" oifname "{WORKLOAD.tap}" accept',
            f'{_FROM_GUEST} oifname "{mesh.DEVICE}*" accept',
            # A connection fails if its first packet is reset, bounces, or has to be sent again.
            f'iifname "{UPLINK}" tcp flags & rst != 0 ct status ! assured jump fail',
            f'iifname "{UPLINK}" icmp type destination-unreachable icmp code != 4 jump fail',
            f"{_FROM_GUEST} tcp flags & (syn | ack) == syn ct status confirmed jump fail",
            f'iifname "{UPLINK}" ct state established,related accept',
            f"{_FROM_GUEST} ct status ! confirmed limit rate over {_NEW_CONNECTIONS} goto refuse",
            f"{_FROM_GUEST} goto outwards",
        ),
        "input": (
            f"{_FROM_GUEST} udp dport {DNS_PORT} accept",
            f"{_FROM_GUEST} ct state new ct status ! dnat goto refuse",
        ),
        "prerouting": (
            f"ip daddr {WORKLOAD.host_address} tcp dport {own_ports} redirect to :{LISTENER_PORT}",
            f"{_FROM_GUEST} ip daddr != {WORKLOAD.host_address} goto steer",
        ),
        "postrouting": (f'oifname "{UPLINK}" masquerade',),
    }
    return _table("aenv", chains, is_new=is_new, sets=sets)


def counts() -> tuple[Counter[str], Counter[str]]:
    """Count what the calling thread's namespace has refused, and what failed, by destination."""
    refused: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    for item in json.loads(nftables.run("list sets ip", as_json=True))["nftables"]:
        for element in item.get("set", {}).get("elem", ()):
            address, *rest = element["elem"]["val"]["concat"]
            is_failure = item["set"]["name"] == "failed"
            protocol, *port = ["tcp", *rest] if is_failure else rest
            destination = f"{protocol} {address}{f':{port[0]}' if port else ''}"
            (failed if is_failure else refused)[destination] += element["elem"]["counter"][
                "packets"
            ]
    return refused, failed
