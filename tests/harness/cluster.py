"""A real PostgreSQL, gateways and nodes, each node at a loopback address of its own."""

import contextlib
import glob
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psycopg

from agentenv.host import probes
from harness.registries import free_port
from harness.server import Server, copy_home
from harness.waiting import eventually

_NOBODY = 65534
# A client at this address still reaches a node that has been cut off.
_BESIDE = "127.0.0.99"


class Postgres:
    def __init__(self, directory):
        self._programs = Path(max(glob.glob("/usr/lib/postgresql/*/bin/postgres"))).parent
        self._directory, self._names = directory, itertools.count()
        with socket.create_server(("", 0)) as free:
            self.port = free.getsockname()[1]

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        with tempfile.TemporaryDirectory(prefix="aenv-postgres-") as directory:
            os.chown(directory, _NOBODY, _NOBODY)
            self = cls(directory)
            options = "--auth=trust", "--username=aenv", "--encoding=UTF8", "--no-sync"
            assert self._spawn("initdb", *options).wait() == 0
            with open(Path(directory, "pg_hba.conf"), "a") as rules:
                print("host all all 127.0.0.0/8 trust", file=rules)
            self.start()
            try:
                yield self
            finally:
                self.kill()

    def _spawn(self, name, *arguments):
        return subprocess.Popen(
            [self._programs / name, "-D", self._directory, *arguments],
            **dict.fromkeys(("user", "group"), _NOBODY),
            **dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL),
            cwd="/",
            env={"LC_ALL": "C.UTF-8"},
        )

    def start(self):
        def is_up():
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("postgres", "select 1")

        self.process = self._spawn("postgres", "-h", "0.0.0.0", "-k", "", "-p", str(self.port))
        eventually(is_up)

    def kill(self):
        """With no checkpoint, so that it must recover as after a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, name, host="127.0.0.1"):
        return f"postgresql://aenv@{host}:{self.port}/{name}"

    def execute(self, name, sql):
        with psycopg.connect(self.url(name), autocommit=True) as db:
            cursor = db.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.execute("postgres", f"create database {(name := f'cluster{next(self._names)}')}")
        return name


@contextlib.contextmanager
def pooled(postgres, name, directory):
    """Yield a URL through PgBouncer, which gives a transaction either of two sessions."""
    port = free_port()
    settings = {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    settings |= {"auth_type": "any", "pool_mode": "transaction", "default_pool_size": 2}
    lines = [
        "[databases]",
        f"{name} = host=127.0.0.1 port={postgres.port} user=aenv",
        "[pgbouncer]",
    ]
    lines += [f"{key} = {value}" for key, value in settings.items()]
    (config := directory / "pgbouncer.ini").write_text("\n".join(lines))
    command = probes.find_program("pgbouncer"), "--quiet", "--user", "nobody", config
    with subprocess.Popen(command) as process:
        try:
            yield f"postgresql://aenv@127.0.0.1:{port}/{name}"
        finally:
            process.kill()


class Gateway(Server):
    role = "gateway"

    def close(self):
        if self.process.poll() is None:
            assert self.stop() == 0
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


class Fronted(Server):
    """One node, which clients reach through a gateway."""

    gateway = None

    def start(self):
        super().start()
        self.direct_url = self.url
        shared = {
            k: v for k, v in self.variables.items() if k not in ("API_ADDR", "AENV_HOME_PATH")
        }
        self.gateway = self.gateway or Gateway(f"{self.home}-gateway", **shared).start()
        self.url, self.options, self.exports = (
            self.gateway.url,
            self.gateway.options,
            self.gateway.exports,
        )
        return self

    def node(self):
        return self.request("GET", f"/nodes/{super().node()['id']}").json()

    def close(self):
        super().close()
        self.gateway.close()


def nft(rules):
    subprocess.run([probes.find_program("nft"), "-f", "-"], input=rules, text=True, check=True)


class Cluster:
    def __init__(self, directory, prepared_home, postgres, variables):
        self.postgres, self.name = postgres, postgres.new_database()
        self.variables = {"AENV_API_KEY": f"e2b_{secrets.token_hex(20)}", **variables}
        self._directory, self._prepared_home = directory, prepared_home
        self.nodes, self.gateways = [], []

    def add(self, nodes=0, gateways=0, **variables):
        """They all start at once, as they would under an orchestrator."""
        new, variables = [], self.variables | variables
        for _ in range(nodes):
            address = f"127.0.0.{11 + len(self.nodes)}"
            home = copy_home(self._prepared_home, self._directory / address)
            own = {
                "API_ADDR": f"{address}:0",
                "AENV_DATABASE_URL": self.postgres.url(self.name, address),
            }
            new.append(Server(home, **own | variables))
            self.nodes.append(new[-1])
        for _ in range(gateways):
            home, url = (
                self._directory / f"gateway-{len(self.gateways)}",
                self.postgres.url(self.name),
            )
            new.append(Gateway(home, **{"AENV_DATABASE_URL": url} | variables))
            self.gateways.append(new[-1])
        with ThreadPoolExecutor(len(new)) as threads:
            return list(threads.map(lambda each: each.start(), new))

    def query(self, sql):
        return self.postgres.execute(self.name, sql)

    def _running_on(self, node):
        """Each sandbox that has a VMM there which is not stopped, with that VMM."""
        found = set()
        with contextlib.suppress(Exception):
            pids = node.helpers()
            for key, vm_id in node.query("select id, vm_id from sandboxes where vm_id is not null"):
                with contextlib.suppress(KeyError, OSError):
                    state = (
                        Path(f"/proc/{pids[f'vms/{vm_id}']}/stat").read_text().rpartition(") ")[2]
                    )
                    found |= set() if state[0] in "TZ" else {(key, vm_id)}
        return found

    def nodes_running(self, sandbox):
        return [n for n in self.nodes if sandbox.sandbox_id in dict(self._running_on(n))]

    def node_of(self, sandbox):
        (node,) = eventually(lambda: self.nodes_running(sandbox))
        return node

    @contextlib.contextmanager
    def watched_for_doubles(self):
        doubles, looks, is_over = [], [], threading.Event()

        def watch():
            while not is_over.wait(0.2):
                # Twice, or one that moves between two nodes' turns would be seen on both.
                first, second = ([self._running_on(n) for n in self.nodes] for _ in range(2))
                ids = [key for a, b in zip(first, second, strict=True) for key, _ in a & b]
                doubles.extend(key for key in ids if ids.count(key) > 1)
                looks.append(len(ids))

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()
        assert (doubles, any(looks)) == ([], True)

    @contextlib.contextmanager
    def cut_off(self, node):
        """From the database, the gateways and the other nodes. Gives a client on its side."""
        address = node.variables["API_ADDR"].split(":")[0]
        nft(f"""table ip partition {{ chain input {{
            type filter hook input priority 0
            ip daddr {address} ip saddr != {_BESIDE} drop
            ip saddr {address} ip daddr != {_BESIDE} drop
        }}; }}""")
        beside, key = httpx.HTTPTransport(local_address=_BESIDE), {"X-API-Key": node.key}
        try:
            with httpx.Client(
                base_url=node.url, transport=beside, headers=key, timeout=300
            ) as client:
                yield client
        finally:
            nft("delete table ip partition")

    def close(self):
        with contextlib.ExitStack() as stack:
            for each in (*self.nodes, *self.gateways):
                print(f"--- {each.home.name}\n{each.log.read_text()}")
                stack.callback(each.close)
        shutil.rmtree(self._directory)
