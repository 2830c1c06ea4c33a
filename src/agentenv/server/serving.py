"""Serves a node over HTTP until it is told to stop."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from agentenv.cluster.nodes import NodeState
from agentenv.config import Settings
from agentenv.errors import AenvError, HostError
from agentenv.runtime import records
from agentenv.server.app import App
from agentenv.server.auth import Authenticator
from agentenv.server.control.keys import Keys
from agentenv.server.control.reports import describe_node
from agentenv.server.credentials import Credentials
from agentenv.server.http import tls
from agentenv.server.http.server import BACKLOG, HttpServer
from agentenv.server.node import Node


def bind(settings: Settings) -> socket.socket:
    """Early, so that a taken port is reported before any slow step."""
    host, port = settings.listen_address
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.bind(address)
        listener.listen(BACKLOG)
    except OSError as error:
        raise HostError(
            f"cannot listen on {settings.api_addr}: {error.strerror}; set API_ADDR to another"
        ) from None
    return listener


@dataclass(frozen=True)
class Endpoint:
    """How clients reach the server."""

    listener: socket.socket
    url: str
    # Under which each port of each sandbox has a host. It has the port, if that is not the usual.
    domain: str
    certificate: Path | None
    key: Path | None

    @classmethod
    def of(cls, settings: Settings, listener: socket.socket) -> Self:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        domains, scheme = settings.sandbox_proxy.domains, "https" if settings.tls.is_on else "http"
        name = f"api.{domains[0]}" if domains else f"[{host}]" if ":" in host else host
        url = urlsplit(settings.public_url or f"{scheme}://{name}:{port}")
        # Unlike an address, this name can have others under it.
        usual = "localhost" if url.hostname in ("127.0.0.1", "::1") else url.hostname or host
        domain = domains[0] if domains else usual
        hosts = [host, url.hostname or host, "localhost", *domains]
        hosts += [f"*.{each}" for each in domains or [usual]]
        shown = "" if url.port in (None, 443 if url.scheme == "https" else 80) else f":{url.port}"
        return cls(listener, url.geturl(), domain + shown, *tls.files(settings, hosts))


def sdk_environment(settings: Settings, url: str, credentials: Credentials) -> dict[str, str]:
    variables = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
    if settings.tls.local_ca:
        authority = str(tls.authority_path(settings))
        variables |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), authority)
    return {**variables, "E2B_API_KEY": credentials.api_key}


async def serve(
    node: Node,
    front: Endpoint,
    stop: asyncio.Event,
    announce: Callable[[dict[str, str]], None],
) -> None:
    settings, agent, local = node.settings, node.cluster, node.store.database
    if agent:
        credentials = await Credentials.of_cluster(settings, agent.database)
    else:
        credentials = Credentials.load(settings)
    keys = Keys(agent.database if agent else local)
    app = App(node, Authenticator(credentials, keys, lambda: local.run(records.ids)), front.domain)

    async def pause_all() -> None:
        """While HTTP still runs, so that open streams are told why they end. A failure is met
        again, and reported, when the node closes."""
        with contextlib.suppress(AenvError):
            await (node.sandboxes.close() if node.restart.is_set() else node.sandboxes.pause_all())

    async def wait() -> None:
        # What has been made so far stays, and would only lengthen every collection.
        gc.freeze()
        if agent:
            authority = tls.authority_path(settings).read_text() if settings.tls.local_ca else None
            await agent.serve(authority, lambda: describe_node(node))
        announce(sdk_environment(node.settings, front.url, credentials))
        await stop.wait()
        if agent:
            with contextlib.suppress(AenvError):
                await agent.set_state(NodeState.DRAINING)

    server = HttpServer.of(app, front.certificate, front.key)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([front.listener]))
        await wait()
        server.should_exit = True
        await pause_all()
