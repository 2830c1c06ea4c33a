"""Runs blockd and sends it requests."""

import asyncio
import contextlib
import shutil
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from agentenv import wire
from agentenv.errors import StorageError
from agentenv.host.processes import Process, connect_to, listen_at
from agentenv.layers.extents import Extents, Table, extents_from_bytes
from agentenv.layers.lsmt import HEADER_SIZE
from agentenv.programs import native_program

_PROTOCOL = 1
_LARGEST_REPLY = 1 << 30
_ANSWER_SECONDS = 120
_COPY_SECONDS = 3600


class _Request(IntEnum):
    LIST = 16
    PUT_VIEW = 17
    PUT_DISK = 18
    CHANGES = 19
    REMOVE = 20
    COPY = 21


@dataclass(frozen=True)
class Changes:
    """What a disk's upper layer holds, and how many writes that took."""

    revision: int
    extents: Extents


def _table_fields(table: Table) -> wire.Field:
    return list(table.sources), table.extents.tobytes()


class Blockd:
    process: Process

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._socket = directory / "control"
        self._mountpoint = directory / "devices"

    async def start(self) -> None:
        self._mountpoint.mkdir(parents=True, exist_ok=True)
        with listen_at(self._socket) as listener:
            arguments = [str(native_program("blockd")), str(self._mountpoint)]
            self.process = await Process.start(arguments, self._directory, stdin=listener.fileno())
        try:
            await self.names()
        except StorageError:
            await self.process.kill()
            raise StorageError(f"blockd did not start: {self.process.last_words()}") from None

    async def adopt_or_start(self) -> None:
        if found := next(Process.find_under(self._directory), None):
            self.process = found
        else:
            await self.start()

    async def stop(self) -> None:
        await self.process.kill()
        shutil.rmtree(self._directory, ignore_errors=True)

    def path(self, name: str) -> Path:
        """Where a device can be opened. The mount exists only in blockd's own namespace."""
        return Path(f"/proc/{self.process.pid}/root{self._mountpoint}/{name}")

    async def names(self) -> set[str]:
        fields, names = wire.Fields(await self._call(_Request.LIST)), set()
        while fields:
            names.add(fields.text())
        return names

    async def put_view(self, name: str, size: int, table: Table, *, is_memory: bool) -> None:
        """Makes a read-only device, or gives one a new table for the same content. When this
        returns, nothing reads from the old table's sources any more."""
        await self._call(_Request.PUT_VIEW, name, size, is_memory, _table_fields(table))

    async def put_disk(self, name: str, view: str, upper: Path, revision: int = 0) -> None:
        """Makes a writable device, or moves one to another view. If `upper` is new too, the view
        must hold the old one's content as of `revision`."""
        await self._call(_Request.PUT_DISK, name, view, str(upper), revision)

    async def changes(self, name: str) -> Changes:
        """Fails if any I/O on the disk has failed."""
        fields = wire.Fields(await self._call(_Request.CHANGES, name))
        return Changes(fields.number(), extents_from_bytes(fields.data()))

    async def remove(self, name: str) -> None:
        await self._call(_Request.REMOVE, name)

    async def copy(
        self, table: Table, output: Path, *, baseline: str | None, background: bool
    ) -> Extents:
        """Packs what `table` covers into `output`, after room for a header. Leaves out pages that
        equal the view `baseline`, and only notes zero pages."""
        fields = (str(output), baseline or "", HEADER_SIZE, background, _table_fields(table))
        return extents_from_bytes(await self._call(_Request.COPY, fields, seconds=_COPY_SECONDS))

    async def _call(
        self, request: _Request, *fields: wire.Field, seconds: float = _ANSWER_SECONDS
    ) -> bytes:
        try:
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_unix_connection(sock=connect_to(self._socket))
                with contextlib.closing(writer):
                    writer.write(wire.frame(request, wire.pack(_PROTOCOL, *fields)))
                    kind, payload = await wire.read_frame(reader, _LARGEST_REPLY)
        except (OSError, EOFError) as error:
            raise StorageError(f"blockd does not answer: {error!r}") from error
        if kind == wire.ERROR:
            refusal = wire.Fields(payload)
            raise StorageError.from_errno(refusal.number(), refusal.text())
        return payload
