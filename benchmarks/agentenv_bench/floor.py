"""The floor: the bare VMM doing only the step itself, on plain files, with no server.

It keeps nothing. Every start is of the template, whose memory it maps, and all guests share one
disk, since they only run `true`.
"""

from pathlib import Path
from typing import Self

from agentenv.runtime.vmm.hardware import DISK
from agentenv.tasks import gather_all
from agentenv_bench.stock import Stock, StockGuest


class FloorGuest(StockGuest):
    async def start_from(self, snapshot: Path) -> Self:
        (self.directory / DISK).symlink_to(snapshot / DISK)
        await self.launch(snapshot)
        return self

    async def pause(self) -> None:
        """So that a resume is only to bind the memory, load and continue."""
        await self.running.aclose()
        await self.prepare(self.stock.template)

    async def make_durable(self) -> None:
        """It has stored nothing."""

    async def resume(self) -> None:
        await self.go_on(self.stock.template)

    async def fork(self, count: int) -> list[Self]:
        await self.vm.stop()
        await self.vm.resume()
        children = [type(self)(self.stock) for _ in range(count)]
        return await gather_all(*(child.start_from(self.stock.template) for child in children))


class Floor(Stock):
    async def create(self) -> FloorGuest:
        return await FloorGuest(self).start_from(self.template)
