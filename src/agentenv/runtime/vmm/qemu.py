"""The QEMU driver: its `microvm` machine, on KVM or under emulation."""

import asyncio
import base64
import contextlib
import io
import os
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from qemu.qmp import ConnectError, EventListener, QMPClient, QMPError

from agentenv import failpoints
from agentenv.config import MOST_VCPUS, MachineSettings
from agentenv.errors import VmmError
from agentenv.host.confinement import BindMount
from agentenv.host.jail import Jail, Jailer, Program
from agentenv.host.processes import connect_to, listen_at
from agentenv.runtime.network.slot import CARDS, NetworkSlot
from agentenv.runtime.vmm import hardware as parts
from agentenv.runtime.vmm.console import Tail
from agentenv.runtime.vmm.interface import (
    ANSWER_SECONDS,
    BootFiles,
    Hardware,
    Overlay,
    StopReason,
    read_state,
)
from agentenv.runtime.vmm.pagemap import Region, changed_pages, mapped_regions
from agentenv.runtime.vmm.qemu_machine import MEMORY_RULES, QemuMachine
from agentenv.storage.layers.extents import ExtentTable
from agentenv.tasks import cancel, gather_all, undone_on_failure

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
        # While it is staged: the file that it will load, and where its memory is.
        self._state: io.FileIO | None = None
        self._regions: list[Region] = []

    @classmethod
    async def launch(
        cls, arguments: Sequence[str], files: Mapping[str, BindMount], jail: Jail, slot: NetworkSlot
    ) -> Self:
        self = cls(jail)
        async with undone_on_failure(self.kill):
            with contextlib.ExitStack() as stack:
                taps = [stack.enter_context(tap).fileno() for tap in await slot.open_taps()]
                listener = stack.enter_context(listen_at(jail.directory / _SOCKET)).fileno()
                # Two of its threads may accept an early connection, and the loser must not wait.
                os.set_blocking(listener, False)
                chardev = f"socket,id=qmp,fd={listener},server=on,wait=off"
                arguments = [*arguments, "-chardev", chardev, "-mon", "chardev=qmp,mode=control"]
                for card, tap in zip(CARDS, taps, strict=True):
                    arguments += ["-netdev", f"tap,id={card.tap},fd={tap}"]
                program = Program(arguments, files, [parts.STATE], [listener, *taps])
                if parts.MEMORY in files:
                    program = replace(program, stdin=parts.MEMORY, rules=MEMORY_RULES)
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
            cause = self.exit_summary() if await self.jail.process.ends_soon() else repr(error)
            raise VmmError(f"QEMU failed at {about}: {cause}") from error

    def exit_summary(self) -> str:
        return self.jail.process.exit_summary()

    async def _connect(self) -> None:
        async with self._talking("start-up"):
            # Now and then it muddles a connection that comes while it sets its monitor up.
            try:
                await self._dial()
            except ConnectError:
                self._socket.close()
                self._monitor = _Monitor()
                await self._dial()

    async def _dial(self) -> None:
        self._socket = connect_to(self.jail.directory / _SOCKET)
        await self._monitor.connect(self._socket)

    async def execute(self, command: str, **arguments: object) -> Any:
        with failpoints.step(f"qemu.{command}"):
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

    async def give(self, fd: int) -> None:
        """An open file for the next migration."""
        events = [{"capability": "events", "state": True}]
        await self.execute("migrate-set-capabilities", capabilities=events)
        async with self._talking("getfd"):
            socket.send_fds(self._socket, [b" "], [fd])
        await self.execute("getfd", fdname=parts.STATE)

    async def stage(self) -> None:
        self._state = io.FileIO(os.memfd_create("state"), "r+")
        await self.give(self._state.fileno())
        self._regions = await asyncio.to_thread(mapped_regions, self.jail.process.pid, parts.MEMORY)

    async def load(self, state: bytes, overlay: Overlay | None = None) -> None:
        assert self._state
        with self._state:
            os.pwrite(self._state.fileno(), state, 0)
        if overlay:
            if not self._regions:
                raise VmmError("QEMU has not mapped the memory file")
            # First, since its devices read their queues as they load.
            await overlay(self._regions)
        await self.migrate("migrate-incoming")

    async def migrate(self, command: str) -> None:
        """Runs `migrate` or `migrate-incoming` to its end."""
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

    async def resume(self) -> None:
        await self.execute("cont")

    async def save_state(self) -> bytes:
        # Despite its name, this needs no Xen. It is the one command that saves without RAM.
        await self.execute("xen-save-devices-state", filename=parts.STATE, live=False)
        return await read_state(self.jail.path(parts.STATE))

    async def changed_memory(self) -> ExtentTable:
        return await asyncio.to_thread(changed_pages, self.jail.process.pid, parts.MEMORY)

    async def release_network(self) -> None:
        # Later versions go on holding them, until `open_taps` replaces them.
        await gather_all(*(self.execute("netdev_del", id=card.tap) for card in CARDS))

    async def wait_for_stop(self) -> StopReason:
        event = await self._event(self._monitor.troubles)
        if event is None:
            return StopReason.VMM_EXITED
        if event["event"] == "BLOCK_IO_ERROR":
            return (
                StopReason.STORAGE_FULL
                if event["data"].get("nospace")
                else StopReason.STORAGE_FAILED
            )
        if not event["data"].get("guest"):
            return StopReason.VMM_EXITED
        panicked = "Kernel panic" in await self.console()
        return StopReason.GUEST_PANICKED if panicked else StopReason.GUEST_SHUT_DOWN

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

    async def read_console(self) -> str:
        return (await self._tail()).news()

    async def kill(self) -> None:
        if self._state:
            self._state.close()
        await self.jail.destroy()
        # It raises whatever ended the connection, which here is the kill.
        with contextlib.suppress(QMPError, OSError, EOFError):
            await self._monitor.disconnect()


class QemuDriver:
    max_vcpus = MOST_VCPUS
    passes_on_io_errors = False
    supports_overlays = True

    def __init__(self, machine: QemuMachine, jailer: Jailer, settings: MachineSettings) -> None:
        self.machine = machine
        self.platform = machine.platform
        self._jailer = jailer
        self._settings = settings

    async def _launch(
        self, hardware: Hardware, arguments: list[str], files: dict[str, BindMount]
    ) -> QemuVm:
        machine, settings = self.machine, self._settings
        is_direct = await asyncio.to_thread(hardware.disk.is_block_device)
        arguments[:0] = machine.arguments(hardware.size, settings.disk_rate_limit, direct=is_direct)
        files |= machine.runtime | parts.storage(hardware)
        vm = await QemuVm.launch(arguments, files, await self._jailer.create(), hardware.slot)
        async with undone_on_failure(vm.kill):
            await vm.jail.limit(parts.limits(hardware.size))
        return vm

    async def start_empty(self, slot: NetworkSlot) -> None:
        """QEMU needs its guest's size and files from the start."""

    async def boot(self, hardware: Hardware, files: BootFiles) -> QemuVm:
        arguments = self.machine.boot_arguments(files.arguments)
        return await self._launch(hardware, arguments, parts.boot_files(files))

    async def stage(self, hardware: Hardware) -> QemuVm:
        vm = await self._launch(hardware, ["-incoming", "defer"], {})
        async with undone_on_failure(vm.kill):
            await vm.stage()
        return vm
