"""Starts a node on each Ray worker. It needs `pip install ray e2b`, and this package on each."""

import contextlib
import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agentenv.errors import ConfigError, HostError

_LOG_TAIL = 2000
# Each of these variables can name a repository.
_REPOSITORY = (
    "AENV_BACKEND_OSS_BUCKET",
    "AENV_SNAPSHOT_STORE",
    "AENV_BACKEND_POSIX_FS_SNAPSHOT_STORE",
    "AENV_CONFIG_PATH",
)


class Options(TypedDict):
    """The keywords that point `Sandbox.create` and `Sandbox.connect` at a cluster."""

    api_url: str
    sandbox_url: str
    api_key: str


class _Server:
    """The Ray actor that runs one `aenv serve` or `aenv gateway`."""

    def __init__(self, verb: str, address: str, settings: Mapping[str, str]) -> None:
        self._name = f"`aenv {verb}` on {address}"
        # A node must know its port before it listens, to advertise it.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as free:
            host = f"[{address}]" if ":" in address else address
            place = f"{host}:{free.getsockname()[1]}"
        own = {"API_ADDR": place, "AENV_CLUSTER_ADVERTISE_URL": f"http://{place}"}
        watchdog = sys.executable, "-P", Path(__file__).with_name("parent_watchdog.py")
        with tempfile.NamedTemporaryFile(prefix="aenv-", suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                [*watchdog, sys.executable, "-P", "-m", "agentenv", verb],
                env={**os.environ, **settings, **own},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def _log_tail(self) -> str:
        return f"{self._log.read_text(errors='replace')[-_LOG_TAIL:].strip()}\n(from {self._log})"

    def wait_until_ready(self) -> dict[str, str]:
        exports = {}
        for line in self._process.stdout or ():
            if line.startswith("export "):
                name, _, value = shlex.split(line)[1].partition("=")
                exports[name] = value
            # The last line has the key, or says that it is the one in the settings.
            if "E2B_API_KEY" in line:
                return exports
        raise HostError(f"{self._name} did not start: {self._log_tail()}")

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        if "exit 0\n" not in list(self._process.stdout or ()):
            raise HostError(f"{self._name} did not stop cleanly: {self._log_tail()}")
        self._log.unlink()


def _actor(verb: str, worker: Mapping[str, Any], settings: Mapping[str, str]) -> Any:
    there = NodeAffinitySchedulingStrategy(worker["NodeID"], soft=False)
    kind = ray.remote(num_cpus=0, scheduling_strategy=there)(_Server)
    return kind.remote(verb, worker["NodeManagerAddress"], settings)


def _results(calls: Sequence[Any], seconds: float | None) -> list[Any]:
    try:
        return list(ray.get(list(calls), timeout=seconds))
    except ray.exceptions.GetTimeoutError:
        raise HostError(
            f"not every server was ready after {seconds:g} s; see aenv-*.log in the workers' /tmp"
        ) from None
    except ray.exceptions.RayTaskError as error:
        raise HostError(str(error.cause)) from None
    except ray.exceptions.RayActorError as error:
        raise HostError(f"a server's actor has died: {error}") from None


class Cluster:
    """The servers that `start` began. They also stop with the Ray job, or when this is dropped."""

    def __init__(self, actors: Sequence[Any], environment: Mapping[str, str]) -> None:
        self._actors = list(actors)
        # The variables that `aenv serve` prints.
        self.environment = dict(environment)
        # The same, as keywords for `Sandbox.create` and `Sandbox.connect`.
        self.options = Options(
            api_url=environment["E2B_API_URL"],
            sandbox_url=environment["E2B_SANDBOX_URL"],
            api_key=environment["E2B_API_KEY"],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Stop the servers, and wait until every sandbox is durably paused and no process runs."""
        actors, self._actors = self._actors, []
        calls = [actor.stop.remote() for actor in actors]
        try:
            if calls:
                # One failure must not cut the wait for the others short.
                ray.wait(calls, num_returns=len(calls))
                _results(calls, None)
        finally:
            for actor in actors:
                ray.kill(actor)


def _workers(resource: str) -> list[Any]:
    found = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    if not found:
        raise ConfigError(f"no Ray worker has the resource {resource!r}")
    return sorted(found, key=lambda node: (node["NodeManagerHostname"], node["NodeID"]))


def _settings(given: Mapping[str, object], workers: int) -> dict[str, str]:
    if unknown := [name for name in given if not name.startswith(("AENV_", "AWS_"))]:
        raise ConfigError(f"{unknown[0]!r} is not one of the AENV_* or AWS_* variables")
    inherited = {name: value for name, value in os.environ.items() if name.startswith("AENV_")}
    settings = {name: str(value) for name, value in {**inherited, **given}.items()}
    if settings.get("AENV_DATABASE_URL"):
        settings.setdefault("AENV_API_KEY", f"e2b_{secrets.token_hex(24)}")
    if workers > 1 and not settings.get("AENV_DATABASE_URL"):
        raise ConfigError(f"{workers} workers need a database to share; set AENV_DATABASE_URL")
    if workers > 1 and not any(map(settings.get, _REPOSITORY)):
        raise ConfigError(
            f"{workers} workers need a repository to share; set AENV_SNAPSHOT_STORE, or a bucket"
        )
    return settings


def start(
    settings: Mapping[str, object] = {}, *, resource: str = "CPU", timeout: float = 1800
) -> Cluster:
    """Start a node on each worker that has `resource`, and a gateway if there is a database.

    `settings` are environment variables, which override this process's own AENV_*. In their values,
    `{worker}` stands for the worker's number.
    """
    if not ray.is_initialized():
        ray.init()
    workers = _workers(resource)
    shared = _settings(settings, len(workers))
    plan = [("serve", number) for number in range(len(workers))]
    if shared.get("AENV_DATABASE_URL"):
        plan.append(("gateway", 0))
    with contextlib.ExitStack() as undo:
        actors = []
        for verb, number in plan:
            own = {name: value.replace("{worker}", str(number)) for name, value in shared.items()}
            actors.append(_actor(verb, workers[number], own))
            # Its server then stops by itself, also one that is still starting.
            undo.callback(ray.kill, actors[-1])
        *_, environment = _results([actor.wait_until_ready.remote() for actor in actors], timeout)
        undo.pop_all()
    return Cluster(actors, {"E2B_API_KEY": shared.get("AENV_API_KEY", "")} | environment)
