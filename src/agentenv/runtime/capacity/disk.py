"""Keeps any one sandbox from filling the node's disk, and keeps each key within its quota of bytes.

As the free room falls, in units of the *reserve*:

- Well above 2, what has been deleted is collected.
- At 2, the biggest writer's own file system is full, and it gets ENOSPC. Its neighbours go on.
- At 1.5, so is that of every other big writer, and volumes refuse writes.
- At 1, blockd takes no more writes, and guests wait. The rest is for snapshots and the catalog.
"""

import asyncio
import collections
import contextlib
import functools
import logging
import time
from dataclasses import dataclass

from sqlalchemy import Connection, select

from agentenv.background import Tasks
from agentenv.errors import GuestError, GuestUnreachable, NotRunning, Rewound
from agentenv.host.pressure import DiskSpace
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import usage
from agentenv.runtime.instance import RUNNING, Instance, InstanceTable
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import api_keys
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.layers.store import as_storage_errors
from agentenv.tasks import logging_failure

log = logging.getLogger(__name__)

_MAX_DEFAULT_RESERVE_BYTES = 2 << 30
_LOOK_SECONDS = 0.2
_UPKEEP_SECONDS = 2
# The first limit waits this long for a collection, which may make it needless.
_COLLECTION_SECONDS = 5
_REST_PER_COLLECTION = 10
# A guest is told of a change in its room once that is this large.
_STEP_BYTES = 4 << 20
# What a guest may write after it has been told that there is no room, such as its journal.
_MIN_OVERRUN_BYTES = 16 << 20
_DISK_IS_SHORT = "its disk was limited: it wrote the most while the server's disk was short"
_QUOTA_IS_SHORT = f"its disk was limited: its key was near its quota of {Quota.STORAGE}"


@dataclass
class _Writer:
    """One guest's use of the host's disk, from when it was first measured."""

    instance: Instance
    machine: MicroVm
    upper: str | None = None
    # The bytes of its writable layer, and of those that snapshots have taken over since.
    upper_bytes: int = 0
    sealed_bytes: int = 0
    # Its size when the disk became short.
    size_before: int | None = None
    # The room that it has last been told of, and its size when that first was none.
    told_room: int | None = None
    size_when_full: int | None = None
    # Its size when it was stopped for writing past its room, if it has been.
    held_at: int | None = None
    task: asyncio.Task[None] | None = None

    @property
    def size(self) -> int:
        return self.sealed_bytes + self.upper_bytes

    def note(self, upper: str | None, allocated: int) -> None:
        if upper != self.upper:
            self.sealed_bytes += self.upper_bytes
        self.upper, self.upper_bytes = upper, allocated


def _storage_quotas(db: Connection) -> dict[str, int]:
    limits = {row.name: row.quotas.get(Quota.STORAGE) for row in db.execute(select(api_keys))}
    return {name: mib << 20 for name, mib in limits.items() if mib is not None}


