"""Runs blockd and sends it requests."""

import asyncio
import contextlib
import errno
import logging
import os
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agentenv import failpoints, wire
from agentenv.config import BlockdSettings
from agentenv.errors import StorageError
from agentenv.host import durable
from agentenv.host.probes import native_program
from agentenv.host.processes import Process, connect_to, listen_at
from agentenv.storage.layers.extents import (
    Extents,
    ExtentTable,
    extents_from_bytes,
    subtract,
    union,
)
from agentenv.storage.layers.lsmt import HEADER_SIZE
from agentenv.tasks import logging_failure

log = logging.getLogger(__name__)

# The granularity at which reads of a view are noted. native/blockd/device.c has it as well.
UNIT = 64 * 1024

_PROTOCOL = 1
_PIECE_BYTES = 1 << 16
_ANSWER_SECONDS = 120
_COPY_SECONDS = 3600
# Every request can be repeated, for when blockd has crashed and its keeper has started another.
_ATTEMPTS = 4


class _Request(IntEnum):
    LIST = 16
    PUT_VIEW = 17
    PUT_DISK = 18
    CHANGES = 19
    REMOVE = 20
    COPY = 21
    EXPOSE = 22
    STALLED = 23
    FINISH = 24
    READS = 25
    DROP = 26
    OVERLAY = 27
    RESERVE = 28
    COMPARE = 29
    FILL = 30


@dataclass(frozen=True)
class Changes:
    """What a disk's upper layer holds, and how many writes that took."""

    revision: int
    extents: Extents


def _table_fields(table: ExtentTable) -> wire.Field:
    return list(table.sources), table.extents.tobytes()


async def _exchange(connection: socket.socket, frame: bytes) -> tuple[int, bytes]:
    """Send a request and read its answer. A stream would cost more than most requests do."""
    loop, received = asyncio.get_running_loop(), bytearray()
    await loop.sock_sendall(connection, frame)
    while piece := await loop.sock_recv(connection, _PIECE_BYTES):
        received += piece
        if answer := wire.whole_frame(received):
            return answer
    raise EOFError


