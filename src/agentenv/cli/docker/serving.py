"""Serves the API on a Unix socket, and has the routes that are about the engine as a whole."""

import contextlib
import hashlib
import json
import logging
import os
import resource
import socket
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

# Importing a module adds its routes.
from agentenv.cli.docker import builds, containers, http, images, streams  # noqa: F401
from agentenv.cli.docker.engine import ROUTES, Engine, Filters, handles, in_background
from agentenv.cli.docker.http import API_VERSION, ClientGone, DockerError, Request, refused
from agentenv.cli.docker.state import POLL_SECONDS
from agentenv.cli.docker.sweeping import sweep
from agentenv.client import Credentials, Json
from agentenv.errors import ConfigError

log = logging.getLogger(__name__)

# The release of Docker whose API this is. Clients compare it with the oldest that they support.
_VERSION = "25.0.0"
_SWEEP_SECONDS = 1
_BACKLOG = 4096
_MAX_OPEN_FILES = 65536
_SWARM = "/swarm", "/services", "/nodes", "/tasks", "/secrets", "/configs"
# By the last word of a route's path.
_UNSUPPORTED = {
    **dict.fromkeys(("session", "grpc"), builds.NO_BUILDKIT),
    "top": ("docker top", "run `ps` with `docker exec`, or use `aenv top`"),
    "stats": ("docker stats", "use `aenv top`"),
    "changes": ("docker diff", "use `aenv diff`"),
    "update": ("docker update", "a VM keeps its size, so create the container again"),
    "export": ("docker export", "use `docker cp CONTAINER:/ -`, or `aenv export`"),
    "get": ("docker save", "use `aenv export --output`"),
    "push": ("docker push", "use `aenv export --to`"),
    "history": ("docker history", "an image here is one disk"),
    "df": ("docker system df", "use `aenv df`"),
    "auth": ("docker login", "write the login into Docker's config.json, or use its helper"),
}


def state_directory(credentials: Credentials) -> Path:
    """Return where this user keeps this machine's containers, for one server and one key."""
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    # Several machines may share a home, and each publishes ports of its own.
    identity = json.dumps([socket.gethostname(), credentials.url, credentials.key])
    return Path(home, "aenv", "docker", hashlib.sha256(identity.encode()).hexdigest()[:12])


@handles("HEAD", "/_ping")
@handles("GET", "/_ping")
def ping(_engine: Engine, request: Request) -> None:
    """Say that the engine is there, and has the classic builder."""
    headers = {"Builder-Version": "1", "Docker-Experimental": "false", "Swarm": "inactive"}
    request.respond(200, b"OK", headers | {"Content-Type": "text/plain; charset=utf-8"})


@handles("GET", "/version")
def version(engine: Engine, _request: Request) -> Json:
    """Give the versions, and the guests' platform."""
    facts = {"ApiVersion": API_VERSION, "MinAPIVersion": "1.24", "Os": "linux"}
    facts |= {"Arch": images.architecture(engine), "GoVersion": "", "KernelVersion": ""}
    component = {"Name": "Engine", "Version": _VERSION, "Details": facts}
    return facts | {
        "Version": _VERSION,
        "Platform": {"Name": "AgentENV"},
        "Components": [component],
    }


@handles("GET", "/info")
def info(engine: Engine, _request: Request) -> Json:
    """Describe the engine. Its CPUs and memory are those of a container that names no size."""
    statuses = [container["State"]["Status"] for container in engine.containers()]
    running, paused = statuses.count("running"), statuses.count("paused")
    architecture = images.architecture(engine)
    return {
        "ID": engine.store.directory.name,
        "Name": engine.client.url.netloc,
        "Containers": len(statuses),
        "ContainersRunning": running,
        "ContainersPaused": paused,
        "ContainersStopped": len(statuses) - running - paused,
        "Images": len({image["ImageID"] for image in engine.store.all("image")}),
        "Driver": "aenv",
        "LoggingDriver": "json-file",
        "CgroupVersion": "2",
        **dict.fromkeys(("MemoryLimit", "CpuCfsPeriod", "CpuCfsQuota", "PidsLimit"), True),
        "OperatingSystem": "AgentENV",
        "OSType": "linux",
        "Architecture": {"amd64": "x86_64", "arm64": "aarch64"}[architecture],
        "NCPU": engine.cpus or engine.client.get("/default-templates")[0]["cpuCount"],
        "MemTotal": engine.memory_mib << 20,
        "IndexServerAddress": "https://index.docker.io/v1/",
        "ServerVersion": _VERSION,
        "Swarm": {"LocalNodeState": "inactive"},
        "Debug": False,
        "ExperimentalBuild": False,
        "SecurityOptions": [],
        "Warnings": None,
    }


