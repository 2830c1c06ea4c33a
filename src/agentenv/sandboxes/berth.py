"""What a guest has whichever VMM runs it: a network slot and its way out."""

from typing import Self

from agentenv.host.tasks import undone_on_failure
from agentenv.network.egress import Egress
from agentenv.network.policy import Policy
from agentenv.network.slot import Slot
from agentenv.sandboxes.host import Host
from agentenv.sandboxes.options import Options
from agentenv.vmm.interface import Driver, Vm
from agentenv.volumes.nfs import Exports


class Berth:
    def __init__(self, host: Host, slot: Slot) -> None:
        self.slot = slot
        self.egress: Egress | None = None
        # A VMM that was started here ahead of need, and has no guest.
        self.empty: Vm | None = None
        self._host = host
        self._volumes: set[str] = set()

    @classmethod
    async def create(cls, host: Host) -> Self:
        return cls(host, await Slot.create(host.settings.machine.network_rate_limit))

    @classmethod
    async def prepare(cls, host: Host, driver: Driver, policy: Policy) -> Self:
        """With all that can be done before its guest is known."""
        self = await cls.create(host)
        async with undone_on_failure(self.abandon):
            await self.connect(Options(policy=policy))
            self.empty = await driver.start_empty(self.slot)
        return self

    @property
    def is_sound(self) -> bool:
        return not (self.empty and self.empty.jail.process.exited.is_set())

    async def connect(self, options: Options) -> None:
        """Until the first call there is no way out. No guest runs under another's options."""
        self._volumes |= {mount.volume_id for mount in options.mounts}
        if not self.egress:
            exports = Exports(self._host.volumes, self._volumes)
            self.egress = Egress(self._host.hub, self.slot, options.policy, exports.serve)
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
