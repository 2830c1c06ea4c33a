"""The routes that create, describe, start, stop and remove containers."""

import contextlib
import re
import secrets
import time

from agentenv.cli.docker import archives, images, lifecycle, networks, options, processes, volumes
from agentenv.cli.docker.engine import Engine, Filters, Removed, handles, is_running, matches_any
from agentenv.cli.docker.http import DockerError, Request, field
from agentenv.cli.docker.state import NEVER, NameTaken, timestamp, unix_time
from agentenv.client import Json

_NAME = re.compile("[a-zA-Z0-9][a-zA-Z0-9_.-]{0,127}")
_NEW_STATE = {
    "Status": "created",
    "OOMKilled": False,
    "Pid": 0,
    "ExitCode": 0,
    "Error": "",
    "StartedAt": NEVER,
    "FinishedAt": NEVER,
}
# These parts of a record's "State" are not in Docker's.
_OWN_STATE = {"Ports": {}, "RestartCount": 0, "WasStopped": False, "IsKept": False, "HasPaused": 0}
_OWN_TIMES = "UsedAt", "RenewedAt"


def _checked_name(name: str) -> str:
    if not _NAME.fullmatch(name.removeprefix("/")):
        allowed = "only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed, and at most 128"
        raise DockerError(400, f"Invalid container name ({name}), {allowed}")
    return name.removeprefix("/")


def _save_under_new_name(engine: Engine, container: Json) -> None:
    try:
        engine.store.put("container", container)
    except NameTaken:
        name = container["Name"]
        other = "".join(each["Id"] for each in engine.store.search("container", name))
        raise DockerError(
            409,
            f'Conflict. The container name "/{name}" is already in use by container "{other}".'
            " You have to remove (or rename) that container to be able to reuse that name.",
        ) from None


def _new_record(engine: Engine, request: Request, given: Json, image: Json) -> Json:
    container_id, host = secrets.token_hex(32), field(given, "HostConfig", dict)
    config = options.merged_config(given, image["config"])
    config["Hostname"] = config["Hostname"] or container_id[:12]
    if not options.command_line(config):
        raise DockerError(400, "no command specified")
    container = {
        "Id": container_id,
        "Name": _checked_name(request.text("name") or f"aenv_{container_id[:12]}"),
        "Created": timestamp(),
        "Lifetime": engine.lifetime,
        "Image": image["imageID"],
        "Config": config,
        "HostConfig": host,
        "Mounts": options.mounts(config, host),
        "State": _NEW_STATE | _OWN_STATE | dict.fromkeys(_OWN_TIMES, time.time()),
        "Networks": networks.endpoints(engine, given),
        # Its sandbox's ID, access token, group and address there. The ID is None until it is made.
        **dict.fromkeys(("Sandbox", "Token", "Group", "Address")),
    }
    return container | {"Group": networks.group_of(container["Networks"])}


def _make_sandbox(engine: Engine, container: Json, image: Json, undo: contextlib.ExitStack) -> None:
    config, host, setup = container["Config"], container["HostConfig"], options.setup(container)
    named = {number: mount for number, mount in enumerate(container["Mounts"]) if mount.get("Name")}
    for mount in named.values():
        volumes.ensure(engine, mount["Name"], {})
    body = {
        "templateID": image["reference"],
        "timeout": lifecycle.sandbox_timeout(container),
        "metadata": config["Labels"]
        | {"docker.id": container["Id"], "docker.name": container["Name"]},
        "envVars": options.variables(config["Env"]),
        **options.size(host, engine.cpus, engine.memory_mib),
        "allow_internet_access": networks.has_internet(container),
        "network": {"allowPublicTraffic": False},
        # Its main process goes on working while no request is open.
        "hibernateAfterSeconds": 0,
        "volumeMounts": [
            {"name": mount["Name"], "path": options.staging_path(number)}
            for number, mount in named.items()
        ],
        "group": networks.place_of(container),
    }
    sandbox = engine.client.call("POST", "/v2/sandboxes", body)
    undo.callback(engine.client.kill, sandbox["sandboxID"])
    container |= {"Sandbox": sandbox["sandboxID"], "Token": sandbox["envdAccessToken"]}
    for number, mount in named.items():
        if mount["Mode"] != "nocopy":
            # Containers that are created at once must not both fill a volume.
            with engine.store.locked("volumes"):
                staged = options.staging_path(number)
                archives.copy_if_empty(engine.guest(container), mount["Destination"], staged)
    processes.set_up(engine.guest(container), setup)
    container["Address"] = networks.address_of(engine, container)


