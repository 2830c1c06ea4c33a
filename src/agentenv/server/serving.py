"""Serves a node over HTTP until it is told to stop."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from agentenv.background import Tasks
from agentenv.cluster.agent import ClusterAgent
from agentenv.cluster.nodes import NodeState
from agentenv.config import Settings
from agentenv.errors import HostError
from agentenv.runtime import records
from agentenv.server.app import App
from agentenv.server.auth import Authenticator
from agentenv.server.control.keys import Keys
from agentenv.server.control.nodes import describe_node
from agentenv.server.credentials import Credentials
from agentenv.server.http import tls
from agentenv.server.http.connection import BACKLOG, HttpServer
from agentenv.server.node import Node
from agentenv.tasks import logging_failure

_REPORT_SECONDS = 5


def bind(settings: Settings) -> socket.socket:
    """Open the listening socket. Call this early, so that a taken port is reported at once."""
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
    """The socket, URL, domain and certificate by which clients reach a server."""

    listener: socket.socket
    url: str
    # Each port of each sandbox has a host under this domain. It ends in any unusual port.
    domain: str
    certificate: Path | None
    key: Path | None

    @classmethod
    def of(cls, settings: Settings, listener: socket.socket) -> Self:
        """Work out the endpoint of a bound socket, issuing a certificate if one is wanted."""
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        domains = settings.sandbox_proxy.domains
        scheme = "https" if settings.tls.is_on else "http"
        address = f"[{host}]" if ":" in host else host
        name = f"api.{domains[0]}" if domains else address
        url = urlsplit(settings.public_url or f"{scheme}://{name}:{port}")
        # Unlike a loopback address, "localhost" can have names under it.
        usual = "localhost" if url.hostname in ("127.0.0.1", "::1") else url.hostname or host
        domain = domains[0] if domains else usual
        hosts = [host, url.hostname or host, "localhost", *domains]
        hosts += [f"*.{parent}" for parent in domains or [usual]]
        shown = "" if url.port in (None, 443 if url.scheme == "https" else 80) else f":{url.port}"
        return cls(
            listener, url.geturl(), domain + shown, *tls.certificate_and_key(settings, hosts)
        )


def sdk_environment(settings: Settings, url: str, credentials: Credentials) -> dict[str, str]:
    """Return the variables that point the E2B SDKs at this server.

    A key from the settings is left out: its owner has it, and what is printed may go to a log.
    """
    variables = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), url)
    if settings.tls.local_ca:
        authority = str(tls.authority_path(settings))
        variables |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), authority)
    return variables if settings.api_key else {**variables, "E2B_API_KEY": credentials.api_key}


async def _report(node: Node, agent: ClusterAgent) -> None:
    settings = node.settings
    authority = tls.authority_path(settings).read_text() if settings.tls.local_ca else None
    agent.report(authority, await describe_node(node))


async def serve(
    node: Node, front: Endpoint, stop: asyncio.Event, announce: Callable[[dict[str, str]], None]
) -> None:
    """Serve a node until `stop` is set. Once it is ready, `announce` gets the SDKs' variables."""
    settings, agent, catalog = node.settings, node.cluster, node.store.database
    if agent:
        credentials = await Credentials.of_cluster(settings, agent.database)
    else:
        credentials = Credentials.load(settings)
    keys = Keys(agent.database if agent else catalog)
    authenticator = Authenticator(credentials, keys, lambda: catalog.run(records.ids))
    server = HttpServer.of(App(node, authenticator, front.domain), front.certificate, front.key)
    tasks = Tasks()
    async with server.running(front.listener), contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(tasks.cancel)
        if agent:
            await _report(node, agent)
            await agent.serve()
            tasks.every(_REPORT_SECONDS, lambda: _report(node, agent), "reporting to the cluster")
        announce(sdk_environment(settings, front.url, credentials))
        await stop.wait()
        if agent:
            with logging_failure("telling the cluster that this node stops"):
                await agent.set_state(NodeState.DRAINING)
        server.should_exit = True
        # This is done while HTTP still runs, so that open streams are told why they end. If it
        # fails, closing the node tries again and raises.
        with logging_failure("stopping the sandboxes"):
            if node.restart.is_set():
                await node.sandboxes.close()
            else:
                await node.sandboxes.pause_all()
