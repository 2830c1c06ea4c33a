"""The VMMs that a node keeps after their sandboxes have left them, while it has memory to spare.

- A *paused* VMM still has its sandbox's guest, which a resume simply continues.
- A *used* VMM's guest has ended. It is reloaded for the same key's next sandbox, and so keeps the
  translated code of every page that has not changed.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Container
from dataclasses import dataclass, field

from agentenv.background import Tasks
from agentenv.errors import AenvError
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.records import Sandbox
from agentenv.storage.layers.extents import data_size
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.storage.snapshots.views import View
from agentenv.tasks import gather_all

log = logging.getLogger(__name__)

# Memory that a reload writes stays the VMM's own, and is no longer shared with its siblings.
_MAX_CHANGED_BYTES = 256 << 20
_MAX_DIFFERENCE_BYTES = 128 << 20
# A VMM keeps deleted snapshots alive for this long: one group's forks map what the next's replace.
_GRACE_SECONDS = 5


@dataclass(eq=False)
class _Kept:
    """A microVM that no sandbox has."""

    machine: MicroVm
    owner: str
    size: int
    # A paused VMM's disk is lost if the blockd that served it ends.
    blockd_has_ended: asyncio.Event
    since: float = field(default_factory=time.monotonic)
    # Since when nothing else has wanted one of its snapshots.
    unwanted_since: float | None = None
    # It clears a used VMM. If that fails, the microVM is closed.
    clearing: asyncio.Task[None] | None = None

    @property
    def is_alive(self) -> bool:
        return self.machine.is_alive and not self.blockd_has_ended.is_set()

    @property
    def snapshot_ids(self) -> set[str]:
        return {view.snapshot_id for view in self.machine.files.views.values()}

    async def wait(self) -> None:
        if self.clearing:
            await asyncio.wait([self.clearing])


class KeptVms:
    """A node's paused and used VMMs. None ever passes from one key to another."""

    def __init__(self, runtime: RuntimeContext, admission: Admission) -> None:
        self.is_open = False
        # By the IDs of their sandboxes.
        self.paused: dict[str, _Kept] = {}
        # Oldest first.
        self.used: list[_Kept] = []
        self._runtime = runtime
        self._store = runtime.store
        self._admission = admission
        self._settings = runtime.settings.pool
        self._tasks = Tasks()
        self._bytes = 0

    @property
    def has_room(self) -> bool:
        """Whether another VMM may be kept. They take at most as much memory as they leave free."""
        # The extension is told of each network's start and stop, and may have changed it.
        is_allowed = self._settings.high_watermark and not self._runtime.hooks.is_enabled
        admission = self._admission
        has_memory = admission.has_spare_memory and self._bytes < admission.free_bytes
        return bool(self.is_open and is_allowed and has_memory)

    def would_reuse(self, machine: MicroVm) -> bool:
        """Tell whether to keep this microVM's VMM for another guest, when its own ends."""
        is_short_of_disk = machine.lacks_disk_space or machine.disk_limit_cause
        return self.has_room and machine.can_reload and not machine.is_lent and not is_short_of_disk

    def _keep(self, machine: MicroVm, owner: str) -> _Kept:
        kept = _Kept(
            machine, owner, machine.private_bytes, self._store.layers.blockd.process.exited
        )
        self._bytes += kept.size
        return kept

    def keep_paused(self, sandbox: Sandbox, machine: MicroVm) -> None:
        """Keep the stopped guest of a sandbox that has just been paused."""
        machine.suspend(True)
        self.paused[sandbox.id] = self._keep(machine, sandbox.spec.owner)

    async def take_paused(self, sandbox: Sandbox) -> MicroVm | None:
        """Return a paused sandbox's own guest, if that has been kept and can go on."""
        kept = self.paused.pop(sandbox.id, None)
        if not kept:
            return None
        self._bytes -= kept.size
        machine = kept.machine
        if kept.is_alive and machine.head == sandbox.binding.head and not machine.is_lent:
            machine.suspend(False)
            return machine
        await machine.abandon()
        return None

    async def reuse_paused(self, sandbox: Sandbox) -> None:
        """Make a used VMM of the one that a sandbox had when it was paused."""
        machine = await self.take_paused(sandbox)
        if machine and self.would_reuse(machine):
            await self.keep_used(machine, sandbox.spec.owner)
        elif machine:
            await machine.abandon()

    async def keep_used(self, machine: MicroVm, owner: str) -> None:
        """End a microVM's guest, and keep its VMM for the owner's next sandbox. It never fails."""
        try:
            await machine.end_guest()
        except (AenvError, TimeoutError) as error:
            await _give_up(machine, error)
            return
        kept = self._keep(machine, owner)
        kept.clearing = self._tasks.start(self._clear(machine), "clearing a used VMM")
        self.used.append(kept)
        await self._discard(self.used[: -2 * self._settings.high_watermark])

    async def _clear(self, machine: MicroVm) -> None:
        try:
            await gather_all(machine.network.reset(), self._reload_ahead(machine))
        except AenvError as error:
            await _give_up(machine, error)

    async def _reload_ahead(self, machine: MicroVm) -> None:
        # No VMM can have changed more than all of its own memory.
        if machine.private_bytes > _MAX_CHANGED_BYTES:
            changed = await machine.vm.changed_memory()
            if data_size(changed.extents) > _MAX_CHANGED_BYTES:
                raise AenvError("its guest has changed too much memory")
        if machine.likely_next:
            with self._store.refs.take(machine.likely_next) as wanted:
                if head := await self._store.database.run(records.find_intact, wanted.id):
                    await machine.reload(head)

    async def has_warm(self, owner: str, snapshot_id: str) -> bool:
        """Tell whether `take_used` would give a VMM of this snapshot that has served commands."""
        own = (kept for kept in reversed(self.used) if kept.owner == owner)
        kept = next((kept for kept in own if kept.machine.likely_next == snapshot_id), None)
        if not kept:
            return False
        await kept.wait()
        return kept.is_alive and kept.machine.has_served

    async def take_used(self, owner: str, head: Manifest) -> MicroVm | None:
        """Return a used VMM of this owner's with the state of `head`, if one is near enough."""

        def suitable() -> list[_Kept]:
            own = (kept for kept in reversed(self.used) if kept.owner == owner and kept.is_alive)
            return [kept for kept in own if kept.machine.machine_key == machine_key]

        machine_key = head.machine
        if not suitable():
            return None
        kept = next((kept for kept in suitable() if kept.machine.likely_next == head.id), None)
        if not kept:
            with contextlib.closing(await self._store.views.open(head.id, Role.MEMORY)) as wanted:
                kept = _nearest(suitable(), wanted)
        if not kept:
            return None
        self.used.remove(kept)
        self._bytes -= kept.size
        machine = kept.machine
        try:
            await kept.wait()
            if kept.is_alive and not machine.is_exactly(head.id):
                await machine.reload(head)
        except AenvError as error:
            await _give_up(machine, error)
        except BaseException:
            await machine.abandon()
            raise
        if kept.is_alive:
            return machine
        await machine.abandon()
        return None

    async def trim(self, also_wanted: Container[str]) -> None:
        """Discard the VMMs that are dead or old, or that only keep deleted snapshots alive."""
        if not self._admission.has_spare_memory:
            await self.empty()
        everything = [*self.paused.values(), *self.used]
        if not everything:
            return
        held = set().union(*(kept.snapshot_ids for kept in everything))
        unreferenced = await self._store.database.run(records.unreferenced_among, held)
        deleted = {each for each in unreferenced if each not in also_wanted}
        now, surplus = time.monotonic(), []
        for kept in everything:
            is_wanted = deleted.isdisjoint(kept.snapshot_ids)
            kept.unwanted_since = None if is_wanted else kept.unwanted_since or now
            is_unwanted = kept.unwanted_since and now > kept.unwanted_since + _GRACE_SECONDS
            if is_unwanted or now > kept.since + self._settings.demand_secs or not kept.is_alive:
                surplus.append(kept)
        await self._discard(surplus)

    async def empty(self) -> None:
        """Discard all VMMs."""
        await self._discard([*self.paused.values(), *self.used])

    async def _discard(self, surplus: list[_Kept]) -> None:
        """Close those of these that nobody has taken meanwhile."""

        async def close(kept: _Kept) -> None:
            await kept.wait()
            await kept.machine.abandon()

        if not surplus:
            return
        going = set(surplus) & {*self.paused.values(), *self.used}
        self.paused = {key: kept for key, kept in self.paused.items() if kept not in going}
        self.used = [kept for kept in self.used if kept not in going]
        self._bytes -= sum(kept.size for kept in going)
        closing = [self._tasks.start(close(kept), "discarding a kept VMM") for kept in going]
        if closing:
            await asyncio.wait(closing)

    async def close(self) -> None:
        """Discard all VMMs, and keep no more."""
        self.is_open = False
        await self.empty()
        await self._tasks.join()


def _nearest(candidates: list[_Kept], wanted: View) -> _Kept | None:
    """Choose the VMM that needs the least written, and among equals the first."""
    differences: dict[str, int] = {}

    def difference(kept: _Kept) -> int:
        mapped = kept.machine.files.views[Role.MEMORY]
        if mapped.name not in differences:
            both_ways = wanted.bytes_beyond(mapped.layers), mapped.bytes_beyond(wanted.layers)
            differences[mapped.name] = sum(both_ways)
        return differences[mapped.name]

    best = min(candidates, key=difference, default=None)
    return best if best and difference(best) <= _MAX_DIFFERENCE_BYTES else None


async def _give_up(machine: MicroVm, error: Exception) -> None:
    # Nobody loses anything but time.
    log.info("a VMM is not used again: %s", error)
    await machine.abandon()
