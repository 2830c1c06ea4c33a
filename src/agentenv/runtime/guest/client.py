"""Connections to one guest's envd: one for each operation, and a handshake before any."""

import asyncio
import contextlib
import logging
import os
import socket
import struct
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from agentenv import wire
from agentenv.background import Tasks
from agentenv.errors import AenvError, GuestBroken, GuestError, GuestUnreachable, TooLarge
from agentenv.runtime.guest.protocol import MAX_FRAME_BYTES, PORT, Request
from agentenv.runtime.guest.stall_clock import StallClock, Stopwatch
from agentenv.runtime.network.slot import CONTROL, NetworkSlot
from agentenv.tasks import cancel
from agentenv.wire import ENVD_PROTOCOL

if TYPE_CHECKING:
    from agentenv.runtime.guest.commands import CommandSpec

log = logging.getLogger(__name__)

# How long envd may be silent in the middle of an operation that has an end.
SILENCE_TIMEOUT_SECONDS = 600

# A guest that has not answered in this much of its own time is to blame for its silence.
_ANSWER_SECONDS = 5
_READ_AHEAD = 512 * 1024
_FRAMES_BETWEEN_YIELDS = 16
_SEED_SIZE = 64
_CLOCK_TOLERANCE_SECONDS = 0.25
_CLOCK_ATTEMPTS = 5
_BOOT_POLL_SECONDS = 0.1
_REMEMBERED_COMMANDS = 1024


