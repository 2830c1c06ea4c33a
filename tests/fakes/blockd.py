"""blockd in Python. It speaks the real protocol and uses real layer files, but mounts nothing."""

import asyncio
import contextlib
import errno
import functools
import io
import os
import shutil
import time
from pathlib import Path

import numpy as np

from agentenv import wire
from agentenv.host.processes import connect_to, listen_at
from agentenv.storage.layers.blockd import Blockd
from agentenv.storage.layers.extents import ZERO, extents_from_bytes, join_neighbours
from fakes.processes import FakeProcess

PAGE = 4096
_HEADER_SIZE = 4096
_CHUNK = 64 * 1024
_FETCH = 16
_RETRY_SECONDS = 0.05


class Absent(Exception):
    """A read needs a part of a layer that has not been fetched: its ID, position and length."""


def pages_of(offset, length):
    """Return the offsets of the pages that a range touches."""
    return range(offset - offset % PAGE, offset + length, PAGE)


def as_extents(rows):
    """Turn sorted rows of offset, length, source and position into an array."""
    return join_neighbours(np.array(rows, np.int64).reshape(-1, 4))


class _Source:
    """A file that a table reads from. It stays readable after it is unlinked, as in blockd."""

    def __init__(self, path):
        self._name = Path(path).name
        self._file = self._map = None
        self._file = io.FileIO(path)
        with contextlib.suppress(FileNotFoundError):
            self._map = io.FileIO(f"{path}.map")

    def __del__(self):
        for file in filter(None, (self._file, self._map)):
            file.close()

    def read(self, position, length):
        first, last = position // _CHUNK, (position + length - 1) // _CHUNK
        if self._map and 0 in os.pread(self._map.fileno(), last + 1 - first, first):
            raise Absent(self._name, position, length)
        data = os.pread(self._file.fileno(), length, position)
        if len(data) < length:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return data


class _Table:
    def __init__(self, fields):
        self._sources = [_Source(fields.text()) for _ in range(fields.number())]
        self.rows = extents_from_bytes(fields.data()).tolist()

    def read(self, offset, length):
        data = bytearray(length)
        for start, size, source, position in self.rows:
            first, end = max(start, offset), min(start + size, offset + length)
            if first < end and source != ZERO:
                piece = self._sources[source].read(position + first - start, end - first)
                data[first - offset : end - offset] = piece
        return bytes(data)


