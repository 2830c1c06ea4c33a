"""A real `aenv serve`, in a home of its own."""

import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import signal
import sqlite3
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import httpx
from e2b import Sandbox, Template

from harness.blocks import worker_of
from harness.fetch import DEPS
from harness.waiting import eventually

AENV = [sys.executable, "-m", "agentenv"]
# It exists only while a test has a mock internet.
DNS_SERVER = "198.51.100.53"
# Those that choose the VMM and the transport, so that one suite can run on each.
_PASSED_ON = re.compile(r"AENV_(QEMU|FIRECRACKER|VMM|BLOCKD)_")


def clean_environment(**variables):
    kept = {
        name: value
        for name, value in os.environ.items()
        if _PASSED_ON.match(name) or not re.match(r"AENV_|AWS_|E2B_|API_ADDR|\w+_proxy", name, re.I)
    }
    return kept | {name: str(value) for name, value in variables.items()}


def memory_of(pid, field="RssAnon"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) << 10


def copy_home(source, target, copy=os.link):
    shutil.copytree(source / "layers", target / "layers", copy_function=copy, dirs_exist_ok=True)
    shutil.copytree(source / "self-tests", target / "self-tests")
    shutil.copy(source / "catalog.db", target)
    return target


class CacheGauge(threading.Thread):
    """The most that a server's partial layers have taken on its disk at once."""

    def __init__(self, server):
        super().__init__()
        self._home, self._is_over, self.most = server.home, threading.Event(), 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self.join()

    def _measure(self):
        maps = list(self._home.glob("layers/*.map"))
        return [
            each.stat().st_blocks * 512 for path in maps for each in (path, path.with_suffix(""))
        ]

    def run(self):
        while not self._is_over.wait(0.01):
            with contextlib.suppress(FileNotFoundError):
                # Twice, or one file could be counted before a drop and the next after a fetch.
                least = map(min, zip(self._measure(), self._measure(), strict=False))
                self.most = max(self.most, sum(least))


def _is_removed(directory):
    with contextlib.suppress(OSError):
        directory.rmdir()
    return not directory.exists()


