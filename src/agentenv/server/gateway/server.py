"""Serves a cluster over HTTP until it is told to stop."""

import asyncio
import contextlib
import gc
from collections.abc import Callable

from agentenv.background import Tasks
from agentenv.cluster import nodes, ownership
from agentenv.cluster.agent import require_same_repository
from agentenv.cluster.auth import ClusterAuth
from agentenv.cluster.client import NodeClient
from agentenv.cluster.reaping import Reaper
from agentenv.config import Settings
from agentenv.errors import AenvError, ConfigError
from agentenv.server.auth import Authenticator
from agentenv.server.clustered import Gateway
from agentenv.server.control.keys import Keys
from agentenv.server.credentials import Credentials
from agentenv.server.gateway.app import App
from agentenv.server.http.server import HttpServer
from agentenv.server.serving import Endpoint, sdk_environment
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.repository.store import Repository
from agentenv.tasks import cancel_on

_WATCH_SECONDS = 1


async def _cut_off_the_lost(database: SharedDatabase, peers: NodeClient) -> None:
    """Across a partition, nothing else would end their streams."""
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        with contextlib.suppress(AenvError):
            if busy := peers.node_ids:
                for node_id in await database.run(nodes.gone_among, busy):
                    peers.cut(node_id)


async def serve(
    settings: Settings,
    front: Endpoint,
    stop: asyncio.Event,
    announce: Callable[[dict[str, str]], None],
) -> None:
    if not settings.database_url or not settings.api_key:
        raise ConfigError(
            "a gateway needs AENV_DATABASE_URL and AENV_API_KEY, as its nodes have them"
        )
    database, repository = SharedDatabase(settings.database_url), Repository.of(settings)
    peers, tasks = NodeClient(ClusterAuth(settings.api_key)), Tasks()
    with contextlib.closing(database), contextlib.closing(peers):
        await cancel_on(stop, database.open())
        await cancel_on(stop, require_same_repository(database, repository))
        credentials = await Credentials.of_cluster(settings, database)
        authenticator = Authenticator(
            credentials, Keys(database), lambda: database.run(ownership.ids)
        )
        app = App(database, peers, authenticator, Gateway(settings.public_url or "", front.domain))
        server = HttpServer.of(app, front.certificate, front.key)
        tasks.start(Reaper(database, repository, settings.cluster.lease_secs).run(), "reaping")
        tasks.start(_cut_off_the_lost(database, peers), "watching nodes")
        async with asyncio.TaskGroup() as group:
            group.create_task(server.serve([front.listener]))
            gc.freeze()
            announce(sdk_environment(settings, front.url, credentials))
            await stop.wait()
            server.should_exit = True
        await tasks.cancel()
