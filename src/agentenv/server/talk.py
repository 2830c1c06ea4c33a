"""How the server and a worker talk. Both ends are our own, on sockets that have no name."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import AsyncGenerator
from enum import IntEnum, auto
from typing import Any, Self

from agentenv import wire

_LARGEST = 1 << 30
_FULL_SECONDS = 0.002


class Say(IntEnum):
    # From the worker: a request's scope, and its body if that is small; a message for `receive`;
    # how much of each command's output has gone to the client; a command's start or end; the
    # status that it has answered with.
    REQUEST = auto()
    RECEIVED = auto()
    DELIVERED = auto()
    COMMAND = auto()
    STATUS = auto()
    # From the server, answering by itself: a call of `receive`, or of `send`.
    RECEIVE = auto()
    SEND = auto()
    # From the server, leaving it to the worker: the visit, and then what befalls the guest's link.
    VISIT = auto()
    HOLD = auto()
    RELEASE = auto()
    STALL = auto()
    CUT = auto()
    # Never sent: the other end has closed.
    OVER = auto()


class Talk:
    """About one request. It ends when that does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection))

    def say(self, kind: Say, content: object = None) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(kind, pickle.dumps(content)))

    async def drain(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            await self._writer.drain()

    async def hear(self) -> tuple[Say, Any]:
        try:
            kind, payload = await wire.read_frame(self._reader, _LARGEST)
        except (OSError, EOFError):
            return Say.OVER, None
        return Say(kind), pickle.loads(payload)

    def close(self) -> None:
        self._writer.close()


class Channel:
    """It carries sockets: clients' connections one way, and one for each `Talk` the other."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection

    async def post(self, word: bytes, *sockets: socket.socket) -> None:
        while True:
            with contextlib.suppress(BlockingIOError):
                socket.send_fds(self._socket, [word], [each.fileno() for each in sockets])
                return
            await asyncio.sleep(_FULL_SECONDS)

    async def arrivals(self) -> AsyncGenerator[tuple[bytes, socket.socket | None]]:
        """Until the other end has gone."""
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(fd := self._socket.fileno(), is_readable.set)
        try:
            while True:
                try:
                    word, control, _, _ = self._socket.recvmsg(
                        16, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
                    )
                except BlockingIOError:
                    is_readable.clear()
                    await is_readable.wait()
                    continue
                except ConnectionError:
                    return
                if not word:
                    return
                passed = memoryview(control[0][2]).cast("i") if control else ()
                yield word, socket.socket(fileno=passed[0]) if passed else None
        finally:
            loop.remove_reader(fd)

    def close(self) -> None:
        self._socket.close()