class DiskGuard:
    """The background work that shares out the last of a node's disk."""

    def __init__(
        self, runtime: RuntimeContext, instances: InstanceTable, keys: Database | SharedDatabase
    ) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._instances = instances
        self._keys = keys
        self._tasks = Tasks()
        self._writers: dict[str, _Writer] = {}
        # For each key that has a quota: the bytes left to its running sandboxes' writes.
        self._quota_room: dict[str, int] = {}
        self._collection: asyncio.Task[None] | None = None
        self._collect_after = 0.0
        self._is_short = False

    def space(self) -> DiskSpace:
        """Return the size and the free room of the node's disk."""
        with as_storage_errors("measure the disk"):
            return self._runtime.load.disk_space(self._store.layers.directory)

    def reserve_of(self, space: DiskSpace) -> int:
        """Return the bytes that guests cannot use."""
        chosen_mib = self._runtime.settings.admission.disk_reserve_mib
        usual = min(_MAX_DEFAULT_RESERVE_BYTES, space.total_bytes // 12)
        return usual if chosen_mib is None else chosen_mib << 20

    async def start(self) -> None:
        """Set the reserve aside, and begin to watch the disk."""
        with logging_failure("setting the disk's reserve aside"):
            await self._keep_reserve()
        self._tasks.every(_UPKEEP_SECONDS, self._keep_reserve, "keeping the disk's reserve")
        self._tasks.every(_UPKEEP_SECONDS, self._read_quotas, "reading the quotas of bytes")
        self._tasks.every(self._look_seconds, self._look, "sharing out the disk")

    def _look_seconds(self) -> float:
        return (
            _LOOK_SECONDS if self._is_short else max(_LOOK_SECONDS, self._instances.sweep_seconds)
        )

    async def close(self) -> None:
        """Stop watching the disk."""
        await self._tasks.cancel()

    async def _keep_reserve(self) -> None:
        space = self.space()
        if space.free_bytes > self.reserve_of(space):
            with as_storage_errors("set room aside for the catalog"):
                await asyncio.to_thread(self._store.database.ballast.fill)
        await self._store.layers.blockd.keep_reserve(self.reserve_of(space))

    async def _read_quotas(self) -> None:
        def subtract(db: Connection, limits: dict[str, int]) -> dict[str, int]:
            used = {name: db.scalar(select(owners.stored_bytes(name))) or 0 for name in limits}
            return {name: limit - used[name] for name, limit in limits.items()}

        limits = await self._keys.run(_storage_quotas)
        self._quota_room = await self._store.database.run(subtract, limits) if limits else {}

    async def _collect(self) -> None:
        began = time.monotonic()
        try:
            await asyncio.shield(self._store.collect())
            await self._runtime.repository_sync.make_room()
        finally:
            rest = max(1, _REST_PER_COLLECTION * (time.monotonic() - began))
            self._collect_after = time.monotonic() + rest

    async def _collect_if_short(self) -> None:
        space = self.space()
        reserve = self.reserve_of(space)
        # A guest can hold about a fifth of its memory in writes that it has yet to make.
        largest = max((each.sandbox.spec.memory_mib for each in self._instances.live()), default=0)
        was_short = self._is_short
        self._is_short = space.free_bytes < 2 * reserve + max(reserve, (largest << 20) // 4)
        is_due = time.monotonic() >= self._collect_after or not was_short
        if self._is_short and is_due and (not self._collection or self._collection.done()):
            self._collection = self._tasks.start(self._collect(), "making room on the disk")
            if not was_short:
                await asyncio.wait([self._collection], timeout=_COLLECTION_SECONDS)

    async def _measure(self) -> None:
        """Update the writers: every live guest while the disk is short, and else those of keys."""
        earlier, self._writers = self._writers, {}
        for instance in self._instances.live():
            known = earlier.get(instance.id)
            if not known or known.machine is not instance.machine:
                known = _Writer(instance, instance.machine)
            is_limited = known.told_room is not None or known.held_at is not None
            if self._is_short or is_limited or instance.sandbox.spec.owner in self._quota_room:
                self._writers[instance.id] = known
        uppers = [(writer, writer.machine.files.upper) for writer in self._writers.values()]

        def measure() -> list[int]:
            return [
                self._store.layers.allocated_bytes(upper) if upper else 0 for _, upper in uppers
            ]

        sizes = await asyncio.to_thread(measure) if uppers else []
        for (writer, upper), allocated in zip(uppers, sizes, strict=True):
            writer.note(upper, allocated)
            if not self._is_short:
                writer.size_before = None
            elif writer.size_before is None:
                writer.size_before = writer.size

    def _rooms(self, free: int, reserve: int) -> dict[str, tuple[int, str]]:
        """Return how much more each guest that is limited may write, and why."""
        rooms = {}
        # One that has hardly written since the disk became short would fail for others' sake.
        big = [
            writer
            for writer in self._writers.values()
            if writer.size_before is not None and writer.size - writer.size_before > reserve // 4
        ]
        for rank, writer in enumerate(sorted(big, key=lambda writer: -writer.size)):
            kept = 2 * reserve if rank == 0 else reserve * 3 // 2
            rooms[writer.instance.id] = free - kept, _DISK_IS_SHORT

        written: collections.Counter[str] = collections.Counter()
        for writer in self._writers.values():
            written[writer.instance.sandbox.spec.owner] += writer.upper_bytes
        for sandbox_id, writer in self._writers.items():
            spec = writer.instance.sandbox.spec
            if spec.owner in self._quota_room:
                room = self._quota_room[spec.owner] - written[spec.owner]
                if room < max(reserve, (spec.memory_mib << 20) // 4):
                    limit = room, _QUOTA_IS_SHORT
                    rooms[sandbox_id] = min(limit, rooms.get(sandbox_id, limit))
        return rooms

    async def _look(self) -> None:
        await self._collect_if_short()
        await self._measure()
        space = self.space()
        reserve = self.reserve_of(space)
        self._runtime.volumes.is_disk_short = space.free_bytes < reserve * 3 // 2
        rooms = self._rooms(space.free_bytes, reserve)
        for sandbox_id, writer in self._writers.items():
            room, cause = rooms.get(sandbox_id, (None, None))
            if writer.instance.state is RUNNING:
                self._enforce(writer, room, max(_MIN_OVERRUN_BYTES, reserve // 4))
            if cause and not writer.machine.disk_limit_cause:
                log.warning("sandbox %s: %s", sandbox_id, cause)
                with logging_failure("recording a limit on a sandbox's disk"):
                    await self._store.database.run(journal.note, sandbox_id, cause)
            writer.machine.disk_limit_cause = cause

    def _enforce(self, writer: _Writer, room: int | None, allowed_overrun: int) -> None:
        """Tell a guest its room, and stop one that writes far past it, as root in it can."""
        if room is None or room > _STEP_BYTES:
            writer.size_when_full = None
        elif writer.size_when_full is None:
            writer.size_when_full = writer.size
        full_at = writer.size_when_full
        must_hold = full_at is not None and writer.size > full_at + allowed_overrun
        # A snapshot sets a guest running again, and it is then stopped once more.
        held_at = writer.size if must_hold else None
        if held_at != writer.held_at:
            if writer.held_at is None:
                log.warning("sandbox %s is stopped: it wrote past its room", writer.instance.id)
            writer.held_at = held_at
            self._tasks.start(self._hold(writer), "stopping a guest that fills the disk")
        told = writer.told_room
        has_changed = (
            room != told if room is None or told is None else abs(room - told) > _STEP_BYTES
        )
        if has_changed and (not writer.task or writer.task.done()):
            writer.task = self._tasks.start(_tell(writer, room), "limiting a guest's disk")

    async def _hold(self, writer: _Writer) -> None:
        operations, sandbox_id = self._instances.operations, writer.instance.id
        await operations.run(sandbox_id, functools.partial(_stop_or_resume, writer))


async def _stop_or_resume(writer: _Writer) -> None:
    """Stop a guest without counting that as a stall, since the cause is its own."""
    instance, machine = writer.instance, writer.machine
    if instance.state is RUNNING and instance.machine is machine and not machine.is_stopped:
        await (machine.vm.resume() if writer.held_at is None else machine.vm.stop())


async def _tell(writer: _Writer, room: int | None) -> None:
    # An old snapshot's envd cannot do it, a guest need not answer, and a sandbox may end.
    with contextlib.suppress(GuestError, GuestUnreachable, NotRunning, Rewound):
        await usage.limit_disk(writer.machine.envd, room)
    writer.told_room = room
