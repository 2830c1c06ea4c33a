"""A QEMU process: its `microvm` machine, on KVM or under emulation."""

import asyncio
import base64
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from qemu.qmp import ConnectError, EventListener, Message, QMPClient, QMPError

from agentenv import failpoints
from agentenv.errors import VmmError
from agentenv.host.confinement import BindMount
from agentenv.host.jail import Jail, Program
from agentenv.host.processes import connect_to, listen_at
from agentenv.runtime.network.slot import CARDS, NetworkSlot
from agentenv.runtime.vmm import hardware as parts
from agentenv.runtime.vmm.interface import (
    ANSWER_SECONDS,
    Overlay,
    StopReason,
    read_state,
)
from agentenv.runtime.vmm.pagemap import Region, changed_pages, mapped_regions
from agentenv.runtime.vmm.qemu_machine import MEMORY_RULES, without_announcements
from agentenv.storage.layers.extents import ExtentTable
from agentenv.tasks import cancel, gather_all, undone_on_failure

_SOCKET = "qmp"
_CONSOLE_CHUNK_BYTES = 16384
_STOP_EVENTS = ("SHUTDOWN", "BLOCK_IO_ERROR")


def _has_concluded(event: Any) -> bool:
    return bool(event["data"]["status"] == "concluded")


class _Monitor(QMPClient):
    """A QMP client that listens only for the events that the driver needs."""

    def __init__(self) -> None:
        super().__init__()
        self.stops = EventListener(_STOP_EVENTS)
        self.migration = EventListener("MIGRATION")
        self.resets = EventListener("RESET")
        self.jobs = EventListener("JOB_STATUS_CHANGE", _has_concluded)
        for listener in (self.stops, self.migration, self.resets, self.jobs):
            self.register_listener(listener)
        # The default listener would keep every event for as long as the VM lives.
        self.events.event_filter = lambda _: False

    # The library's own two hooks format every message for a log, even if that is off.
    def _cb_outbound(self, msg: Message) -> Message:
        return msg

    def _cb_inbound(self, msg: Message) -> Message:
        return msg


