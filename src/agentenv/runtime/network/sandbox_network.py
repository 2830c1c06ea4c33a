"""What a guest has whichever VMM runs it: a network slot and its way out."""

from typing import Self

from agentenv import failpoints
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.network.egress import Egress
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.records import SandboxOptions
from agentenv.runtime.vmm.interface import Driver, Vm
from agentenv.runtime.volumes.nfs import Exports
from agentenv.tasks import undone_on_failure


class SandboxNetwork:
    def __init__(self, runtime: RuntimeContext, slot: NetworkSlot) -> None:
        self.slot = slot
        self.egress: Egress | None = None
        # A VMM that was started here ahead of need, and has no guest.
        self.empty: Vm | None = None
        self._runtime = runtime
        self._volumes: set[str] = set()

    @classmethod
    async def create(cls, runtime: RuntimeContext) -> Self:
        return cls(runtime, await NetworkSlot.create(runtime.settings.machine.network_rate_limit))

    @classmethod
    async def prepare(cls, runtime: RuntimeContext, driver: Driver, policy: Policy) -> Self:
        """With all that can be done before its guest is known."""
        self = await cls.create(runtime)
        async with undone_on_failure(self.abandon):
            await self.connect(SandboxOptions(policy=policy))
            self.empty = await driver.start_empty(self.slot)
        return self

    @property
    def is_sound(self) -> bool:
        return not (self.empty and self.empty.jail.process.exited.is_set())

    async def connect(self, options: SandboxOptions) -> None:
        """Until the first call there is no way out. No guest runs under another's options."""
        with failpoints.step("network.apply"):
            self._volumes |= {mount.volume_id for mount in options.mounts}
            if not self.egress:
                exports = Exports(self._runtime.volumes, self._volumes)
                self.egress = Egress(self._runtime.hub, self.slot, options.policy, exports.serve)
                await self.egress.open()
            elif self.egress.policy != options.policy:
                await self.egress.change(options.policy)

    async def abandon(self) -> None:
        try:
            if self.egress:
                await self.egress.close()
            if self.empty:
                await self.empty.kill()
        finally:
            self.slot.close()
