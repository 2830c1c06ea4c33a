"""The routes for named volumes, which are the server's volumes. Only their labels are kept here."""

import secrets

from agentenv.cli.docker.engine import Engine, Filters, handles, matches_any, says
from agentenv.cli.docker.http import DockerError, Request, field, refused
from agentenv.cli.docker.state import timestamp
from agentenv.client import ApiError, Json, route

_ANONYMOUS = "com.docker.volume.anonymous"


def _all(engine: Engine) -> dict[str, str]:
    """Return the ID of each of the server's volumes, by its name."""
    return {volume["name"]: volume["volumeID"] for volume in engine.client.get("/volumes")}


def _id_of(engine: Engine, name: str) -> str:
    if volume_id := _all(engine).get(name):
        return volume_id
    raise DockerError(404, f"get {name}: no such volume")


def _describe(engine: Engine, name: str, volume_id: str) -> Json:
    known = engine.store.get("volume", volume_id) or {"Labels": {}, "CreatedAt": timestamp(0)}
    described = {"Name": name, "Driver": "local", "Mountpoint": "", "Scope": "local", "Options": {}}
    return described | {key: known[key] for key in ("Labels", "CreatedAt")}


def _users(engine: Engine, name: str) -> list[str]:
    containers = engine.store.all("container")
    return [each["Id"] for each in containers if any(m.get("Name") == name for m in each["Mounts"])]


def ensure(engine: Engine, name: str, labels: dict[str, str]) -> str:
    """Return a volume's ID, and create it if there is none of that name."""
    try:
        volume_id: str = engine.client.call("POST", "/volumes", {"name": name})["volumeID"]
    except ApiError as error:
        if error.code != 409:
            raise
        return _id_of(engine, name)
    engine.store.put("volume", {"Id": volume_id, "Labels": labels, "CreatedAt": timestamp()})
    engine.store.announce("volume", "create", name, {"driver": "local"})
    return volume_id


@handles("POST", "/volumes/create", 201)
def create(engine: Engine, request: Request) -> Json:
    """Create a volume, unless it exists."""
    given = request.json()
    if field(given, "Driver", str) not in ("", "local") or field(given, "DriverOpts", dict):
        raise refused("a volume's driver or its options", "the server keeps every volume itself")
    name, labels = field(given, "Name", str), field(given, "Labels", dict, str)
    if not name:
        name, labels = secrets.token_hex(32), labels | {_ANONYMOUS: ""}
    return _describe(engine, name, ensure(engine, name, labels))


def _listed(engine: Engine, filters: Filters) -> list[Json]:
    described = (_describe(engine, *pair) for pair in sorted(_all(engine).items()))
    return [volume for volume in described if filters.allow(volume, volume["Labels"])]


@handles("GET", "/volumes")
def list_volumes(engine: Engine, request: Request) -> Json:
    """List the key's volumes."""
    filters = Filters(
        request,
        name=lambda volume, patterns: matches_any(patterns, volume["Name"]),
        driver=lambda _, drivers: "local" in drivers,
        dangling=lambda volume, values: says(values, not _users(engine, volume["Name"])),
    )
    return {"Volumes": _listed(engine, filters), "Warnings": None}


@handles("GET", "/volumes/{}")
def inspect(engine: Engine, _request: Request, name: str) -> Json:
    """Describe a volume."""
    return _describe(engine, name, _id_of(engine, name))


def _delete(engine: Engine, name: str) -> None:
    volume_id = _id_of(engine, name)
    if users := _users(engine, name):
        raise DockerError(409, f"remove {name}: volume is in use - [{', '.join(users)}]")
    engine.client.call("DELETE", route("/volumes/{}", volume_id))
    engine.store.delete("volume", volume_id)
    engine.store.announce("volume", "destroy", name, {"driver": "local"})


@handles("DELETE", "/volumes/{}", 204)
def remove(engine: Engine, request: Request, name: str) -> None:
    """Delete a volume that no container has."""
    if name in _all(engine) or not request.flag("force"):
        _delete(engine, name)


@handles("POST", "/volumes/prune")
def prune(engine: Engine, request: Request) -> Json:
    """Delete the unused volumes that were made here: those without a name, or all."""
    filters, ids, deleted = Filters(request, all=lambda _volume, _values: True), _all(engine), []
    takes_named = says(filters.given.get("all", ["false"]), True)
    for volume in _listed(engine, filters):
        name, is_wanted = volume["Name"], takes_named or _ANONYMOUS in volume["Labels"]
        if is_wanted and engine.store.get("volume", ids[name]) and not _users(engine, name):
            _delete(engine, name)
            deleted.append(name)
    return {"VolumesDeleted": deleted, "SpaceReclaimed": 0}
