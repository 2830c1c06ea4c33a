"""Serves a cluster over HTTP until it is told to stop."""

import asyncio
import contextlib
from collections.abc import Callable

from agentenv.background import Tasks
from agentenv.cluster import assignments, nodes
from agentenv.cluster.agent import require_same_repository
from agentenv.cluster.auth import ClusterAuth
from agentenv.cluster.client import NodeClient
from agentenv.cluster.reaping import Reaper
from agentenv.config import Settings
from agentenv.errors import ConfigError
from agentenv.server.auth import Authenticator
from agentenv.server.clustered import Gateway
from agentenv.server.control.keys import Keys
from agentenv.server.credentials import Credentials
from agentenv.server.gateway.app import App
from agentenv.server.gateway.overview import Cluster
from agentenv.server.http.connection import HttpServer
from agentenv.server.serving import Endpoint, sdk_environment
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.repository.store import Repository
from agentenv.tasks import cancel_on

_WATCH_SECONDS = 1


async def _disconnect_lost_nodes(database: SharedDatabase, peers: NodeClient) -> None:
    """End the streams to nodes that have been given up. Across a partition, nothing else would."""
    if busy := peers.node_ids:
        for node_id in await database.run(nodes.gone_among, busy):
            peers.cut(node_id)


async def serve(
    settings: Settings,
    front: Endpoint,
    stop: asyncio.Event,
    announce: Callable[[dict[str, str]], None],
) -> None:
    """Serve a gateway until `stop` is set. Once it is ready, `announce` gets SDKs' variables."""
    if not settings.database_url or not settings.api_key:
        raise ConfigError(
            "a gateway needs AENV_DATABASE_URL and AENV_API_KEY, as its nodes have them"
        )
    database = SharedDatabase(settings.database_url)
    repository = Repository.of(settings)
    peers = NodeClient(ClusterAuth(settings.api_key))
    tasks = Tasks()
    with contextlib.closing(database), contextlib.closing(peers):
        await cancel_on(stop, database.open())
        await cancel_on(stop, require_same_repository(database, repository))
        credentials = await Credentials.of_cluster(settings, database)
        authenticator = Authenticator(
            credentials, Keys(database), lambda: database.run(assignments.ids)
        )
        gateway = Gateway(settings.public_url or "", front.domain)
        app = App(Cluster(database, peers), authenticator, gateway)
        tasks.supervise(Reaper(database, repository, settings.cluster.lease_secs).run, "reaping")
        tasks.every(
            _WATCH_SECONDS, lambda: _disconnect_lost_nodes(database, peers), "watching nodes"
        )
        try:
            async with HttpServer.of(app, front.certificate, front.key).running(front.listener):
                announce(sdk_environment(settings, front.url, credentials))
                await stop.wait()
        finally:
            await tasks.cancel()
