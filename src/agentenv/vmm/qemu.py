"""The QEMU driver: its `microvm` machine, on KVM or under emulation."""

import asyncio
import base64
import contextlib
import os
import shutil
import socket
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Self

from qemu.qmp import EventListener, QMPClient, QMPError

from agentenv.errors import VmmError
from agentenv.host.processes import Process, connect_to, listen_at
from agentenv.host.tasks import cancel
from agentenv.layers.extents import Table
from agentenv.network.slot import CARDS, Slot
from agentenv.vmm.interface import MEMORY_SUFFIX, BootFiles, Hardware, Trouble
from agentenv.vmm.pagemap import private_pages
from agentenv.vmm.qemu_machine import CONSOLE_SIZE, QemuMachine, drive, private_memory

_ANSWER_SECONDS = 120
_SOCKET = "qmp"
_STATE = "state"
_TROUBLES = ("SHUTDOWN", "BLOCK_IO_ERROR")


class _Monitor(QMPClient):
    def __init__(self) -> None:
        super().__init__()
        self.troubles = EventListener(_TROUBLES)
        self.migration = EventListener("MIGRATION")
        self.register_listener(self.troubles)
        self.register_listener(self.migration)
        # The default listener would keep every event for as long as the VM lives.
        self.events.event_filter = lambda _: False


class QemuVm:
    def __init__(self, process: Process) -> None:
        self.process = process
        self._monitor = _Monitor()
        self._socket: socket.socket

    @classmethod
    async def launch(cls, arguments: Sequence[str], directory: Path, slot: Slot) -> Self:
        await asyncio.to_thread(directory.mkdir, parents=True)
        try:
            with listen_at(directory / _SOCKET) as listener:
                chardev = f"socket,id=qmp,fd={listener.fileno()},server=on,wait=off"
                process = await Process.start(
                    [*arguments, "-chardev", chardev, "-mon", "chardev=qmp,mode=control"],
                    directory,
                    pass_fds=[listener.fileno()],
                    network=slot.namespace,
                )
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        vm = cls(process)
        async with vm.killed_on_failure():
            await vm.connect()
        return vm

    @contextlib.asynccontextmanager
    async def killed_on_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self.kill()
            raise

    @contextlib.asynccontextmanager
    async def _talking(self, about: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                yield
        except (QMPError, OSError) as error:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.process.exited.wait(), 0.2)
            cause = self.process.last_words() if self.process.exited.is_set() else repr(error)
            raise VmmError(f"QEMU failed at {about}: {cause}") from error

    async def connect(self) -> None:
        async with self._talking("start-up"):
            self._socket = connect_to(self.process.directory / _SOCKET)
            await self._monitor.connect(self._socket)

    async def execute(self, command: str, **arguments: object) -> Any:
        async with self._talking(command):
            return await self._monitor.execute(command, arguments)

    async def _event(self, listener: EventListener) -> Any:
        """The next event, or None if the process ends first."""
        event = asyncio.create_task(listener.get())
        exited = asyncio.create_task(self.process.exited.wait())
        try:
            await asyncio.wait([event, exited], return_when=asyncio.FIRST_COMPLETED)
            return event.result() if event.done() else None
        finally:
            await cancel(event, exited)

    async def migrate(self, command: str, fd: int) -> None:
        """Runs `migrate` or `migrate-incoming` on an open file, to its end."""
        events = [{"capability": "events", "state": True}]
        await self.execute("migrate-set-capabilities", capabilities=events)
        async with self._talking("getfd"):
            socket.send_fds(self._socket, [b" "], [fd])
        await self.execute("getfd", fdname=_STATE)
        await self.execute(command, uri=f"fd:{_STATE}")
        async with self._talking(command):
            while event := await self._event(self._monitor.migration):
                if event["data"]["status"] == "completed":
                    return
                if event["data"]["status"] == "failed":
                    break
            raise QMPError("the migration failed")

    async def stop(self) -> None:
        await self.execute("stop")

    async def proceed(self) -> None:
        await self.execute("cont")

    async def save_state(self) -> bytes:
        # Despite its name, this needs no Xen. It is the one command that saves without RAM.
        await self.execute("xen-save-devices-state", filename=_STATE, live=False)
        return await asyncio.to_thread((self.process.directory / _STATE).read_bytes)

    async def changed_memory(self) -> Table:
        return await asyncio.to_thread(private_pages, self.process.pid, MEMORY_SUFFIX)

    async def release_network(self) -> None:
        for card in CARDS:
            await self.execute("netdev_del", id=card.tap)

    async def next_trouble(self) -> Trouble:
        event = await self._event(self._monitor.troubles)
        if event is None:
            return Trouble.VMM_EXITED
        if event["event"] == "BLOCK_IO_ERROR":
            return Trouble.STORAGE_FULL if event["data"].get("nospace") else Trouble.STORAGE_FAILED
        if not event["data"].get("guest"):
            return Trouble.VMM_EXITED
        panicked = "Kernel panic" in await self.console()
        return Trouble.GUEST_PANICKED if panicked else Trouble.GUEST_SHUT_DOWN

    async def console(self) -> str:
        # In pieces: the monitor's client refuses long lines.
        text = b""
        with contextlib.suppress(VmmError):
            while len(text) < CONSOLE_SIZE and (
                piece := await self.execute(
                    "ringbuf-read", device="console", size=16384, format="base64"
                )
            ):
                text += base64.b64decode(piece)
        return text.decode(errors="replace")

    async def kill(self) -> None:
        await self.process.kill()
        # It raises whatever ended the connection, which here is the kill.
        with contextlib.suppress(QMPError, OSError, EOFError):
            await self._monitor.disconnect()
        await asyncio.to_thread(shutil.rmtree, self.process.directory, ignore_errors=True)


class QemuDriver:
    def __init__(self, machine: QemuMachine) -> None:
        self.platform = machine.platform
        self._machine = machine

    def _arguments(self, hardware: Hardware) -> list[str]:
        memory = private_memory(hardware.memory)
        disks = drive(hardware.disk), drive(hardware.modules)
        return self._machine.arguments(hardware.size, memory, *disks)

    async def boot(self, directory: Path, hardware: Hardware, files: BootFiles) -> QemuVm:
        arguments = self._arguments(hardware) + self._machine.boot_arguments(files)
        return await QemuVm.launch(arguments, directory, hardware.slot)

    async def restore(self, directory: Path, hardware: Hardware, state: bytes) -> QemuVm:
        with os.fdopen(os.memfd_create("state"), "w+b") as file:
            file.write(state)
            file.seek(0)
            arguments = [*self._arguments(hardware), "-incoming", "defer"]
            vm = await QemuVm.launch(arguments, directory, hardware.slot)
            async with vm.killed_on_failure():
                await vm.migrate("migrate-incoming", file.fileno())
        return vm

    async def adopt(self, process: Process) -> QemuVm:
        vm = QemuVm(process)
        await vm.connect()
        return vm
