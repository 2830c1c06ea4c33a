"""Limits the traffic on a guest's own card. envd's link is not limited."""

from agentenv.config import NetworkRateLimit
from agentenv.runtime.network import nftables

# It must hold several of the 64 KiB packets that offloading makes.
_LEAST_BURST = 256 * 1024


def apply(limit: NetworkRateLimit, tap: str) -> None:
    """Blocks, and acts on the calling thread's namespace."""
    if not (rate := limit.bytes_per_second):
        return
    excess = f"limit rate over {rate} bytes/second burst {_LEAST_BURST} bytes drop"
    chains = "".join(
        f'chain {hook} {{ type filter hook {hook} priority raw; {side} "{tap}" {excess}; }}\n'
        for hook, side in (("prerouting", "iifname"), ("postrouting", "oifname"))
    )
    nftables.run(f"table ip rate {{\n{chains}}}\n")