class QemuVm:
    """A QEMU process, driven through QMP. It implements `Vm`."""

    def __init__(self, jail: Jail) -> None:
        self.jail = jail
        self._monitor = _Monitor()
        self._console = parts.ConsoleTail()
        self._socket: socket.socket
        # While it is staged: the socket from which it will load, and where its memory is.
        self._state: socket.socket | None = None
        self._state_uri = ""
        self._regions: list[Region] = []
        self._guest_ended_before_adoption = False

    @classmethod
    async def launch(
        cls, arguments: Sequence[str], files: Mapping[str, BindMount], jail: Jail, slot: NetworkSlot
    ) -> Self:
        """Start a process whose vCPUs are stopped, and connect to its monitor."""
        self = cls(jail)
        async with undone_on_failure(self.kill):
            with contextlib.ExitStack() as stack:
                taps = [stack.enter_context(tap).fileno() for tap in await slot.open_taps()]
                listener = stack.enter_context(listen_at(jail.directory / _SOCKET)).fileno()
                # Two of its threads may accept an early connection, and the loser must not wait.
                os.set_blocking(listener, False)
                chardev = f"socket,id=qmp,fd={listener},server=on,wait=off"
                arguments = [*arguments, "-chardev", chardev, "-qmp", "chardev:qmp"]
                for card, tap in zip(CARDS, taps, strict=True):
                    arguments += ["-netdev", f"tap,id={card.tap},fd={tap}"]
                more_arguments, more_fds = self._extend_launch(stack)
                fds = [listener, *taps, *more_fds]
                program = Program([*arguments, *more_arguments], files, [parts.STATE], fds)
                if parts.MEMORY in files:
                    program = replace(program, stdin=parts.MEMORY, rules=MEMORY_RULES)
                await jail.start(program, slot.namespace)
            await self._connect()
            jail.withdraw_if_device(parts.DISK)
        return self

    def _extend_launch(self, stack: contextlib.ExitStack) -> tuple[list[str], list[int]]:
        """Return more arguments, and more descriptors for the process, which `stack` closes."""
        return [], []

    @classmethod
    async def adopt(cls, jail: Jail) -> Self:
        """Take over a process that an earlier server started."""
        self = cls(jail)
        await self._connect()
        # An event that no server was connected to hear is lost, but the state remains.
        state = await self.execute("query-status")
        self._guest_ended_before_adoption = state["status"] == "shutdown"
        return self

    async def _connect(self) -> None:
        async with self._as_vmm_errors("start-up"):
            # QEMU sometimes garbles a connection that comes while it sets up its monitor.
            try:
                await self._dial()
            except ConnectError:
                self._socket.close()
                self._monitor = _Monitor()
                await self._dial()

    async def _dial(self) -> None:
        self._socket = connect_to(self.jail.directory / _SOCKET)
        await self._monitor.connect(self._socket)

    @contextlib.asynccontextmanager
    async def _as_vmm_errors(self, action: str) -> AsyncIterator[None]:
        """Limit the body's time, and turn the monitor's errors into VmmError."""
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                yield
        except (QMPError, OSError) as error:
            ended = await self.jail.process.ends_soon()
            cause = self.exit_summary() if ended else str(error) or "it did not answer"
            raise VmmError(f"QEMU failed at {action}: {cause}") from error

    async def execute(self, command: str, **arguments: object) -> Any:
        """Run a QMP command and return its result."""
        with failpoints.step(f"qemu.{command}"):
            async with self._as_vmm_errors(command):
                return await self._monitor.execute(command, arguments)

    async def _next_event(self, listener: EventListener) -> Any:
        """Return the next event, or None if the process ends first."""
        event = asyncio.create_task(listener.get())
        exited = asyncio.create_task(self.jail.process.exited.wait())
        try:
            await asyncio.wait([event, exited], return_when=asyncio.FIRST_COMPLETED)
            return event.result() if event.done() else None
        finally:
            await cancel(event, exited)

    async def give(self, fd: int) -> str:
        """Pass QEMU a descriptor for the next migration, and return its URI."""
        async with self._as_vmm_errors("getfd"):
            socket.send_fds(self._socket, [b" "], [fd])
        await self.execute("getfd", fdname=parts.STATE)
        return f"fd:{parts.STATE}"

    async def watch_migrations(self) -> None:
        """Have QEMU report the ends of migrations, which `migrate` waits for."""
        events = [{"capability": "events", "state": True}]
        await self.execute("migrate-set-capabilities", capabilities=events)

    async def migrate(self, command: str, uri: str) -> None:
        """Run `migrate` or `migrate-incoming` to its end."""
        await self.execute(command, uri=uri)
        async with self._as_vmm_errors(command):
            while event := await self._next_event(self._monitor.migration):
                if event["data"]["status"] == "completed":
                    return
                if event["data"]["status"] == "failed":
                    break
            raise QMPError("the migration failed")

    async def stage(self) -> None:
        """Pass QEMU a socket for the device state, and find where its memory is."""
        await self.watch_migrations()
        # Later versions of QEMU refuse the descriptor of a file.
        self._state, theirs = socket.socketpair()
        self._state.setblocking(False)
        with theirs:
            self._state_uri = await self.give(theirs.fileno())
        self._regions = await asyncio.to_thread(mapped_regions, self.jail.process.pid, parts.MEMORY)

    async def load(self, state: bytes, overlay: Overlay | None = None) -> None:
        """Let `overlay` write over the mapped memory, and then load the device state."""
        if overlay:
            if not self._regions:
                raise VmmError("QEMU has not mapped the memory file")
            # First, since its devices read their queues as they load.
            await overlay(self._regions)
        await gather_all(self._send_state(state), self.migrate("migrate-incoming", self._state_uri))

    async def _send_state(self, state: bytes) -> None:
        assert self._state
        with self._state:
            async with self._as_vmm_errors("reading its state"):
                loop = asyncio.get_running_loop()
                await loop.sock_sendall(self._state, without_announcements(state))

    async def stop(self) -> None:
        """Stop the vCPUs."""
        await self.execute("stop")

    async def resume(self) -> None:
        """Run the vCPUs."""
        # QEMU would refuse, which would look like its own failure. `wait_for_stop` tells the truth.
        if not self._guest_ended_before_adoption:
            await self.execute("cont")

    async def save_state(self) -> bytes:
        """Return the device state of the stopped VM."""
        # Despite its name, this needs no Xen. It is the one command that saves without RAM.
        await self.execute("xen-save-devices-state", filename=parts.STATE, live=False)
        return await read_state(self.jail.path(parts.STATE))

    async def changed_memory(self) -> ExtentTable:
        """List the changed pages, from the process's page map."""
        return await asyncio.to_thread(changed_pages, self.jail.process.pid, parts.MEMORY)

    async def release_network(self) -> None:
        """Detach the guest's cards from the slot's taps."""
        # Later versions of QEMU keep the taps open, until `open_taps` replaces them.
        await gather_all(*(self.execute("netdev_del", id=card.tap) for card in CARDS))

    async def wait_for_stop(self) -> StopReason:
        """Wait for the guest to end, for its disk to fail, or for the process to end."""
        if self._guest_ended_before_adoption:
            return parts.how_guest_ended(await self.console())
        event = await self._next_event(self._monitor.stops)
        if event is None:
            return StopReason.VMM_EXITED
        if event["event"] == "BLOCK_IO_ERROR":
            is_full = event["data"].get("nospace")
            return StopReason.STORAGE_FULL if is_full else StopReason.STORAGE_FAILED
        if not event["data"].get("guest"):
            return StopReason.VMM_EXITED
        return parts.how_guest_ended(await self.console())

    async def console(self) -> str:
        """Return the end of what the guest has printed."""
        return (await self._console_tail()).text()

    async def read_console(self) -> str:
        """Return what the guest has printed since the last call."""
        return (await self._console_tail()).take_unread()

    def exit_summary(self) -> str:
        """Say how the process ended, with the end of its log."""
        return self.jail.process.exit_summary()

    async def _console_tail(self) -> parts.ConsoleTail:
        # In chunks, because the monitor's client refuses long lines. Each can be read only once,
        # and a QEMU that has ended has no more.
        with contextlib.suppress(VmmError):
            for _ in range(parts.CONSOLE_SIZE // _CONSOLE_CHUNK_BYTES):
                chunk = await self.execute(
                    "ringbuf-read", device="console", size=_CONSOLE_CHUNK_BYTES, format="base64"
                )
                if not chunk:
                    break
                self._console.add(base64.b64decode(chunk))
        return self._console

    async def kill(self) -> None:
        """End the process and remove its jail."""
        if self._state:
            self._state.close()
        await self.jail.destroy()
        # It raises whatever ended the connection, which here is the kill.
        with contextlib.suppress(QMPError, OSError, EOFError):
            await self._monitor.disconnect()
