"""Limits the traffic on a guest's own card. envd's link is not limited."""

import subprocess

from agentenv.config import NetworkRateLimit
from agentenv.errors import HostError
from agentenv.host import probes

# It must hold several of the 64 KiB packets that offloading makes.
_LEAST_BURST = 256 * 1024


def apply(limit: NetworkRateLimit, tap: str) -> None:
    """Blocks, and acts on the calling thread's namespace."""
    if not (rate := limit.bytes_per_second):
        return
    if (program := probes.find_program("nft")) is None:
        raise HostError("a network rate limit needs nft; run: apt-get install nftables")
    excess = f"limit rate over {rate} bytes/second burst {_LEAST_BURST} bytes drop"
    chains = "".join(
        f'chain {hook} {{ type filter hook {hook} priority raw; {side} "{tap}" {excess}; }}\n'
        for hook, side in (("prerouting", "iifname"), ("postrouting", "oifname"))
    )
    rules = f"table ip rate {{\n{chains}}}\n"
    result = subprocess.run([program, "-f", "-"], input=rules, capture_output=True, text=True)
    if result.returncode:
        raise HostError(f"nft cannot limit a sandbox's network: {result.stderr}")