class BaseServer:
    """What tests do with a server, whether its VMs are real or fake."""

    command = AENV

    def __init__(self, home, **variables):
        self.home = Path(home)
        self.log = self.home.with_name(f"{self.home.name}.log")
        self.variables = {
            "AENV_HOME_PATH": home,
            "AENV_DEPS_PATH": DEPS,
            "API_ADDR": "127.0.0.1:0",
            "AENV_NETWORK_DNS_SERVERS": DNS_SERVER,
            **variables,
        }
        if "AENV_DATABASE_URL" in variables and "AENV_QEMU_ACCELERATOR" not in os.environ:
            self.variables.setdefault("AENV_QEMU_ACCELERATOR", "tcg")

    def _connect_to(self, exports):
        self.exports = {"E2B_API_KEY": self.variables.get("AENV_API_KEY")} | exports
        self.url, self.key = self.exports["E2B_API_URL"], self.exports["E2B_API_KEY"]
        # So that clients' handles still work after a restart.
        host, port = self.variables["API_ADDR"].split(":")[0], self.url.rpartition(":")[2]
        self.variables["API_ADDR"] = f"{host}:{port}"
        self.options = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}
        authority = self.exports.get("SSL_CERT_FILE") or self.variables.get("SSL_CERT_FILE")
        self.trust = ssl.create_default_context(cafile=authority) if authority else False

    def restart(self, number=signal.SIGTERM):
        self.stop(number)
        self.start()

    def request(self, method, path, headers=None, **arguments):
        headers = {"X-API-Key": self.key} if headers is None else headers
        return httpx.request(
            method,
            self.url + path,
            headers=headers,
            timeout=300,
            verify=self.trust,
            trust_env=False,
            **arguments,
        )

    def port(self, sandbox, port, method="GET", path="/", headers=(), **arguments):
        routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
        return self.request(method, path, {**routing, **dict(headers)}, **arguments)

    def refusals(self, sandbox):
        found = self.request("GET", f"/sandboxes/{sandbox.sandbox_id}/network/refusals").json()
        return {each["destination"]: each["count"] for each in found}

    def connection(self):
        """One TCP connection, which is not opened again if the server closes it."""
        connection = http.client.HTTPConnection(self.variables["API_ADDR"], timeout=300)
        connection.connect()
        connection.auto_open = False
        return contextlib.closing(connection)

    def guest_headers(self, sandbox):
        token = self.info(sandbox)["envdAccessToken"]
        return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}

    def create(self, template=None, **arguments):
        return Sandbox.create(template, **{"timeout": 900, **self.options, **arguments})

    def connect(self, sandbox_id):
        return Sandbox.connect(sandbox_id, timeout=900, **self.options)

    def listed(self, path, field):
        response = self.request("GET", path)
        response.raise_for_status()
        return [item[field] for item in response.json()]

    def sandbox_ids(self):
        return self.listed("/v2/sandboxes", "sandboxID")

    def template_names(self):
        return [name for names in self.listed("/v2/templates", "names") for name in names]

    def build(self, template, name, **arguments):
        """Returns what the build has logged."""
        lines = []
        options = {"api_url": self.url, "api_key": self.key, **arguments}
        Template.build(template, name, on_build_logs=lambda e: lines.append(e.message), **options)
        return lines

    @contextlib.contextmanager
    def other_key(self):
        """Yield a key that is not the operator's, and revoke it afterwards."""
        made = self.request("POST", "/api-keys", json={"name": "other"}).raise_for_status().json()
        yield made["key"]
        self.request("DELETE", "/api-keys/other").raise_for_status()

    def stored_bytes(self):
        return sum(path.stat().st_blocks * 512 for path in self.home.glob("layers/*"))

    def snapshot_ids(self):
        return self.listed("/snapshots", "snapshotID")

    def durable(self, snapshot_id):
        response = self.request("GET", f"/snapshots/{snapshot_id}?wait=durable")
        assert response.json().get("durability") == "durable", response.text
        return response.json()

    def published(self, path):
        response = self.request("GET", f"{path}?wait=published")
        assert response.json().get("published"), response.text

    def node(self):
        return self.request("GET", "/nodes").json()[0]

    def full_pools(self):
        pools = self.node()["pools"]
        return None if pools["missing"] else pools

    def info(self, sandbox):
        return self.request("GET", f"/sandboxes/{sandbox.sandbox_id}").json()

    def pause_without_waiting(self, sandbox):
        """Return while a stopped VMM may still be the only copy of its memory."""
        path = f"/sandboxes/{sandbox.sandbox_id}/pause?wait=usable"
        self.request("POST", path).raise_for_status()

    def hibernate(self, sandbox):
        """Once, as soon as it is idle."""
        path = f"/sandboxes/{sandbox.sandbox_id}/hibernation"
        self.request("PUT", path, json={"hibernateAfterSeconds": 0.1}).raise_for_status()
        eventually(lambda: self.info(sandbox)["hibernatedAt"])
        self.request("PUT", path, json={"hibernateAfterSeconds": None}).raise_for_status()

    def aenv(self, *arguments):
        """A command that has this server's settings."""
        environment = clean_environment(**self.variables)
        command = [*self.command, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def client(self, *arguments):
        """Return what a client command prints."""
        environment = clean_environment(**self.exports)
        return subprocess.check_output([*AENV, *arguments], env=environment, text=True)

    def query(self, sql, *values):
        with contextlib.closing(sqlite3.connect(self.home / "catalog.db", timeout=30)) as db, db:
            return db.execute(sql, values).fetchall()

    @contextlib.contextmanager
    def lent(self):
        """Lend it to one test. Afterwards, show its log, empty it and check it for leaks."""
        seen = len(self.log.read_text())
        yield
        news = self.log.read_text()[seen:]
        print(news)
        self.clear()
        assert "Traceback" not in news

    def clear(self):
        """Removes every sandbox, snapshot and template, and checks that nothing of them is left."""
        assert self.is_running, "the server has ended"

        def kill_all():
            ids = self.sandbox_ids()
            for sandbox_id in ids:
                self.request("DELETE", f"/sandboxes/{sandbox_id}")
            return not ids

        eventually(kill_all)
        for (template_id,) in self.query("select id from templates where name is not 'base'"):
            # Another node may have been first.
            assert self.request("DELETE", f"/templates/{template_id}").status_code in (204, 404)
        for volume_id in self.listed("/volumes", "volumeID"):
            self.request("DELETE", f"/volumes/{volume_id}").raise_for_status()
        eventually(self._is_bare)

    def vm_id_of(self, sandbox):
        """Return the name of a sandbox's VMM, once it has one: it may be on its way to another."""
        query = "select vm_id from sandboxes where id = ?"
        return eventually(lambda: self.query(query, sandbox.sandbox_id)[0][0])

    def _is_bare(self):
        self.request("DELETE", "/cache").raise_for_status()
        assert not [
            *self.home.glob("staging/*"),
            *self.home.glob("uploads/*"),
            *self.home.glob("volumes/*"),
        ]
        pools = self.node()["pools"]
        assert not any(pools[kind] for kind in ("staged", "warm", "paused", "used"))
        assert pools["berths"] <= 2
        self._check_host_is_bare(pools["berths"])
        templates = "select snapshot_id from tags union select snapshot_id from variants"
        needed = self.query(
            f"select layer_id from snapshot_layers where snapshot_id in ({templates})"
        )
        left = set(os.listdir(self.home / "layers")) ^ {layer for (layer,) in needed}
        users = "select snapshot_id from snapshot_layers where layer_id = ?"
        assert not left, {layer: self.query(users, layer) for layer in left}
        return True


class Server(BaseServer):
    """A real `aenv serve` process."""

    role = "serve"
    process = None

    @property
    def is_running(self):
        return self.process.poll() is None

    def start(self):
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(
                [*self.command, self.role],
                env=clean_environment(**self.variables),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.exports, self.printed = {}, ""
        with self.process.stdout as lines:
            for line in lines:
                self.printed += line
                if line.startswith("# Set E2B_API_KEY"):
                    break
                keyword, assignment = shlex.split(line)
                assert keyword == "export"
                self.exports.update([assignment.split("=", 1)])
                if "E2B_API_KEY" in self.exports:
                    break
        assert self.exports, self.log.read_text()
        self._connect_to(self.exports)
        if self.role != "serve":
            return self
        runtime = Path(self.variables.get("AENV_RUNTIME_PATH", self.home / "run"))
        self.cgroups = set(map(Path, json.loads((runtime / "cgroups").read_text())[1].values()))
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(300)

    def vanish(self):
        """As a machine that is switched off and thrown away."""
        self.stop(signal.SIGKILL)
        for pid in self.helpers().values():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not self.helpers())
        for top in self.cgroups:
            for group in (*top.glob("*/"), top):
                eventually(lambda group=group: _is_removed(group))
        shutil.rmtree(self.home)

    def helpers(self):
        """The pid of each process that this home's servers have started, by its directory."""
        found, children = {}, {}
        for entry in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                variables = Path("/proc", entry, "environ").read_bytes()
                if marked := re.search(rb"AENV_PROCESS_DIRECTORY=([^\0]*)", variables):
                    directory = Path(os.fsdecode(marked[1]))
                    if directory.is_relative_to(self.home):
                        among = found if os.getsid(int(entry)) == int(entry) else children
                        among[str(directory.relative_to(self.home / "run"))] = int(entry)
        return found | {f"orphan of {name}": children[name] for name in children.keys() - found}

    def blockd(self):
        """Among the helpers, that name is its keeper's."""
        return eventually(lambda: worker_of(self.helpers()["blockd"]))

    def vmms(self):
        return {pid for name, pid in self.helpers().items() if name.startswith("vms/")}

    def vmm_of(self, sandbox):
        """Return the pid of a sandbox's VMM."""
        vm_id = self.vm_id_of(sandbox)
        return self.helpers()[f"vms/{vm_id}"]

    def kill_vmm(self, pid):
        os.kill(pid, signal.SIGKILL)

    def namespaces(self):
        """The network namespaces that the server holds open."""
        links = set()
        for fd in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                links.add(os.readlink(fd))
        return {link for link in links if link.startswith("net:")}

    def _check_host_is_bare(self, networks):
        # Firecrackers that were started ahead, each in a berth, and have no guest.
        spares = {
            f"vms/{path.parent.name}"
            for path in self.home.glob("run/vms/*/console")
            if not path.with_name("regions").exists()
        }
        assert len(spares) <= 2
        network = [
            "network/hub",
            *["network/uplink"] * ("AENV_NETWORK_UPLINK" not in self.variables),
        ]
        assert self.helpers().keys() == {"blockd", *network, *spares}
        assert {f"vms/{path.name}" for path in self.home.glob("run/vms/*")} == spares
        assert {f"vms/{path.name}" for top in self.cgroups for path in top.glob("*/")} <= spares
        hub = os.readlink(f"/proc/{self.helpers()['network/hub']}/ns/net")
        assert len(self.namespaces() - {hub}) == networks

    def close(self):
        if not self.home.exists():
            return
        try:
            if self.process.poll() is not None:
                self.start()
            self.clear()
            assert self.stop() == 0, self.log.read_text()
            assert not self.helpers()
            assert not any(path.exists() for path in self.cgroups)
            assert str(self.home / "run") not in Path("/proc/self/mountinfo").read_text()
            assert not [path for path in self.home.glob("run/**/*") if not path.is_dir()]
            assert "Traceback" not in self.log.read_text(), self.log.read_text()
        finally:
            self.process.kill()
            self.process.wait()
            for pid in self.helpers().values():
                os.kill(pid, signal.SIGKILL)
