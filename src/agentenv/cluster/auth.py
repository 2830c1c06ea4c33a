"""How nodes and gateways know each other. The operator's key proves both, and is never sent."""

import hmac
import time
from dataclasses import dataclass, field

from agentenv.errors import Unauthorized

HELLO = "/cluster/hello"
# A client's own are dropped, and no guest is shown one.
PREFIX = "x-agentenv-cluster-"
PASS, NONCE, PROOF, ORIGIN, DOMAIN, RECEIPTS = (
    PREFIX + name for name in ("pass", "nonce", "proof", "origin", "domain", "receipts")
)
_SKEW_SECONDS = 300


@dataclass(frozen=True)
class ClusterAuth:
    key: str = field(repr=False)

    def _sign(self, *words: str) -> str:
        return hmac.new(self.key.encode(), "\n".join(words).encode(), "sha256").hexdigest()

    def proof(self, node_id: str, nonce: str) -> str:
        """What a node answers before it is sent anything."""
        return self._sign("node", node_id, nonce)

    def pass_for(self, node_id: str, method: str, moment: str = "") -> str:
        moment = moment or str(int(time.time()))
        return f"{moment}.{self._sign('gateway', node_id, method, moment)}"

    def check_pass(self, given: str, node_id: str, method: str) -> None:
        moment = given.partition(".")[0][:12]
        is_right = hmac.compare_digest(
            given.encode(), self.pass_for(node_id, method, moment).encode()
        )
        if not is_right or not moment.isdecimal():
            raise Unauthorized("this is no gateway of this node's cluster: their API keys differ")
        if abs(int(moment) - time.time()) > _SKEW_SECONDS:
            raise Unauthorized(f"the gateway's clock is over {_SKEW_SECONDS} s from the node's")
