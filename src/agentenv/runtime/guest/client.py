"""Connections to one guest's envd: one for each operation, and a greeting before any."""

import asyncio
import contextlib
import logging
import os
import socket
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, Protocol

from agentenv import wire
from agentenv.errors import AenvError, GuestError, GuestUnreachable, TooLarge
from agentenv.runtime.guest.history import CommandFinished, CommandStarted, Stall
from agentenv.runtime.guest.protocol import MAX_FRAME_BYTES, PORT, Request
from agentenv.runtime.network.slot import CONTROL, NetworkSlot
from agentenv.tasks import cancel, gather_all
from agentenv.wire import ENVD_PROTOCOL

log = logging.getLogger(__name__)

# How long envd may be silent in the middle of an operation that has an end.
SILENCE_TIMEOUT_SECONDS = 600

_READ_AHEAD = 512 * 1024
_FRAMES_IN_A_TURN = 16
_SEED_SIZE = 64
_CLOCK_TOLERANCE_SECONDS = 0.25
_CLOCK_ATTEMPTS = 5
_BOOT_POLL_SECONDS = 0.1
_REMEMBERED_COMMANDS = 1024


class Channel:
    def __init__(
        self, envd: "EnvdClient", reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._envd, self._reader, self._writer = envd, reader, writer
        self._frames = 0

    @property
    def streams(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """For a connection that carries no more frames."""
        return self._reader, self._writer

    def post(self, kind: int, payload: bytes = b"") -> None:
        """Sends without waiting, and does not mind if the connection has gone."""
        if not self._writer.is_closing():
            self._writer.write(wire.frame(kind, payload))

    async def send(self, kind: int, payload: bytes = b"") -> None:
        with self._envd.translating():
            self.post(kind, payload)
            async with asyncio.timeout(SILENCE_TIMEOUT_SECONDS):
                await self._writer.drain()

    async def receive(self, seconds: float | None = SILENCE_TIMEOUT_SECONDS) -> tuple[int, bytes]:
        self._frames += 1
        if self._frames % _FRAMES_IN_A_TURN == 0:
            # Those that have arrived are read without a pause, and a guest can make them tiny.
            await asyncio.sleep(0)
        with self._envd.translating():
            async with asyncio.timeout(seconds):
                kind, payload = await wire.read_frame(self._reader, MAX_FRAME_BYTES)
            await self._envd.unpaused.wait()
            if kind == wire.ERROR:
                fields = wire.Fields(payload)
                raise GuestError(fields.number(), fields.text())
        return kind, payload

    async def answer(self) -> wire.Fields:
        kind, payload = await self.receive()
        if kind != wire.OK:
            raise GuestUnreachable(f"envd answered with a frame of kind {kind}")
        return wire.Fields(payload)


class Mirror(Protocol):
    """A link to the same guest in another process, which is held and cut with this one."""

    async def hold(self) -> None:
        """Returns once nothing passes there, and what it has received has been noted here."""

    def release(self) -> None: ...

    def abort(self, error: AenvError) -> None: ...

    def add_stall(self, stall: Stall) -> None: ...


class EnvdClient:
    def __init__(self, slot: NetworkSlot, seconds: float) -> None:
        self.slot = slot
        self.seconds = seconds
        # Whether the guest has been greeted over this link, and so knows only its connections.
        self.has_shaken_hands = False
        self.mirrors: set[Mirror] = set()
        # In all, while requests were open.
        self.stall = Stall()
        # It is told of clients' commands.
        self.note_command: Callable[[CommandStarted | CommandFinished], None] = lambda _: None
        self._holds = 0
        self._received: dict[int, int] = {}
        self._sockets: set[socket.socket] = set()
        self._cut: AenvError | None = None
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self._greeting: asyncio.Future[AenvError | None] | None = None
        self._clock_setting: asyncio.Task[None] | None = None
        self._before_greeting: Callable[[], Awaitable[None]] | None = None
        # Each open command stream notes its position when asked.
        self.reporters: set[Callable[[], None]] = set()

    def resume_from(self, received: Mapping[int, int]) -> None:
        """With what the property of that name gave when the sandbox was paused."""
        self._received = dict(received)

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        """Once the link is cut, nothing passes: not even data that had already arrived."""
        try:
            self._check()
            yield
        except TimeoutError as error:
            self._check()
            raise GuestUnreachable("the guest did not answer in time") from error
        except (OSError, EOFError, wire.Malformed) as error:
            self._check()
            raise GuestUnreachable(f"the connection to the guest broke: {error}") from error
        self._check()

    def _check(self) -> None:
        if self._cut:
            raise self._cut.with_traceback(None)

    @contextlib.asynccontextmanager
    async def connected(
        self, seconds: float, address: tuple[str, int] = (CONTROL.guest_address, PORT)
    ) -> AsyncIterator[Channel]:
        await self.unpaused.wait()
        with contextlib.ExitStack() as stack:
            with self.translating():
                connection = stack.enter_context(self.slot.socket())
                self._sockets.add(connection)
                stack.callback(self._sockets.discard, connection)
                async with asyncio.timeout(seconds):
                    loop = asyncio.get_running_loop()
                    await loop.sock_connect(connection, address)
                # The event loop gets a copy, so that `cut` can always use the original.
                reader, writer = await asyncio.open_connection(
                    sock=connection.dup(), limit=_READ_AHEAD
                )
                stack.callback(writer.transport.abort)
            yield Channel(self, reader, writer)

    @contextlib.asynccontextmanager
    async def open(self, request: Request, *fields: wire.Field) -> AsyncIterator[Channel]:
        payload = wire.pack(ENVD_PROTOCOL, *fields)
        if len(payload) > MAX_FRAME_BYTES:
            raise TooLarge(f"the request is over the guest's limit of {MAX_FRAME_BYTES} bytes")
        await self.wait_for_handshake()
        async with self.connected(self.seconds) as channel:
            await channel.send(request, payload)
            try:
                yield channel
            except wire.Malformed as error:
                raise GuestUnreachable(f"envd's answer is malformed: {error}") from error

    async def call(self, request: Request, *fields: wire.Field) -> None:
        async with self.open(request, *fields) as channel:
            await channel.answer()

    async def wait_for_boot(self) -> None:
        while True:
            with contextlib.suppress(GuestUnreachable):
                async with self.connected(_BOOT_POLL_SECONDS):
                    return
            await asyncio.sleep(_BOOT_POLL_SECONDS)

    def handshake(self, after: Callable[[], Awaitable[None]] | None = None) -> None:
        """Begins to give the guest the time and fresh randomness. Requests wait for that, and for
        `after`; the caller need not, so no operation depends on the guest's health."""
        self._before_greeting, self.has_shaken_hands = after, False
        self.repeat_handshake()

    def repeat_handshake(self) -> None:
        """For a guest that has stood still. If it is known, it only needs the time."""
        for task in self._chores():
            task.cancel()
        self._greeting = asyncio.create_task(self._greet(), name="greeting")

    def _chores(self) -> list[asyncio.Future[Any]]:
        return [each for each in (self._greeting, self._clock_setting) if each is not None]

    def skip_greeting(self) -> None:
        """For a link whose guest has been greeted over another."""
        self._greeting = asyncio.Future()
        self._greeting.set_result(None)

    async def wait_for_handshake(self) -> None:
        self._check()
        if self._greeting is None or (self._greeting.done() and self._greeting.result()):
            self.repeat_handshake()
        assert self._greeting is not None
        greeting = self._greeting
        while not greeting.done():
            await asyncio.wait([greeting])
            self._check()
            greeting = self._greeting if greeting.cancelled() else greeting
        if error := greeting.result():
            raise error.with_traceback(None)

    async def _greet(self) -> AenvError | None:
        try:
            if self.has_shaken_hands:
                await self._tell_time(Request.SET_CLOCK)
                return None
            if self._before_greeting:
                await self._before_greeting()
            seed, received = os.urandom(_SEED_SIZE), list(self._received.items())
            await self._tell_time(Request.GREET, seed, received)
            self.has_shaken_hands = True
        except AenvError as error:
            return error
        return None

    async def _tell_time(self, request: Request, *fields: wire.Field) -> None:
        """The clock is late by however long the request took, so a slow one is followed up."""
        for _ in range(_CLOCK_ATTEMPTS):
            async with self.connected(self.seconds) as channel:
                began = time.monotonic()
                await channel.send(request, wire.pack(ENVD_PROTOCOL, time.time_ns(), *fields))
                await channel.receive(self.seconds)
            if time.monotonic() - began < _CLOCK_TOLERANCE_SECONDS:
                return
            request, fields = Request.SET_CLOCK, ()

    async def hold(self) -> None:
        """Operations wait while the VM is stopped: a lost SYN would cost a new one a second, and a
        stream must not get ahead of `received`."""
        self._holds += 1
        self.unpaused.clear()
        if self._holds == 1 and self.mirrors:
            await gather_all(*(mirror.hold() for mirror in self.mirrors))

    def release(self) -> None:
        self._holds -= 1
        if not self._holds or self._cut:
            self.unpaused.set()
            for mirror in self.mirrors:
                mirror.release()

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        try:
            await self.hold()
            yield
        finally:
            self.release()

    async def ready(self) -> None:
        """Returns at a moment when a mirror can be added."""
        await self.wait_for_handshake()
        while not self.unpaused.is_set():
            await self.unpaused.wait()
            await self.wait_for_handshake()

    async def catch_up_clock(self) -> None:
        """Begins to give back the time that the guest stood still."""

        async def work() -> None:
            try:
                await self.wait_for_handshake()
                await self._tell_time(Request.SET_CLOCK)
            except AenvError as error:
                log.debug("the guest's clock was not set: %s", error)

        if self._clock_setting:
            await cancel(self._clock_setting)
        self._clock_setting = asyncio.create_task(work(), name="clock")

    def add_stall(self, stall: Stall) -> None:
        self.stall += stall
        for mirror in self.mirrors:
            mirror.add_stall(stall)

    def note_received(self, pid: int, frames: int) -> None:
        self._received[pid] = max(frames, self._received.pop(pid, 0))
        if len(self._received) > _REMEMBERED_COMMANDS:
            del self._received[next(iter(self._received))]

    @property
    def received(self) -> dict[int, int]:
        """How many frames of each command have gone to a client. A stopped guest may not have
        heard, and would send them again after a resume."""
        for report in self.reporters:
            report()
        return dict(self._received)

    async def abort(self, error: AenvError) -> None:
        """Every operation, now and later, raises `error`."""
        self._cut = self._cut or error
        self.unpaused.set()
        for mirror in self.mirrors:
            mirror.abort(self._cut)
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.shutdown(socket.SHUT_RDWR)
        await cancel(*self._chores())
