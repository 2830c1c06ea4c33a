"""A container's published ports, which listen on this machine and are tunnelled to its guest."""

import asyncio
import contextlib
import functools
import logging
import socket

from agentenv.cli.docker.engine import Engine, in_background
from agentenv.cli.docker.http import DockerError
from agentenv.cli.transfer.ports import carry
from agentenv.client import Json

log = logging.getLogger(__name__)


@functools.cache
def _port_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    in_background(loop.run_forever)
    return loop


def _listen(address: str, span: str) -> socket.socket:
    first, _, last = span.partition("-")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in range(int(first or 0), int(last or first or 0) + 1):
        with contextlib.suppress(OSError):
            return socket.create_server((address, port), family=family)
    raise DockerError(500, f"Bind for {address}:{span} failed: port is already allocated")


def _close(server: asyncio.Server) -> None:
    async def close() -> None:
        server.close()

    asyncio.run_coroutine_threadsafe(close(), _port_loop()).result()


def publish(engine: Engine, container: Json, wanted: Json, stack: contextlib.ExitStack) -> Json:
    """Listen on a container's ports until `stack` is closed, and return where."""

    async def serve(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with engine.using(container):
            await carry(engine.guest(container), port, log.debug, reader, writer)

    ports: Json = {}
    for port, places in wanted.items():
        for place in places:
            listener = _listen(place["HostIp"], place["HostPort"])
            ports.setdefault(port, []).append(place | {"HostPort": str(listener.getsockname()[1])})
            loop, handler = _port_loop(), functools.partial(serve, int(port.partition("/")[0]))
            starting = asyncio.start_server(handler, sock=listener)
            server = asyncio.run_coroutine_threadsafe(starting, loop).result()
            stack.callback(_close, server)
    return ports
