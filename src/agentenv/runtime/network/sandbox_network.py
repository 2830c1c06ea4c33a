"""What a guest has whichever VMM runs it: a network slot and its way out."""

from collections import Counter

from agentenv import failpoints
from agentenv.config import NetworkRateLimit
from agentenv.runtime.network.egress import Egress
from agentenv.runtime.network.node_network import NodeNetwork
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.records import SandboxOptions
from agentenv.runtime.vmm.interface import Vm
from agentenv.runtime.volumes.nfs import Exports
from agentenv.runtime.volumes.store import Volumes


class SandboxNetwork:
    """One sandbox's network namespace, with its egress policy and its volumes' NFS exports."""

    def __init__(self, slot: NetworkSlot, node_network: NodeNetwork, volumes: Volumes) -> None:
        self.slot = slot
        self._node_network = node_network
        self._volumes = volumes
        self._egress: Egress | None = None
        self._exported: set[str] = set()

    async def apply(self, options: SandboxOptions) -> None:
        """Enforce a sandbox's policy and export its volumes. Until then there is no way out."""
        with failpoints.step("network.apply"):
            self._exported |= {mount.volume_id for mount in options.mounts}
            if not self._egress:
                exports = Exports(self._volumes, self._exported)
                self._egress = Egress(self._node_network, self.slot, options.policy, exports.serve)
                await self._egress.open()
            elif self._egress.policy != options.policy:
                await self._egress.change(options.policy)

    async def refusals(self) -> dict[str, Counter[str]]:
        """Return how often each destination has been refused, for each run of counts."""
        return await self._egress.refusals() if self._egress else {}

    async def close(self) -> None:
        """End the guest's outgoing connections, and release the namespace."""
        try:
            if self._egress:
                await self._egress.close()
        finally:
            self.slot.close()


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