class View:
    """A read-only device."""

    def __init__(self, size, table):
        self.size, self.table = size, table
        # For each 64 KiB that has been read: when, in tenths of a second.
        self.read_at = {}

    def read(self, offset, length):
        for unit in range(offset // _CHUNK, -(-(offset + length) // _CHUNK)):
            self.read_at[unit] = int(time.monotonic() * 10)
        return self.table.read(offset, length)


class PrivatePages:
    """Pages in a sparse file that hide those of a device below."""

    def __init__(self, path, start=0):
        self.path, self._start = path, start
        self.offsets = set()
        self.writes = 0

    @functools.cached_property
    def file(self):
        """It is opened at its first use, so that 10,000 idle guests fit in 20,000 descriptors."""
        return io.FileIO(self.path, "r+")

    def close(self):
        if "file" in vars(self):
            self.file.close()

    def read(self, below, offset, length):
        pages = [
            os.pread(self.file.fileno(), PAGE, self._start + page)
            if page in self.offsets
            else below.read(page, PAGE)
            for page in pages_of(offset, length)
        ]
        return b"".join(pages)[offset % PAGE :][:length]

    def write(self, offset, data):
        """Write whole pages, the last of them padded."""
        assert offset % PAGE == 0
        os.pwrite(self.file.fileno(), data + bytes(-len(data) % PAGE), self._start + offset)
        self.offsets.update(pages_of(offset, len(data)))
        self.writes += 1

    def extents(self):
        return as_extents([(page, PAGE, 0, self._start + page) for page in sorted(self.offsets)])


class Disk:
    """A writable device: an upper layer over a view."""

    def __init__(self, base, upper):
        self.base, self.upper = base, upper

    def read(self, offset, length):
        return self.upper.read(self.base, offset, length)

    def write(self, offset, data):
        self.upper.write(offset, data)


def _unequal(one, other, rows):
    pages = sorted({page for row in rows for page in pages_of(*row[:2])})
    return [page for page in pages if one.read(page, PAGE) != other.read(page, PAGE)]


class FakeBlockd(FakeProcess):
    """The daemon. `crash` ends it, and all its devices with it."""

    def __init__(self, host, directory):
        super().__init__(directory)
        self.devices = {}
        # A test puts a disk's name here with an errno, to have it reported as stalled.
        self.stalls = {}
        self._host = host
        self._server = None

    async def listen(self):
        (self.directory / "devices").mkdir(parents=True, exist_ok=True)
        self._server = await asyncio.start_unix_server(
            lambda *streams: self._host.spawn(self._serve(*streams)),
            sock=listen_at(self.directory / "control"),
            backlog=4096,
        )

    def on_signal(self):
        if self.exited.is_set():
            self._server.close()
            for name in list(self.devices):
                self._remove_device(name)

    def device(self, name):
        if name not in self.devices:
            raise OSError(errno.ENOENT, f"there is no device {name}")
        return self.devices[name]

    async def fetch(self, absent):
        """Ask the server for a part of a layer. With no answer, the caller just tries again."""
        try:
            connection = connect_to(self.directory / "fetcher")
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            with contextlib.closing(writer):
                writer.write(wire.frame(_FETCH, wire.pack(*absent.args)))
                kind, _ = await wire.read_frame(reader, PAGE)
        except (OSError, EOFError):
            await asyncio.sleep(_RETRY_SECONDS)
            return
        if kind == wire.ERROR:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            kind, payload = await wire.read_frame(reader, 1 << 30)
            try:
                answer = wire.frame(wire.OK, await self._answer(kind, payload, reader))
            except OSError as error:
                answer = wire.frame(wire.ERROR, wire.pack(error.errno, error.strerror))
            if not self.exited.is_set() and not writer.is_closing():
                writer.write(answer)

    async def _answer(self, kind, payload, reader):
        while not self.exited.is_set():
            fields = wire.Fields(payload)
            assert fields.number() == 1
            try:
                return self._HANDLERS[kind](self, fields) or b""
            except Absent as absent:
                await self.fetch(absent)
            if reader.at_eof():
                break
        raise EOFError

    def _list(self, _):
        return wire.pack(*self.devices)

    def _put_view(self, fields):
        name, size, _ = fields.text(), fields.number(), fields.number()
        table = _Table(fields)
        self.devices.setdefault(name, View(size, table)).table = table
        (self.directory / "devices" / name).touch()

    def _put_disk(self, fields):
        name, base, path = fields.text(), self.device(fields.text()), fields.text()
        disk = self.devices.get(name)
        if disk and disk.base.size != base.size:
            raise OSError(errno.EEXIST, f"{name} exists with another kind or size")
        if disk and disk.upper.path == path:
            disk.base = base
            return
        if disk and disk.upper.writes != fields.number():
            raise OSError(errno.ESTALE, f"{name} was written while it was being sealed")
        upper = PrivatePages(path, _HEADER_SIZE)
        if disk:
            disk.upper.close()
        self.devices[name] = Disk(base, upper)

    def _changes(self, fields):
        upper = self.device(fields.text()).upper
        return wire.pack(upper.writes, upper.extents().tobytes())

    def _remove(self, fields):
        self._remove_device(fields.text())

    def _remove_device(self, name):
        self.stalls.pop(name, None)
        (self.directory / "devices" / name).unlink(missing_ok=True)
        device = self.devices.pop(name, None)
        if isinstance(device, Disk):
            device.upper.close()

    def _copy(self, fields):
        path, baseline_name, position = fields.text(), fields.text(), fields.number()
        fields.number()
        table, rows = _Table(fields), []
        baseline = self.device(baseline_name).table if baseline_name else None
        with open(path, "r+b") as output:
            output.truncate(position)
            output.seek(position)
            for start, size, source, _ in table.rows:
                if source == ZERO:
                    rows.append((start, size, ZERO, 0))
                    continue
                for offset in range(start, start + size, PAGE):
                    page = table.read(offset, min(PAGE, start + size - offset))
                    if baseline and page == baseline.read(offset, len(page)):
                        continue
                    if any(page):
                        rows.append((offset, len(page), 0, output.tell()))
                        output.write(page)
                    else:
                        rows.append((offset, len(page), ZERO, 0))
        return as_extents(rows).tobytes()

    def _expose(self, fields):
        self.device(fields.text())
        return wire.pack(-1)

    def _stalled(self, _):
        return wire.pack(*self.stalls.items())

    def _reads(self, fields):
        view = self.devices.get(fields.text())
        return wire.pack(*sorted(view.read_at.items())) if view else b""

    def _overlay(self, fields):
        wanted, mapped = self.device(fields.text()), self.device(fields.text())
        vm = self._take_vm(fields)
        for offset in _unequal(wanted, mapped, wanted.table.rows + mapped.table.rows):
            vm.memory.write(offset, wanted.read(offset, PAGE))

    def _take_vm(self, fields):
        vm = self._host.vms.get(Path(fields.text()).parent.name)
        if not vm:
            raise OSError(errno.ESRCH, "cannot write a guest's memory: its VMM has ended")
        return vm

    def _compare(self, fields):
        wanted, mapped = self.device(fields.text()), self.device(fields.text())
        private = _Table(fields)
        differences = _unequal(wanted, mapped, wanted.table.rows + mapped.table.rows)
        lists = differences, _unequal(wanted, private, private.rows)
        return wire.pack(
            *(as_extents([(at, PAGE, 0, at) for at in each]).tobytes() for each in lists)
        )

    def _fill(self, fields):
        wanted, vm = self.device(fields.text()), self._take_vm(fields)
        fields.number(), fields.text()
        for offset, length, _, _ in extents_from_bytes(fields.data()).tolist():
            vm.memory.write(offset, wanted.read(offset, length))

    def _do_nothing(self, _):
        pass

    # By the kinds in docs/formats.md, which begin at 16.
    _HANDLERS = dict(  # noqa: RUF012
        enumerate(
            [
                *(_list, _put_view, _put_disk, _changes, _remove, _copy, _expose, _stalled),
                *(_do_nothing, _reads, _do_nothing, _overlay, _do_nothing, _compare, _fill),
            ],
            16,
        )
    )


class BlockdClient(Blockd):
    """The real client, with its failpoints, but it starts and adopts a `FakeBlockd`."""

    def __init__(self, host, settings):
        self._host, self._place = host, settings.runtime_path / "blockd"
        self._has_restarted = asyncio.Event()
        super().__init__(self._place, settings.blockd)

    async def start(self):
        daemon = FakeBlockd(self._host, self._place)
        await daemon.listen()
        self.process = self._host.blockd = daemon
        self._has_restarted.set()

    async def wait_for_restart(self):
        if self.process.exited.is_set():
            self._has_restarted.clear()
            await self._has_restarted.wait()

    async def adopt(self):
        if not self._host.blockd or self._host.blockd.exited.is_set():
            return False
        self.process = self._host.blockd
        return True

    async def stop(self):
        await self.process.kill()
        shutil.rmtree(self._place, ignore_errors=True)

    def path(self, name):
        # A view has an empty file there. A fake VM finds the device by its name.
        return self._place / "devices" / name