@handles("POST", "/containers/create", 201)
def create(engine: Engine, request: Request) -> Json:
    """Create a container, whose sandbox then runs without its main process."""
    given = request.json()
    if not field(given, "Image", str):
        raise DockerError(400, "config cannot be empty in order to create a container")
    host = field(given, "HostConfig", dict)
    warnings = options.check_host_config(host)
    image = images.find(engine, given["Image"])
    images.require_platform(engine, request.text("platform"))
    if image["hasStartCommand"]:
        way = "build it with `docker build`, or with `aenv build --start-cmd ''`"
        raise DockerError(400, f"{given['Image']} is a template that starts by itself; {way}")
    container = _new_record(engine, request, given, image)
    warnings += options.published_ports(container["Config"], host)[1]
    with contextlib.ExitStack() as locks, contextlib.ExitStack() as undo:
        # A sweep removes any directory that has no sandbox, unless it is locked.
        with engine.store.locked("setup"):
            engine.store.directory_of(container["Id"]).mkdir()
            locks.enter_context(engine.store.locked(f"containers/{container['Id']}/lock"))
        _save_under_new_name(engine, container)
        undo.callback(engine.store.delete, "container", container["Id"])
        _make_sandbox(engine, container, image, undo)
        container["State"] |= dict.fromkeys(_OWN_TIMES, time.time())
        engine.store.put("container", container)
        undo.pop_all()
    engine.announce(container, "create")
    return {"Id": container["Id"], "Warnings": warnings}


def _ports(container: Json) -> Json:
    exposed = container["Config"]["ExposedPorts"] if is_running(container) else None
    return dict.fromkeys(exposed or ()) | container["State"]["Ports"]


@handles("GET", "/containers/{}/json")
def inspect(engine: Engine, _request: Request, name: str) -> Json:
    """Describe a container. "Sandbox" is its ID for `aenv`."""
    container = engine.container(name)
    config, state, status = container["Config"], container["State"], container["State"]["Status"]
    path, *arguments = options.command_line(config)
    flags = {"Paused": status == "paused", "Restarting": status == "restarting"}
    flags |= {"Running": is_running(container), "Dead": status == "dead"}
    usual = {
        "NetworkMode": "bridge",
        "Runtime": "aenv",
        "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
    }
    given = {key: value for key, value in container["HostConfig"].items() if value is not None}
    endpoints = networks.describe_endpoints(container)
    return {
        **{
            key: container[key] for key in ("Id", "Created", "Image", "Config", "Mounts", "Sandbox")
        },
        "Name": f"/{container['Name']}",
        "Path": path,
        "Args": arguments,
        "State": {key: state[key] for key in state.keys() - {*_OWN_STATE, *_OWN_TIMES}} | flags,
        "RestartCount": state["RestartCount"],
        "Driver": "aenv",
        "Platform": "linux",
        "ExecIDs": None,
        "HostConfig": usual | given | {"LogConfig": {"Type": "json-file", "Config": {}}},
        "NetworkSettings": {
            "Ports": _ports(container),
            "IPAddress": endpoints.get("bridge", {}).get("IPAddress", ""),
            "Networks": endpoints,
        },
    }


def _age(since: str) -> str:
    seconds = time.time() - unix_time(since)
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= 2 * length:
            return f"{int(seconds / length)} {unit}"
    return "1 second" if seconds >= 1 else "Less than a second"


def _status_text(state: Json) -> str:
    status, health = state["Status"], state.get("Health", {}).get("Status")
    if status in ("exited", "restarting"):
        return f"{status.title()} ({state['ExitCode']}) {_age(state['FinishedAt'])} ago"
    if status in ("created", "dead"):
        return str(status.title())
    note = (
        "Paused" if status == "paused" else "health: starting" if health == "starting" else health
    )
    return f"Up {_age(state['StartedAt'])}{f' ({note})' if note else ''}"


def _summary(container: Json) -> Json:
    config, ports = container["Config"], []
    for port, places in _ports(container).items():
        number, _, protocol = port.partition("/")
        private = {
            "PrivatePort": int(number) if number.isdecimal() else 0,
            "Type": protocol or "tcp",
        }
        ports += [
            private | {"IP": at["HostIp"], "PublicPort": int(at["HostPort"])} for at in places or ()
        ]
        ports += [] if places else [private]
    return {
        "Id": container["Id"],
        "Names": [f"/{container['Name']}"],
        "Image": config["Image"],
        "ImageID": container["Image"],
        "Command": " ".join(options.command_line(config)),
        "Created": int(unix_time(container["Created"])),
        "Ports": ports,
        "Labels": config["Labels"],
        "State": container["State"]["Status"],
        "Status": _status_text(container["State"]),
        "HostConfig": {"NetworkMode": container["HostConfig"].get("NetworkMode") or "bridge"},
        "NetworkSettings": {"Networks": networks.describe_endpoints(container)},
        "Mounts": container["Mounts"],
    }


