"""The QEMU driver: its `microvm` machine, on KVM or under emulation."""

import asyncio
import base64
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

from qemu.qmp import EventListener, QMPClient, QMPError

from agentenv.config import MOST_VCPUS, MachineSettings
from agentenv.errors import VmmError
from agentenv.host.confinement import Shared
from agentenv.host.jail import Jail, Jailer, Program
from agentenv.host.processes import connect_to, listen_at
from agentenv.host.tasks import cancel, gather_all, undone_on_failure
from agentenv.layers.extents import Table
from agentenv.network.slot import CARDS, Slot, replace_taps_of, slot_or_new
from agentenv.vmm import hardware as parts
from agentenv.vmm.console import Tail
from agentenv.vmm.interface import ANSWER_SECONDS, BootFiles, Hardware, Trouble, read_state
from agentenv.vmm.pagemap import changed_pages
from agentenv.vmm.qemu_machine import QemuMachine

_SOCKET = "qmp"
_CONSOLE_PIECE = 16384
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
    def __init__(self, jail: Jail) -> None:
        self.jail = jail
        self._monitor = _Monitor()
        self._console = Tail()
        self._socket: socket.socket

    @classmethod
    async def launch(
        cls, arguments: Sequence[str], files: Mapping[str, Shared], jail: Jail, slot: Slot
    ) -> Self:
        self = cls(jail)
        async with undone_on_failure(self.kill):
            with listen_at(jail.directory / _SOCKET) as listener:
                chardev = f"socket,id=qmp,fd={listener.fileno()},server=on,wait=off"
                arguments = [*arguments, "-chardev", chardev, "-mon", "chardev=qmp,mode=control"]
                program = Program(arguments, files, [parts.STATE], [listener.fileno()])
                await jail.start(program, slot.namespace)
            await self._connect()
            jail.withdraw_if_device(parts.DISK)
        return self

    @classmethod
    async def adopt(cls, jail: Jail) -> Self:
        self = cls(jail)
        await self._connect()
        return self

    @contextlib.asynccontextmanager
    async def _talking(self, about: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                yield
        except (QMPError, OSError) as error:
            cause = self.last_words() if await self.jail.process.ends_soon() else repr(error)
            raise VmmError(f"QEMU failed at {about}: {cause}") from error

    def last_words(self) -> str:
        return self.jail.process.last_words()

    async def _connect(self) -> None:
        async with self._talking("start-up"):
            self._socket = connect_to(self.jail.directory / _SOCKET)
            await self._monitor.connect(self._socket)

    async def execute(self, command: str, **arguments: object) -> Any:
        async with self._talking(command):
            return await self._monitor.execute(command, arguments)

    async def _event(self, listener: EventListener) -> Any:
        """The next event, or None if the process ends first."""
        event = asyncio.create_task(listener.get())
        exited = asyncio.create_task(self.jail.process.exited.wait())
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
        await self.execute("getfd", fdname=parts.STATE)
        await self.execute(command, uri=f"fd:{parts.STATE}")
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
        await self.execute("xen-save-devices-state", filename=parts.STATE, live=False)
        return await read_state(self.jail.path(parts.STATE))

    async def changed_memory(self) -> Table:
        return await asyncio.to_thread(changed_pages, self.jail.process.pid, parts.MEMORY)

    async def release_network(self) -> None:
        for card in CARDS:
            await self.execute("netdev_del", id=card.tap)
        # Later versions go on holding them.
        await replace_taps_of(self.jail.process.pid)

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

    async def _tail(self) -> Tail:
        # In pieces: the monitor's client refuses long lines. Each can be read only once.
        with contextlib.suppress(VmmError):
            for _ in range(parts.CONSOLE_SIZE // _CONSOLE_PIECE):
                piece = await self.execute(
                    "ringbuf-read", device="console", size=_CONSOLE_PIECE, format="base64"
                )
                if not piece:
                    break
                self._console.add(base64.b64decode(piece))
        return self._console

    async def console(self) -> str:
        return (await self._tail()).text()

    async def console_news(self) -> str:
        return (await self._tail()).news()

    async def kill(self) -> None:
        await self.jail.destroy()
        # It raises whatever ended the connection, which here is the kill.
        with contextlib.suppress(QMPError, OSError, EOFError):
            await self._monitor.disconnect()


class QemuDriver:
    most_vcpus = MOST_VCPUS
    passes_on_io_errors = False

    def __init__(self, machine: QemuMachine, jailer: Jailer, settings: MachineSettings) -> None:
        self.machine = machine
        self.platform = machine.platform
        self._jailer = jailer
        self._settings = settings

    async def _launch(
        self, hardware: Hardware, arguments: list[str], files: dict[str, Shared]
    ) -> QemuVm:
        machine, settings = self.machine, self._settings
        is_direct = await asyncio.to_thread(hardware.disk.is_block_device)
        arguments[:0] = machine.arguments(hardware.size, settings.disk_rate_limit, direct=is_direct)
        files |= machine.runtime | parts.storage(hardware, machine.memory_access)
        async with slot_or_new(hardware.slot, settings.network_rate_limit) as slot:
            return await QemuVm.launch(arguments, files, await self._jailer.create(), slot)

    async def boot(self, hardware: Hardware, files: BootFiles) -> QemuVm:
        arguments = self.machine.boot_arguments(files.arguments)
        vm = await self._launch(hardware, arguments, parts.boot_files(files))
        async with undone_on_failure(vm.kill):
            await vm.jail.limit(parts.limits(hardware.size))
        return vm

    async def restore(self, hardware: Hardware, state: bytes) -> QemuVm:
        with os.fdopen(os.memfd_create("state"), "w+b") as file:
            file.write(state)
            file.seek(0)
            vm = await self._launch(hardware, ["-incoming", "defer"], {})
            async with undone_on_failure(vm.kill):
                await gather_all(
                    vm.jail.limit(parts.limits(hardware.size)),
                    vm.migrate("migrate-incoming", file.fileno()),
                )
        return vm

    def start_ahead(self, count: int) -> None:
        """QEMU needs its guest's size and files from the start."""

    async def close(self) -> None:
        """It keeps none."""
