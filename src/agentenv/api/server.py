"""Serves a node over HTTP until it is told to stop."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator

import uvicorn

from agentenv.api.app import App
from agentenv.api.credentials import Credentials
from agentenv.api.peer import HttpProtocol
from agentenv.config import Settings
from agentenv.errors import AenvError, HostError
from agentenv.node import Node

# Clients keep idle connections for minutes while a model thinks. If the server closed one first, a
# request could be sent into the closing connection, and a command cannot safely be sent again.
_IDLE_SECONDS = 24 * 3600
_GRACE_SECONDS = 5
_BACKLOG = 4096


def bind(settings: Settings) -> socket.socket:
    """Early, so that a taken port is reported before any slow step."""
    host, port = settings.listen_address
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        raise HostError(
            f"cannot listen on {settings.api_addr}: {error.strerror}; set API_ADDR to another"
        ) from None
    return listener


def public_url(settings: Settings, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return settings.public_url or f"http://{f'[{host}]' if ':' in host else host}:{port}"


def sdk_environment(url: str, credentials: Credentials) -> dict[str, str]:
    urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
    return {**urls, "E2B_API_KEY": credentials.api_key}


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the caller's: uvicorn would raise them again before sandboxes are paused."""
        yield


async def serve(
    node: Node,
    listener: socket.socket,
    stop: asyncio.Event,
    announce: Callable[[dict[str, str]], None],
) -> None:
    credentials, url = Credentials.load(node.settings), public_url(node.settings, listener)
    config = uvicorn.Config(
        App(node, credentials, url),
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        announce(sdk_environment(url, credentials))
        await stop.wait()
        server.should_exit = True
        # While HTTP still runs, so that open streams are told why they end. A failure is met
        # again, and reported, when the node closes.
        with contextlib.suppress(AenvError):
            await node.sandboxes.pause_all()
