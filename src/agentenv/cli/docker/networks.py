"""The routes for networks. Each is a group on the server, and a Compose project's share one."""

import hashlib
import re
import secrets

from agentenv.cli.docker.engine import Engine, Filters, handles, is_running, matches_any, says
from agentenv.cli.docker.http import DockerError, Request, field, refused
from agentenv.cli.docker.options import OWN_ADDRESS
from agentenv.cli.docker.state import NameTaken, timestamp
from agentenv.client import Json

_PROJECT = "com.docker.compose.project"
_DRIVERS = {"bridge": "bridge", "host": "host", "none": "null"}
_SUBNET = "10.254.2.0/24"
_NO_ADDRESSES = "addresses are given out by the server, so reach containers by name"


def _record(name: str, network_id: str, **fields: object) -> Json:
    usual = {"Created": timestamp(), "Driver": "bridge", "Internal": False, "Attachable": False}
    return {"Name": name, "Id": network_id, **usual, "Labels": {}, "Options": {}, **fields}


_BUILT_IN = [
    _record(name, hashlib.sha256(name.encode()).hexdigest(), Driver=driver, Group=None)
    for name, driver in _DRIVERS.items()
]


def _find(engine: Engine, typed: str) -> Json:
    name = "bridge" if typed in ("", "default") else typed
    found = [each for each in _BUILT_IN if name in (each["Name"], each["Id"], each["Id"][:12])]
    found = found or engine.store.search("network", name)
    if len(found) != 1:
        raise DockerError(404, f"network {typed} not found")
    return found[0]


def _endpoint(network: Json, given: Json) -> Json:
    if any(field(given, "IPAMConfig", dict).values()) or field(given, "MacAddress", str):
        raise refused("a fixed address", _NO_ADDRESSES)
    if field(given, "DriverOpts", dict):
        raise refused("a network driver's options", "leave them out")
    if field(given, "Links", list):
        raise refused("links", "give the other container a network alias")
    if network["Name"] == "host":
        raise refused("--network host", "publish the container's ports with -p")
    aliases = field(given, "Aliases", list, str)
    if aliases and not network["Group"]:
        raise DockerError(
            400, "network-scoped aliases are only supported for user-defined networks"
        )
    is_closed = network["Internal"] or network["Name"] == "none"
    place = {"NetworkID": network["Id"], "Aliases": aliases}
    return place | {"Group": network["Group"], "IsClosed": is_closed}


def endpoints(engine: Engine, given: Json) -> Json:
    """Return the networks that a new container is to be on, by name."""
    if field(given, "NetworkDisabled", bool):
        return {"none": _endpoint(_find(engine, "none"), {})}
    wanted = field(field(given, "NetworkingConfig", dict), "EndpointsConfig", dict)
    first = _find(engine, field(field(given, "HostConfig", dict), "NetworkMode", str))
    found = {} if wanted and first["Name"] == "bridge" else {first["Name"]: _endpoint(first, {})}
    for name in wanted:
        network = _find(engine, name)
        found[network["Name"]] = _endpoint(network, field(wanted, name, dict))
    return found


def group_of(ends: Json) -> str | None:
    """Return the group that a container on these networks is in."""
    groups: set[str] = {end["Group"] for end in ends.values()} - {None}
    if len(groups) > 1:
        way = f"give the networks the same label {_PROJECT}, as Compose does"
        raise refused("a container on networks of different projects", way)
    if "none" in ends and len(ends) > 1:
        raise DockerError(400, "a container on the network 'none' cannot be on another")
    return next(iter(groups), None)


def has_internet(container: Json) -> bool:
    """Tell whether one of a container's networks leads outside."""
    return not all(end["IsClosed"] for end in container["Networks"].values())


def place_of(container: Json) -> Json:
    """Return a container's place in its group as the server takes it, or None."""
    ends = [end for end in container["Networks"].values() if end["Group"]]
    if not ends:
        return None
    aliases = {alias for end in ends for alias in end["Aliases"]}
    return {
        "name": container["Group"],
        "member": container["Name"],
        "aliases": sorted(aliases | {container["Id"][:12], container["Config"]["Hostname"]}),
        "networks": [end["NetworkID"][:12] for end in ends],
    }


def address_of(engine: Engine, container: Json) -> str:
    """Ask for the address by which the others on its networks reach a container."""
    return engine.call(container, "GET")["group"]["address"] if container["Group"] else OWN_ADDRESS


def describe_endpoints(container: Json) -> Json:
    """Describe a container's place on each of its networks."""
    described = {}
    for name, end in container["Networks"].items():
        address = container["Address"] if end["Group"] else OWN_ADDRESS
        is_up = is_running(container) and name != "none"
        described[name] = {
            "NetworkID": end["NetworkID"],
            "Aliases": end["Aliases"] or None,
            "DriverOpts": None,
            "IPAddress": address if is_up else "",
            "IPPrefixLen": 24 if is_up else 0,
        }
    return described


def _running_on(engine: Engine, network: Json) -> list[Json]:
    return [
        each
        for each in filter(is_running, engine.containers())
        if network["Name"] in each["Networks"]
    ]


def _describe(network: Json, containers: list[Json]) -> Json:
    subnets = [{"Subnet": _SUBNET}] if network["Group"] else []
    return network | {
        "Scope": "local",
        "EnableIPv6": False,
        "IPAM": {"Driver": "default", "Options": None, "Config": subnets},
        "Containers": {
            each["Id"]: {"Name": each["Name"], "IPv4Address": f"{each['Address']}/24"}
            for each in containers
        },
    }