@handles("GET", "/events")
def events(engine: Engine, request: Request) -> None:
    """Stream what happens to containers, images, networks and volumes."""

    def is_about(event: Json, names: list[str]) -> bool:
        actor = event["Actor"]
        return actor["ID"].startswith(tuple(names)) or actor["Attributes"].get("name") in names

    filters = Filters(
        request,
        type=lambda event, kinds: event["Type"] in kinds,
        event=lambda event, actions: event["Action"].partition(":")[0] in actions,
        **dict.fromkeys(("container", "network", "volume", "image"), is_about),
    )
    since, until = request.number("since"), request.number("until", float("inf"))
    after = 0 if since else engine.store.last_event()
    with request.streaming("application/json") as write:
        while True:
            is_last = time.time() > until
            for number, event in engine.store.events(after):
                after, is_in_time = number, since <= event["timeNano"] / 10**9 <= until
                if is_in_time and filters.allow(event, event["Actor"]["Attributes"]):
                    write(json.dumps(event).encode() + b"\n")
            if is_last:
                return
            if request.is_gone:
                raise ClientGone
            time.sleep(POLL_SECONDS)


def _dispatch(engine: Engine, request: Request) -> None:
    log.debug("%s %r %r", request.method, request.path, request.query)
    for method, pattern, status, handler in ROUTES:
        if found := method == request.method and pattern.fullmatch(request.path):
            answer = handler(engine, request, *found.groups())
            if not request.has_answered:
                request.respond(status, answer)
            return
    if known := _UNSUPPORTED.get(request.path.rpartition("/")[2]):
        raise DockerError(501, str(refused(*known)))
    if request.path.startswith(_SWARM):
        raise DockerError(503, "This node is not part of a swarm, and aenv docker can join none")
    raise DockerError(404, "page not found")


def _bind(path: Path) -> socket.socket:
    """Listen on a socket that only this user can open. One that nobody serves is replaced."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.exists() and stat.S_ISSOCK(path.lstat().st_mode):
            with socket.socket(socket.AF_UNIX) as probe:
                if not probe.connect_ex(str(path)):
                    raise ConfigError(
                        f"{path} is being served already; use it, or another --socket"
                    )
            path.unlink()
        usual = os.umask(0o177)
        try:
            listener.bind(str(path))
        finally:
            os.umask(usual)
    except OSError as error:
        raise ConfigError(f"cannot listen on {path}: {error.strerror or error}") from None
    listener.listen(_BACKLOG)
    return listener


def _accept(engine: Engine, listener: socket.socket) -> None:
    while listener.fileno() >= 0:
        try:
            connection = listener.accept()[0]
        except OSError as error:
            log.debug("cannot accept a connection: %s", error)
            time.sleep(POLL_SECONDS)
            continue
        in_background(http.serve, connection, lambda each: _dispatch(engine, each))


def _keep_sweeping(engine: Engine, has_stopped: threading.Event) -> None:
    while not has_stopped.wait(_SWEEP_SECONDS):
        try:
            sweep(engine)
        except Exception:
            log.exception("looking after the containers failed")


@contextlib.contextmanager
def serving(engine: Engine, path: Path) -> Iterator[None]:
    """Serve during the body. Containers go on running afterwards."""
    # Each running container takes a few descriptors.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        most = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    # A wrong URL or key is reported now, and not by the first client.
    images.architecture(engine)
    has_stopped = threading.Event()
    with _bind(path) as listener:
        try:
            sweep(engine)
            in_background(_accept, engine, listener)
            in_background(_keep_sweeping, engine, has_stopped)
            yield
        finally:
            has_stopped.set()
            path.unlink(missing_ok=True)
            sweep(engine, is_last=True)
