"""A process that speaks HTTP with clients, and carries their commands, files and ports.

It decides nothing. It shows each request to the server, which either answers through it, or checks
the token and leaves the rest to it.
"""

import asyncio
import contextlib
import functools
import gc
import os
import signal
import socket
import sys
from pathlib import Path

import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from agentenv import logs
from agentenv.background import Tasks
from agentenv.errors import GuestUnreachable, ShuttingDown
from agentenv.host.namespaces import NetworkNamespace
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.server.envd import traffic
from agentenv.server.envd.request import SandboxRequest
from agentenv.server.http.bodies import read_whole, replaying
from agentenv.server.http.connection import HttpProtocol, abandon
from agentenv.server.http.errors import error_response
from agentenv.server.http.server import HttpServer
from agentenv.server.talk import Channel, Say, Talk
from agentenv.tasks import cancel

READY, STOP, SOCKET = b"ready", b"stop", b"socket"

# A body up to this size goes to the server with its request, which saves a round trip.
_SMALL_BODY = 64 * 1024


async def _small_body(request: Request) -> bytes | None:
    headers = request.headers
    is_small = int(headers.get("content-length", 0)) <= _SMALL_BODY
    if is_small and "transfer-encoding" not in headers and "expect" not in headers:
        return await read_whole(request.stream(), _SMALL_BODY)
    return None


def _namespace(fd: int, inode: int) -> NetworkNamespace | None:
    """None if the server has closed that descriptor since."""
    with contextlib.suppress(OSError):
        found = os.open(f"/proc/{os.getppid()}/fd/{fd}", os.O_PATH)
        try:
            if os.readlink(path := f"/proc/self/fd/{found}") == f"net:[{inode}]":
                return NetworkNamespace(os.open(path, os.O_RDONLY))
        finally:
            os.close(found)
    return None


async def _mirror(talk: Talk, envd: EnvdClient) -> None:
    while (heard := await talk.hear())[0] in (Say.HOLD, Say.RELEASE, Say.STALL):
        if heard[0] is Say.RELEASE:
            envd.release()
        elif heard[0] is Say.STALL:
            envd.add_stall(heard[1])
        else:
            await envd.hold()
            talk.say(Say.DELIVERED, envd.received)
    await envd.abort(heard[1] or GuestUnreachable("the server has let go of this request"))


async def _visit(
    talk: Talk,
    request: Request,
    send: Send,
    visit: SandboxRequest,
    place: tuple[int, int],
    seconds: float,
) -> None:
    async def sending(message: Message) -> None:
        await send(logs.with_request_id(message, visit.request_id))
        if status := message.get("status"):
            talk.say(Say.STATUS, status)

    logs.request_id.set(visit.request_id)
    logs.sandbox_id.set(visit.sandbox_id)
    namespace = _namespace(*place)
    with contextlib.closing(NetworkSlot(namespace or NetworkNamespace(-1))) as slot:
        envd = EnvdClient(slot, seconds)
        envd.skip_greeting()
        envd.note_command = functools.partial(talk.say, Say.COMMAND)
        mirroring = asyncio.create_task(_mirror(talk, envd))
        try:
            if not namespace:
                # Word of the sandbox's end is on its way.
                await asyncio.wait([mirroring], timeout=seconds)
            response = await traffic.answer(request, visit, envd)
            await response(request.scope, request.receive, sending)
        finally:
            talk.say(Say.DELIVERED, envd.received)
            await cancel(mirroring)


async def _relay(talk: Talk, request: Request, body: bytes | None, send: Send) -> None:
    async def receive() -> None:
        talk.say(Say.RECEIVED, await request.receive())

    tasks = Tasks()
    has_begun = False
    try:
        while (heard := await talk.hear())[0] is not Say.OVER:
            if heard[0] is Say.VISIT:
                request = Request(request.scope, replaying(body, request.receive))
                return await _visit(talk, request, send, *heard[1])
            if heard[0] is Say.RECEIVE:
                tasks.start(receive(), "receiving")
                continue
            await send(message := heard[1])
            has_begun = True
            if message["type"] == "http.response.body" and not message.get("more_body"):
                return None
    finally:
        await tasks.cancel()
    if has_begun:
        return abandon(request.scope)
    refusal = error_response(ShuttingDown("the server is shutting down"))
    return await refusal(request.scope, request.receive, send)


class _Front:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            body = await _small_body(Request(scope, receive))
            ours, theirs = socket.socketpair()
            with contextlib.closing(await Talk.over(ours)) as talk:
                talk.say(Say.REQUEST, ({**scope, "state": {}}, body))
                with theirs:
                    await self._channel.post(SOCKET, theirs)
                await _relay(talk, Request(scope, receive), body, send)


async def _serve(certificate: Path | None, key: Path | None) -> None:
    channel, tasks = Channel(socket.socket(fileno=os.dup(0))), Tasks()
    server = HttpServer.of(_Front(channel), certificate, key)

    async def accept(client: socket.socket) -> None:
        # A handshake can fail in many ways, all of them the client's.
        with contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: HttpProtocol(server.config, server.server_state, {}),
                client,
                ssl=server.config.ssl,
            )

    async def listen() -> None:
        async for word, client in channel.arrivals():
            server.should_exit |= word == STOP
            if client:
                tasks.start(accept(client), "a connection")
        # The server has been killed, and its clients must find that out.
        os._exit(1)

    tasks.start(listen(), "the server's channel")
    gc.freeze()
    await channel.post(READY)
    await server.serve([])
    os._exit(0)


if __name__ == "__main__":
    # It stops when the server says so, which is after open streams have been told why they end.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logs.configure_logging()
    certificate, key = (Path(each) if each else None for each in sys.argv[1:])
    uvloop.run(_serve(certificate, key))