@handles("GET", "/networks/?")
def list_networks(engine: Engine, request: Request) -> Json:
    """List the networks."""
    filters = Filters(
        request,
        name=lambda each, patterns: matches_any(patterns, each["Name"]),
        id=lambda each, ids: each["Id"].startswith(tuple(ids)),
        driver=lambda each, drivers: each["Driver"] in drivers,
        scope=lambda _, scopes: "local" in scopes,
        type=lambda each, kinds: ("custom" if each["Group"] else "builtin") in kinds,
        dangling=lambda each, values: says(
            values, bool(each["Group"]) and not _running_on(engine, each)
        ),
    )
    everything = (*_BUILT_IN, *engine.store.all("network"))
    return [_describe(each, []) for each in everything if filters.allow(each, each["Labels"])]


@handles("GET", "/networks/{}")
def inspect(engine: Engine, _request: Request, name: str) -> Json:
    """Describe a network. "Group" is its name for `aenv group`."""
    network = _find(engine, name)
    return _describe(network, _running_on(engine, network))


@handles("POST", "/networks/create", 201)
def create(engine: Engine, request: Request) -> Json:
    """Create a network. Its group exists while a container is on it."""
    given, network_id = request.json(), secrets.token_hex(32)
    name, labels = field(given, "Name", str), field(given, "Labels", dict, str)
    if not name.strip():
        raise DockerError(400, "invalid name: a network needs one")
    if name in (*_DRIVERS, "default"):
        raise DockerError(403, f"operation is not permitted on predefined {name} network")
    if field(given, "Driver", str) not in ("", "bridge") or field(given, "Options", dict):
        raise refused("a network's driver or its options", "use a plain or an internal network")
    if field(given, "IPAM", dict).get("Config") or field(given, "EnableIPv6", bool):
        raise refused("a network's own subnet, or IPv6", _NO_ADDRESSES)
    flags = {key: field(given, key, bool) for key in ("Internal", "Attachable")}
    project = labels.get(_PROJECT)
    # The suffix keeps apart the networks of one key's several machines.
    stem = re.sub("[^A-Za-z0-9_]+", "-", project or name).strip("-")[:100] or "network"
    group = f"{stem}-{network_id[:6]}"
    try:
        with engine.store.transaction():
            for other in engine.store.all("network"):
                if project and other["Labels"].get(_PROJECT) == project:
                    group = other["Group"]
            engine.store.put(
                "network", _record(name, network_id, Labels=labels, Group=group, **flags)
            )
    except NameTaken:
        raise DockerError(409, f"network with name {name} already exists") from None
    engine.store.announce("network", "create", network_id, {"name": name, "type": "bridge"})
    return {"Id": network_id, "Warning": ""}


def _delete(engine: Engine, network: Json) -> None:
    engine.store.delete("network", network["Id"])
    attributes = {"name": network["Name"], "type": "bridge"}
    engine.store.announce("network", "destroy", network["Id"], attributes)


@handles("DELETE", "/networks/{}", 204)
def remove(engine: Engine, _request: Request, name: str) -> None:
    """Delete a network on which no container runs."""
    network = _find(engine, name)
    if not network["Group"]:
        raise DockerError(403, f"{name} is a pre-defined network and cannot be removed")
    if _running_on(engine, network):
        subject = f"network {network['Name']} id {network['Id']}"
        raise DockerError(403, f"error while removing network: {subject} has active endpoints")
    _delete(engine, network)


@handles("POST", "/networks/prune")
def prune(engine: Engine, request: Request) -> Json:
    """Delete the networks on which no container runs."""
    filters, deleted = Filters(request), []
    for network in engine.store.all("network"):
        if filters.allow(network, network["Labels"]) and not _running_on(engine, network):
            _delete(engine, network)
            deleted.append(network["Name"])
    return {"NetworksDeleted": deleted}


def _move(engine: Engine, container: Json, ends: Json) -> None:
    """Put a locked container on these networks, and on no others."""
    moved = container | {"Networks": ends, "Group": group_of(ends)}
    if moved["Group"]:
        engine.call(container, "PUT", "/group", place_of(moved))
    elif container["Group"]:
        engine.call(container, "DELETE", "/group")
    if has_internet(moved) != has_internet(container):
        engine.call(container, "PUT", "/network", {"allow_internet_access": has_internet(moved)})
    address = address_of(engine, moved)
    with engine.store.changing("container", container["Id"]) as current:
        current.update(Networks=ends, Group=moved["Group"], Address=address)


@handles("POST", "/networks/{}/connect")
def connect(engine: Engine, request: Request, name: str) -> None:
    """Put a container on a further network."""
    network, given = _find(engine, name), request.json()
    with engine.locked(engine.container(field(given, "Container", str))) as container:
        if network["Name"] in container["Networks"] and is_running(container):
            subject = f"endpoint with name {container['Name']}"
            raise DockerError(403, f"{subject} already exists in network {network['Name']}")
        end = _endpoint(network, field(given, "EndpointConfig", dict))
        _move(engine, container, container["Networks"] | {network["Name"]: end})


@handles("POST", "/networks/{}/disconnect")
def disconnect(engine: Engine, request: Request, name: str) -> None:
    """Take a container off a network."""
    network, given = _find(engine, name), request.json()
    with engine.locked(engine.container(field(given, "Container", str))) as container:
        ends = dict(container["Networks"])
        if not ends.pop(network["Name"], None):
            subject = f"container {container['Id']}"
            raise DockerError(500, f"{subject} is not connected to network {network['Name']}")
        _move(engine, container, ends)
