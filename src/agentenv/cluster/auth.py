"""How nodes and gateways know each other. The operator's key proves both, and is never sent."""

import hmac
import time
from dataclasses import dataclass, field

from agentenv.errors import Unauthorized

HELLO = "/cluster/hello"
# Headers with this prefix are dropped from clients' requests, and never shown to a guest.
PREFIX = "x-agentenv-cluster-"
PASS, NONCE, PROOF, ORIGIN, DOMAIN, RECEIPTS = (
    PREFIX + name for name in ("pass", "nonce", "proof", "origin", "domain", "receipts")
)
_MAX_SKEW_SECONDS = 300


@dataclass(frozen=True)
class ClusterAuth:
    """Signatures made with the API key that all of a cluster's nodes and gateways share."""

    key: str = field(repr=False)

    def _sign(self, *words: str) -> str:
        return hmac.new(self.key.encode(), "\n".join(words).encode(), "sha256").hexdigest()

    def proof(self, node_id: str, nonce: str) -> str:
        """Return a node's answer to a challenge, which it gives before it is sent anything."""
        return self._sign("node", node_id, nonce)

    def pass_for(self, node_id: str, method: str, moment: str = "") -> str:
        """Return the header by which a request to a node proves that the cluster sent it."""
        moment = moment or str(int(time.time()))
        return f"{moment}.{self._sign('gateway', node_id, method, moment)}"

    def check_pass(self, given: str, node_id: str, method: str) -> None:
        """Raise Unauthorized unless `given` is a fresh pass for this node and method."""
        moment = given.partition(".")[0][:12]
        is_right = hmac.compare_digest(
            given.encode(), self.pass_for(node_id, method, moment).encode()
        )
        if not is_right or not moment.isdecimal():
            raise Unauthorized(
                "this is no gateway of this node's cluster: their API keys differ;"
                " give both the same AENV_API_KEY"
            )
        if abs(int(moment) - time.time()) > _MAX_SKEW_SECONDS:
            raise Unauthorized(
                f"the gateway's clock is over {_MAX_SKEW_SECONDS} s from the node's;"
                " synchronize their clocks"
            )