class Channel:
    """One connection to envd, which carries the frames of one operation."""

    def __init__(
        self, envd: "EnvdClient", reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._envd = envd
        self.reader = reader
        self.writer = writer
        self._frames = 0

    def post(self, kind: int, payload: bytes = b"") -> None:
        """Send a frame without waiting. It is dropped if the connection has gone."""
        if not self.writer.is_closing():
            self.writer.write(wire.frame(kind, payload))

    async def send(self, kind: int, payload: bytes = b"") -> None:
        """Send a frame, and wait until the connection has room for more."""
        with self._envd.translating():
            self.post(kind, payload)
            async with asyncio.timeout(SILENCE_TIMEOUT_SECONDS):
                await self.writer.drain()

    async def receive(self, seconds: float | None = SILENCE_TIMEOUT_SECONDS) -> tuple[int, bytes]:
        """Return the next frame's kind and payload, or raise the error that it holds."""
        self._frames += 1
        if self._frames % _FRAMES_BETWEEN_YIELDS == 0:
            # Those that have arrived are read without a pause, and a guest can make them tiny.
            await asyncio.sleep(0)
        with self._envd.translating(is_due=seconds is not None):
            async with asyncio.timeout(seconds):
                kind, payload = await wire.read_frame(self.reader, MAX_FRAME_BYTES)
            await self._envd.unpaused.wait()
            if kind == wire.ERROR:
                fields = wire.Fields(payload)
                raise GuestError(fields.number(), fields.text())
        return kind, payload

    async def answer(self) -> wire.Fields:
        """Return the fields of the frame that ends an operation."""
        kind, payload = await self.receive()
        if kind != wire.OK:
            raise GuestBroken(f"envd answered with a frame of kind {kind}")
        return wire.Fields(payload)


class EnvdClient:
    """The host's end of one guest's envd. It outlasts the guest's moves from VMM to VMM."""

    def __init__(self, slot: NetworkSlot, seconds: float) -> None:
        self.slot = slot
        # How long envd may take to accept a connection, or to answer a handshake.
        self.seconds = seconds
        self.stalls = StallClock()
        # One for each step that the guest is due to take and has not, oldest first.
        self._waits: dict[Stopwatch, None] = {}
        # It is clear while the VM is stopped. Connections then wait.
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        # Each open command stream has an entry here, which notes the stream's position.
        self.reporters: set[Callable[[], None]] = set()
        # If it is a list, the first few commands that are started are added to it.
        self.first_commands: list[CommandSpec] | None = None
        self._holds = 0
        self._received: dict[int, int] = {}
        self._sockets: set[socket.socket] = set()
        self._abort_error: AenvError | None = None
        # Whether the guest has had its full handshake, and so knows only this client's connections.
        self._has_shaken_hands = False
        self._handshake: asyncio.Task[AenvError | None] | None = None
        self._clock_settings = Tasks()

    def resume_from(self, received: Mapping[int, int]) -> None:
        """Take over what `received` was when the sandbox was paused."""
        self._received = dict(received)

    @contextlib.contextmanager
    def translating(self, *, is_due: bool = True) -> Iterator[None]:
        """Turn a connection's errors into GuestUnreachable, or GuestBroken if they are the guest's.

        A healthy guest soon gives what `is_due`. Once the client is aborted, nothing passes: not
        even data that had already arrived.
        """
        wait = Stopwatch(self.stalls)
        if is_due:
            self._waits[wait] = None
        try:
            self._raise_if_aborted()
            yield
        except TimeoutError as error:
            self._raise_if_aborted()
            kind = GuestBroken if wait.granted_seconds >= _ANSWER_SECONDS else GuestUnreachable
            raise kind("the guest did not answer in time") from error
        except (OSError, EOFError, wire.Malformed) as error:
            self._raise_if_aborted()
            is_hosts = isinstance(error, OSError) and not isinstance(error, ConnectionError)
            kind = GuestUnreachable if is_hosts else GuestBroken
            raise kind(f"the connection to the guest broke: {error}") from error
        finally:
            self._waits.pop(wait, None)
        self._raise_if_aborted()

    @property
    def is_hung(self) -> bool:
        """Whether the guest owes an answer that the host has given it ample time for."""
        return any(wait.granted_seconds >= _ANSWER_SECONDS for wait in self._waits)

    def _raise_if_aborted(self) -> None:
        if self._abort_error:
            raise self._abort_error.with_traceback(None)

    @contextlib.asynccontextmanager
    async def connected(
        self, seconds: float, address: tuple[str, int] = (CONTROL.guest_address, PORT)
    ) -> AsyncIterator[Channel]:
        """Connect to an address in the guest, envd's by default, within `seconds`."""
        await self.unpaused.wait()
        with contextlib.ExitStack() as stack:
            with self.translating():
                connection = stack.enter_context(self.slot.socket())
                self._sockets.add(connection)
                stack.callback(self._sockets.discard, connection)
                async with asyncio.timeout(seconds):
                    loop = asyncio.get_running_loop()
                    await loop.sock_connect(connection, address)
                # The event loop gets a copy, so that `abort` can always use the original.
                reader, writer = await asyncio.open_connection(
                    sock=connection.dup(), limit=_READ_AHEAD
                )
                stack.callback(writer.transport.abort)
            yield Channel(self, reader, writer)

    @contextlib.asynccontextmanager
    async def open(self, request: Request, *fields: wire.Field) -> AsyncIterator[Channel]:
        """Send a request on a connection of its own, and yield that connection."""
        payload = wire.pack(ENVD_PROTOCOL, *fields)
        if len(payload) > MAX_FRAME_BYTES:
            raise TooLarge(f"the request is over the guest's limit of {MAX_FRAME_BYTES} bytes")
        await self.wait_for_handshake()
        async with self.connected(self.seconds) as channel:
            await channel.send(request, payload)
            try:
                yield channel
            except wire.Malformed as error:
                raise GuestBroken(f"envd's answer is malformed: {error}") from error

    async def call(self, request: Request, *fields: wire.Field) -> None:
        """Send a request, and wait for its success."""
        async with self.open(request, *fields) as channel:
            await channel.answer()

    async def wait_for_boot(self) -> None:
        """Wait until a guest that is booting accepts connections."""
        while True:
            with contextlib.suppress(GuestUnreachable):
                async with self.connected(_BOOT_POLL_SECONDS):
                    return
            await asyncio.sleep(_BOOT_POLL_SECONDS)

    def begin_handshake(self, *, is_new_guest: bool) -> None:
        """Begin to give a restored guest the time and, if it is new here, fresh randomness.

        Requests wait for that. The caller need not, so no operation depends on the guest's health.
        """
        if is_new_guest:
            self._has_shaken_hands = False
        if self._handshake:
            self._handshake.cancel()
        self._clock_settings.cancel_soon()
        self._handshake = asyncio.create_task(self._shake_hands(), name="a guest's handshake")

    async def wait_for_handshake(self) -> None:
        """Wait until the guest has had its handshake, beginning one if none has succeeded."""
        self._raise_if_aborted()
        if self._handshake is None or (self._handshake.done() and self._handshake.result()):
            self.begin_handshake(is_new_guest=False)
        # A wake replaces a handshake that is still under way.
        while self._handshake and not self._handshake.done():
            await asyncio.wait([self._handshake])
            self._raise_if_aborted()
        if self._handshake and (error := self._handshake.result()):
            raise error.with_traceback(None)

    async def _shake_hands(self) -> AenvError | None:
        """Return the error instead of raising it, since no request may be waiting."""
        try:
            if self._has_shaken_hands:
                await self._tell_time(Request.SET_CLOCK)
            else:
                seed, received = os.urandom(_SEED_SIZE), list(self._received.items())
                await self._tell_time(Request.GREET, seed, received)
                self._has_shaken_hands = True
        except AenvError as error:
            return error
        return None

    async def _tell_time(self, request: Request, *fields: wire.Field) -> None:
        """Send the time. The clock is late by however long that took, so a slow try is repeated."""
        for _ in range(_CLOCK_ATTEMPTS):
            async with self.connected(self.seconds) as channel:
                began = time.monotonic()
                await channel.send(request, wire.pack(ENVD_PROTOCOL, time.time_ns(), *fields))
                await channel.receive(self.seconds)
            if time.monotonic() - began < _CLOCK_TOLERANCE_SECONDS:
                return
            request, fields = Request.SET_CLOCK, ()

    def hold(self) -> None:
        """Make requests wait until `release`, because the VM is stopped. Holds can be nested.

        A lost SYN would cost a new request a second, and a stream must not get ahead of `received`.
        """
        self._holds += 1
        if not self._abort_error:
            self.unpaused.clear()

    def release(self) -> None:
        """End one hold."""
        self._holds -= 1
        if not self._holds:
            self.unpaused.set()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Make requests wait while the body runs."""
        self.hold()
        try:
            yield
        finally:
            self.release()

    def catch_up_clock(self) -> None:
        """Begin to give the guest back the time for which it stood still."""
        self._clock_settings.cancel_soon()
        self._clock_settings.start(self._set_clock(), "setting a guest's clock")

    async def _set_clock(self) -> None:
        try:
            await self.wait_for_handshake()
            await self._tell_time(Request.SET_CLOCK)
        except AenvError as error:
            log.debug("the guest's clock was not set: %s", error)

    def note_received(self, pid: int, frames: int) -> None:
        """Remember that a client has received so many frames of a command's output."""
        self._received[pid] = max(frames, self._received.pop(pid, 0))
        if len(self._received) > _REMEMBERED_COMMANDS:
            del self._received[next(iter(self._received))]

    @property
    def received(self) -> dict[int, int]:
        """How many frames of each command's output have reached a client.

        A stopped guest may not have heard of them, and would send them again after a resume.
        """
        for report in self.reporters:
            report()
        return dict(self._received)

    async def abort(self, error: AenvError) -> None:
        """Make every request, now and later, raise `error`."""
        self._abort_error = self._abort_error or error
        self.unpaused.set()
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.shutdown(socket.SHUT_RDWR)
        await self._clock_settings.cancel()
        if self._handshake:
            await cancel(self._handshake)