@handles("GET", "/containers/json")
def list_containers(engine: Engine, request: Request) -> Json:
    """List the running containers, or all, newest first."""

    def is_of_image(container: Json, names: list[str]) -> bool:
        return any(images.find(engine, name)["imageID"] == container["Image"] for name in names)

    def is_on(container: Json, names: list[str]) -> bool:
        return any(
            {name, end["NetworkID"]} & set(names) for name, end in container["Networks"].items()
        )

    filters = Filters(
        request,
        id=lambda each, ids: each["Id"].startswith(tuple(ids)),
        name=lambda each, patterns: matches_any(patterns, each["Name"], f"/{each['Name']}"),
        status=lambda each, statuses: each["State"]["Status"] in statuses,
        exited=lambda each, codes: not is_running(each) and str(each["State"]["ExitCode"]) in codes,
        health=lambda each, kinds: each["State"].get("Health", {}).get("Status", "none") in kinds,
        before=lambda each, names: each["Created"] < engine.container(names[0])["Created"],
        since=lambda each, names: each["Created"] > engine.container(names[0])["Created"],
        volume=lambda each, names: any(mount.get("Name") in names for mount in each["Mounts"]),
        ancestor=is_of_image,
        network=is_on,
    )
    limit = int(request.number("limit"))
    shows_all = request.flag("all") or limit > 0 or "status" in filters.given
    found = [
        _summary(container)
        for container in engine.containers()
        if (shows_all or is_running(container))
        if filters.allow(container, container["Config"]["Labels"])
    ]
    return found[:limit] if limit > 0 else found


@handles("POST", "/containers/{}/start", 204)
def start(engine: Engine, request: Request, name: str) -> None:
    """Start a container's main process."""
    if not lifecycle.start(engine, engine.container(name)):
        request.respond(304)


def _stop(engine: Engine, request: Request, container: Json) -> None:
    seconds = request.number("t") if request.text("t") else None
    with engine.using(container):
        lifecycle.stop(engine, container, request.text("signal"), seconds)


@handles("POST", "/containers/{}/stop", 204)
def stop(engine: Engine, request: Request, name: str) -> None:
    """Ask a container's main process to end, and kill it if it does not."""
    container = engine.container(name)
    if is_running(container):
        _stop(engine, request, container)
    else:
        request.respond(304)


@handles("POST", "/containers/{}/restart", 204)
def restart(engine: Engine, request: Request, name: str) -> None:
    """Stop a container, and start it again."""
    container = engine.container(name)
    # Its end must not remove it this time.
    engine.change(container, IsKept=True)
    try:
        if is_running(container):
            _stop(engine, request, container)
        lifecycle.start(engine, container)
    finally:
        engine.change(container, "restart", IsKept=False)


@handles("POST", "/containers/{}/kill", 204)
def kill(engine: Engine, request: Request, name: str) -> None:
    """Send a container's main process a signal."""
    container, number = engine.container(name), options.signal_number(request.text("signal") or "9")
    if not is_running(container):
        raise DockerError(409, f"cannot kill container: {name}: {lifecycle.not_running(container)}")
    lifecycle.kill(engine, container, number)


@handles("POST", "/containers/{}/pause", 204)
def pause(engine: Engine, _request: Request, name: str) -> None:
    """Pause a container's sandbox."""
    with engine.locked(engine.container(name)) as container:
        if container["State"]["Status"] == "paused":
            raise DockerError(409, f"container {container['Id']} is already paused")
        if container["State"]["Status"] != "running":
            raise lifecycle.not_running(container)
        lifecycle.pause_sandbox(engine, container)
        engine.change(container, "pause", Status="paused")


@handles("POST", "/containers/{}/unpause", 204)
def unpause(engine: Engine, _request: Request, name: str) -> None:
    """Resume a container's sandbox."""
    with engine.locked(engine.container(name)) as container:
        if container["State"]["Status"] != "paused":
            raise DockerError(500, f"Container {container['Id']} is not paused")
        lifecycle.unpause(engine, container)


@handles("POST", "/containers/{}/rename", 204)
def rename(engine: Engine, request: Request, name: str) -> None:
    """Give a container another name, also on its networks."""
    new_name = _checked_name(request.text("name"))
    with engine.locked(engine.container(name)) as container:
        with engine.store.transaction():
            container = engine.store.get("container", container["Id"]) | {"Name": new_name}
            _save_under_new_name(engine, container)
        if container["Group"]:
            engine.call(container, "PUT", "/group", networks.place_of(container))
    engine.announce(container, "rename")


@handles("DELETE", "/containers/{}", 204)
def remove(engine: Engine, request: Request, name: str) -> None:
    """Delete a container and its sandbox."""
    lifecycle.remove(engine, engine.container(name), is_forced=request.flag("force"))


@handles("POST", "/containers/prune")
def prune(engine: Engine, request: Request) -> Json:
    """Delete the containers that are not running."""
    filters, deleted = Filters(request), []
    for container in engine.containers():
        if not is_running(container) and filters.allow(container, container["Config"]["Labels"]):
            with contextlib.suppress(Removed):
                lifecycle.remove(engine, container, is_forced=False)
                deleted.append(container["Id"])
    return {"ContainersDeleted": deleted, "SpaceReclaimed": 0}
