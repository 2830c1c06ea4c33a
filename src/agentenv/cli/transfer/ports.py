"""Carries local TCP connections to a guest's ports, each over an upgraded request of its own."""

import asyncio
import contextlib
import functools
import os
import re
import socket
import struct
from collections.abc import Callable, Sequence

from agentenv.cli.guest import Guest
from agentenv.cli.terminal import print_result, warn
from agentenv.client import CHUNK_BYTES, route
from agentenv.errors import AenvError, HostError

_ANSWER_SECONDS = 120
_CHECK_SECONDS = 2

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_carrying: set[object] = set()


async def _open_tunnel(guest: Guest, port: int, stack: contextlib.ExitStack) -> Streams:
    client = guest.client
    headers = {"Host": client.url.netloc, "Connection": "upgrade", "Upgrade": "tcp"} | guest.headers
    lines = [f"GET {client.url.path}{route('/tunnel', port=port)} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    connection = await asyncio.to_thread(client.open_socket)
    with client.translating_errors():
        name = client.url.hostname if client.tls else None
        reader, writer = await asyncio.open_connection(
            sock=connection, ssl=client.tls, server_hostname=name
        )
        stack.callback(writer.close)
        writer.write("\r\n".join([*lines, "", ""]).encode())
        head = await reader.readuntil(b"\r\n\r\n")
        status = int(head[9:12])
        if status != 101:
            length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
            raise client.error_for(
                status, await reader.readexactly(int(length[1]) if length else 0)
            )
    return reader, writer


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    # TLS cannot close one direction alone, and the answer may still be to come.
    if writer.can_write_eof():
        writer.write_eof()


async def carry(
    guest: Guest,
    port: int,
    report: Callable[[str], None],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Carry one local connection to a guest's port. If that fails, reset it and report why."""
    with contextlib.ExitStack() as stack:
        stack.callback(writer.close)
        # Once the local side has ended its input, the event loop has only weak references to this.
        _carrying.add(task := asyncio.current_task())
        stack.callback(_carrying.discard, task)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                far_reader, far_writer = await _open_tunnel(guest, port, stack)
            async with asyncio.TaskGroup() as pumps:
                pumps.create_task(_pump(reader, far_writer))
                pumps.create_task(_pump(far_reader, writer))
        except (AenvError, OSError, EOFError, ExceptionGroup) as error:
            if not isinstance(error, ExceptionGroup):
                report(f"port {port}: {str(error) or 'the server did not answer'}")
            # A reset, so that the client cannot take a broken stream for a whole one.
            with contextlib.suppress(OSError):
                linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(*linger)
            writer.transport.abort()
        except asyncio.CancelledError:
            # Before Python 3.13, a cancelled handler is logged with a traceback.
            return


async def _serve(guest: Guest, address: str, ports: Sequence[tuple[int, int]]) -> None:
    listeners = []
    for local, remote in ports:
        try:
            serve = functools.partial(carry, guest, remote, warn)
            listeners.append((await asyncio.start_server(serve, address, local), remote))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            fix = f"choose another, or :{remote} for any free port"
            raise HostError(f"cannot listen on {address}:{local}: {cause}; {fix}") from None
    for listener, remote in listeners:
        local = listener.sockets[0].getsockname()[1]
        print_result(f"Forwarding {address}:{local} to {guest.sandbox_id}:{remote}")
    # The request fails, and so ends the forwarding, once the sandbox has ended but not if paused.
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        await asyncio.to_thread(guest.client.get, route("/sandboxes/{}", guest.sandbox_id))


def forward(guest: Guest, address: str, ports: Sequence[tuple[int, int]]) -> None:
    """Forward each (local, remote) pair of ports until the sandbox ends."""
    asyncio.run(_serve(guest, address, ports))