class Blockd:
    """The client of blockd, the process that serves layers as devices and outlives the server."""

    # The keeper, whose child does the work. If this ends, all devices have gone.
    process: Process
    # Whether it was adopted from an earlier release, and so cannot reload VMMs or keep a reserve.
    is_outdated = False

    def __init__(self, directory: Path, settings: BlockdSettings) -> None:
        self._uses_ublk = settings.transport == "ublk"
        self._directory = directory
        self._socket = directory / "control"
        self.fetcher_socket = directory / "fetcher"
        self._mountpoint = directory / "devices"
        self._has_started = asyncio.Event()

    async def start(self) -> None:
        """Start blockd, and wait until it answers."""
        self._mountpoint.mkdir(parents=True, exist_ok=True)
        with listen_at(self._socket) as listener:
            arguments = [str(native_program("blockd")), str(self._mountpoint)]
            self.process = await Process.start(arguments, self._directory, stdin=listener.fileno())
        try:
            await self.names()
        except StorageError:
            await self.process.kill()
            raise StorageError(f"blockd did not start: {self.process.exit_summary()}") from None
        self._has_started.set()

    async def wait_for_restart(self) -> None:
        """Give the server a while to start another blockd, if this one has ended."""
        if self.process.exited.is_set():
            self._has_started.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_started.wait(), _ANSWER_SECONDS)

    async def adopt(self) -> bool:
        """Take over the blockd that an earlier server left running, and return whether one was."""
        if found := next(Process.find_under(self._directory), None):
            self.process = found
            self.is_outdated = not await self._knows(max(_Request))
        if self.is_outdated:
            log.warning(
                "blockd is from an earlier release, so no VMM is reused and guests can fill the "
                "disk; stop the server with SIGTERM once to replace it"
            )
        return found is not None

    async def _knows(self, request: _Request) -> bool:
        # Without its fields, a request is refused in any case. The question is with which error.
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                kind, payload = await self._send(wire.frame(request, wire.pack(_PROTOCOL)))
            return kind != wire.ERROR or wire.Fields(payload).number() != errno.ENOSYS
        return True

    async def stop(self) -> None:
        """End blockd. Every disk must have been removed and closed."""
        if not self.process.exited.is_set():
            with logging_failure("removing blockd's devices"):
                await self._call(_Request.FINISH)
        await self.process.kill_with_children()
        shutil.rmtree(self._directory, ignore_errors=True)

    def path(self, name: str) -> Path:
        """Return where a device can be opened. The mount exists only in blockd's namespace."""
        return Path(f"/proc/{self.process.pid}/root{self._mountpoint}/{name}")

    async def names(self) -> set[str]:
        """Return the names of all devices."""
        fields = wire.Fields(await self._call(_Request.LIST))
        names = set()
        while fields:
            names.add(fields.text())
        return names

    async def put_view(self, name: str, size: int, table: ExtentTable, *, is_memory: bool) -> None:
        """Make a read-only device, or give one a new table and stop reading the old sources."""
        await self._call(_Request.PUT_VIEW, name, size, is_memory, _table_fields(table))

    async def put_disk(self, name: str, view: str, upper: Path, revision: int = 0) -> None:
        """Make a writable device, or move one to another view.

        If `upper` is new too, the view must hold the old upper layer's content as of `revision`.
        """
        await self._call(_Request.PUT_DISK, name, view, str(upper), revision)

    async def expose(self, name: str, *, patient: bool = False) -> Path:
        """Return where a VMM opens a new disk. A `patient` disk retries failed I/O for ever."""
        return await self._expose(name, self._uses_ublk, patient)

    async def exposed_at(self, name: str) -> Path:
        """Return the path at which a disk has been exposed."""
        return await self._expose(name, False, False)

    async def _expose(self, name: str, ublk: bool, patient: bool) -> Path:
        number = wire.Fields(await self._call(_Request.EXPOSE, name, ublk, patient)).number()
        return self.path(name) if number < 0 else Path(f"/dev/ublkb{number}")

    async def stalled(self) -> dict[str, StorageError]:
        """Return the patient disks that are holding I/O back, each with the cause."""
        fields = wire.Fields(await self._call(_Request.STALLED))
        found = {}
        while fields:
            name = fields.text()
            code = fields.number()
            found[name] = StorageError.from_errno(code, f"its disk is stalled: {os.strerror(code)}")
        return found

    async def keep_reserve(self, size: int) -> None:
        """Refuse guests' writes while the host's disk has less than this free. A crash ends it."""
        if not self.is_outdated:
            await self._call(_Request.RESERVE, size)

    async def changes(self, name: str, exposed_at: Path) -> Changes:
        """Return what has been written to a disk, or raise if any I/O on it has failed."""
        if exposed_at != self.path(name):
            try:
                # A block device has a cache of its own.
                await asyncio.to_thread(durable.sync, exposed_at)
            except OSError as error:
                raise StorageError(f"I/O on {name} has failed: {error.strerror}") from error
        fields = wire.Fields(await self._call(_Request.CHANGES, name))
        return Changes(fields.number(), extents_from_bytes(fields.data()))

    async def forget_cached(self, name: str, exposed_at: Path) -> None:
        """Drop the kernel's cache of a block device whose content has been replaced."""

        def drop_cache() -> None:
            with open(exposed_at, "rb", 0) as device:
                os.posix_fadvise(device.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        if exposed_at != self.path(name):
            try:
                await asyncio.to_thread(drop_cache)
            except OSError as error:
                raise StorageError(f"cannot open {name}: {error.strerror}") from error

    async def reads(self, view: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the units that have been read, in order, and the monotonic time of each's last."""
        pairs = np.frombuffer(await self._call(_Request.READS, view), np.int64).reshape(-1, 2)
        return pairs[:, 0], pairs[:, 1] / 10

    async def announce_drop(self, path: Path) -> None:
        """Wait until no read relies on what a layer's map said before this call."""
        await self._call(_Request.DROP, str(path))

    async def remove(self, name: str) -> None:
        """Remove a device."""
        await self._call(_Request.REMOVE, name)

    async def copy(
        self, table: ExtentTable, output: Path, *, baseline: str | None, background: bool
    ) -> Extents:
        """Pack `table`'s data into `output`, less zeros and pages equal to the view `baseline`."""
        fields = (str(output), baseline or "", HEADER_SIZE, background, _table_fields(table))
        return extents_from_bytes(await self._call(_Request.COPY, fields, seconds=_COPY_SECONDS))

    async def overlay(
        self, wanted: str, mapped: str, process: Process, regions: Sequence[tuple[int, int, int]]
    ) -> None:
        """Make a process that has mapped the view `mapped` privately see the view `wanted`.

        Each region is an offset in the views, its address in the process, and a length.
        """
        with process.pinned() as directory:
            fields = wanted, mapped, f"{directory}/mem", list(regions)
            await self._call(_Request.OVERLAY, fields, seconds=_COPY_SECONDS)

    async def unwanted_pages(self, wanted: str, mapped: str, private: ExtentTable) -> Extents:
        """List where a stopped process's memory may not be the view `wanted`.

        It has mapped the view `mapped`, and has changed the pages `private`.
        """
        fields = wanted, mapped, _table_fields(private)
        answer = wire.Fields(await self._call(_Request.COMPARE, fields, seconds=_COPY_SECONDS))
        differences, unequal = extents_from_bytes(answer.data()), extents_from_bytes(answer.data())
        return union(subtract(differences, private.extents), unequal)

    async def fill(self, wanted: str, process: Process, ranges: Extents) -> None:
        """Write ranges of a view into a process that has zeros there. Positions are addresses."""
        with process.pinned() as directory:
            memory = f"{directory}/mem"
            fields = wanted, memory, _table_fields(ExtentTable((memory,), ranges))
            await self._call(_Request.FILL, fields, seconds=_COPY_SECONDS)

    async def _send(self, frame: bytes) -> tuple[int, bytes]:
        keeper = self.process
        attempts = _ATTEMPTS
        while True:
            connection = connect_to(self._socket)
            try:
                with connection:
                    return await _exchange(connection, frame)
            except (ConnectionError, EOFError):
                attempts -= 1
                if not attempts or keeper.exited.is_set():
                    raise

    async def _call(
        self, request: _Request, *fields: wire.Field, seconds: float = _ANSWER_SECONDS
    ) -> bytes:
        with failpoints.step(f"blockd.{request.name.lower()}"):
            try:
                async with asyncio.timeout(seconds):
                    kind, payload = await self._send(
                        wire.frame(request, wire.pack(_PROTOCOL, *fields))
                    )
            except (OSError, EOFError) as error:
                cause = str(error) or "it is silent, or has closed its connection"
                raise StorageError(f"blockd does not answer: {cause}") from error
            if kind == wire.ERROR:
                refusal = wire.Fields(payload)
                raise StorageError.from_errno(refusal.number(), refusal.text())
            return payload
