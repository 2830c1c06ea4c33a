"""A cluster of servers with fake VMs, which share a SQLite database and a directory."""

import asyncio
import contextlib
import secrets
import sqlite3

from fakes import FakeServer

from agentenv.server import serving
from agentenv.server.gateway import server as gateway


class FakeGateway(FakeServer):
    """A real gateway, in a thread of the test's process."""

    async def _serve(self, announce):
        settings = self.host.settings(**self.variables)
        self._stop = asyncio.Event()
        with serving.bind(settings) as listener:
            endpoint = serving.Endpoint.of(settings, listener)
            await gateway.serve(settings, endpoint, self._stop, announce)

    def close(self):
        try:
            self.stop()
        finally:
            self._end_thread()


class Relay:
    """The network between a node and the rest of its cluster, which can lose a message."""

    def __init__(self, node):
        self._node = node
        # Each is given a request's first bytes, and says whether to lose it, or its answer.
        self.loses_request = self.loses_answer = lambda _: False
        self._server = node.run(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _relay(self, reader, writer):
        is_answer_lost = False

        async def pass_answers():
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                while (data := await answers.read(1 << 16)) and not is_answer_lost:
                    writer.write(data)

        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            address = self._node.variables["API_ADDR"].split(":")
            answers, requests = await asyncio.open_connection(*address)
            passing = asyncio.create_task(pass_answers())
            with contextlib.closing(requests):
                while (data := await reader.read(1 << 16)) and not self.loses_request(data):
                    is_answer_lost = is_answer_lost or self.loses_answer(data)
                    requests.write(data)
            await passing

    def close(self):
        async def close():
            self._server.close()

        self._node.run(close())


class FakeCluster:
    """Nodes and gateways, which are checked to leave nothing behind when it is closed."""

    def __init__(self, directory):
        self._directory = directory
        self._database = directory / "cluster.db"
        self.repository = directory / "store" / "repository"
        self.variables = {
            "AENV_DATABASE_URL": f"sqlite:///{self._database}",
            "AENV_API_KEY": f"e2b_{secrets.token_hex(20)}",
            "AENV_SNAPSHOT_STORE": self.repository.parent,
        }
        self.nodes = []
        self._stack = contextlib.ExitStack()

    def add_node(self, **variables):
        """Start a node. Others reach it through `node.relay`."""
        node = FakeServer(self._directory / f"node-{len(self.nodes)}", **self.variables | variables)
        self._stack.callback(node.close)
        self._stack.callback(lambda: print(node.log.read_text()))
        node.relay = Relay(node)
        self._stack.callback(node.relay.close)
        node.variables["AENV_CLUSTER_ADVERTISE_URL"] = node.relay.url
        self.nodes.append(node)
        return node.start()

    def add_gateway(self):
        server = FakeGateway(self._directory / f"gateway-{secrets.token_hex(4)}", **self.variables)
        self._stack.callback(server.close)
        return server.start()

    def query(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self._database, timeout=30)) as db, db:
            return db.execute(sql, values).fetchall()

    def nodes_running(self, sandbox_id):
        path = "/v2/sandboxes?state=running"
        return [n for n in self.nodes if n.is_running and sandbox_id in n.listed(path, "sandboxID")]

    def close(self):
        self._stack.close()
