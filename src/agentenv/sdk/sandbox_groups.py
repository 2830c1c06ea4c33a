"""Groups of sandboxes that share a private network, and are saved and restored at one instant.

These functions take a group or its name. `connection` is as for `Sandbox.create`: `api_url`,
`api_key` and the like, which default to the `E2B_` variables.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentenv.client import Json, route
from agentenv.sdk.connection import AnySandbox, api_of


@dataclass(frozen=True)
class SandboxGroup:
    """A group's name, and the ID of each member by its name. `Sandbox.connect` takes those."""

    name: str
    members: dict[str, str]
    closed: bool


def _group_of(item: Json) -> SandboxGroup:
    members = {name: member["sandboxID"] for name, member in item["members"].items()}
    return SandboxGroup(item["name"], members, item["closed"])


def _name_of(group: SandboxGroup | str) -> str:
    return group if isinstance(group, str) else group.name


def _act(group: SandboxGroup | str, action: str, connection: Any, **body: object) -> Json:
    with api_of(None, **connection) as api:
        return api.act_on_group(_name_of(group), action, **body)


def create_group(
    name: str,
    templates: Mapping[str, str],
    *,
    closed: bool = False,
    timeout: int = 300,
    metadata: Mapping[str, str] | None = None,
    **connection: Any,
) -> SandboxGroup:
    """Start a member from each template, snapshot or image, by name: all of them or none."""
    with api_of(None, **connection) as api:
        return _group_of(api.create_group(name, templates, closed, timeout, dict(metadata or {})))


def join_group(
    sandbox: AnySandbox, group: SandboxGroup | str, member: str, aliases: Sequence[str] = ()
) -> None:
    """Add a sandbox to a group under a name. The first member makes the group."""
    body = {"name": _name_of(group), "member": member, "aliases": list(aliases)}
    with api_of(sandbox) as api:
        api.call("PUT", route("/sandboxes/{}/group", sandbox.sandbox_id), body)


def list_groups(**connection: Any) -> list[SandboxGroup]:
    """List this key's groups."""
    with api_of(None, **connection) as api:
        return list(map(_group_of, api.get("/groups")))


def close_group(group: SandboxGroup | str, **connection: Any) -> None:
    """Let a group's members reach nothing but each other from now on."""
    _act(group, "close", connection)


def pause_group(group: SandboxGroup | str, **connection: Any) -> None:
    """Pause all members at one instant."""
    _act(group, "pause", connection)


def resume_group(
    group: SandboxGroup | str, *, timeout: int = 300, **connection: Any
) -> SandboxGroup:
    """Resume the paused members, and give every member at least `timeout` seconds."""
    return _group_of(_act(group, "resume", connection, timeout=timeout))


def snapshot_group(
    group: SandboxGroup | str,
    name: str | None = None,
    *,
    share_volumes: bool = False,
    **connection: Any,
) -> str:
    """Snapshot all members at one instant, and return the snapshot's name."""
    taken = _act(group, "snapshots", connection, name=name, shareVolumes=share_volumes)
    return str(taken["snapshotID"])


def start_group(name: str, snapshot: str, *, timeout: int = 300, **connection: Any) -> SandboxGroup:
    """Start a new group from a group's snapshot."""
    with api_of(None, **connection) as api:
        return _group_of(api.start_group(name, snapshot, timeout))


def fork_group(
    group: SandboxGroup | str,
    count: int = 1,
    *,
    timeout: int = 300,
    share_volumes: bool = False,
    **connection: Any,
) -> list[SandboxGroup]:
    """Start `count` copies of a group as it is at one instant: all of them or none."""
    with api_of(None, **connection) as api:
        return list(map(_group_of, api.fork_group(_name_of(group), count, timeout, share_volumes)))


def rewind_group(
    group: SandboxGroup | str, snapshot: str, *, timeout: int | None = None, **connection: Any
) -> SandboxGroup:
    """Take a group back to a group's snapshot. A member that has ended gets a new ID."""
    return _group_of(_act(group, "rewind", connection, snapshotID=snapshot, timeout=timeout))


def kill_group(group: SandboxGroup | str, **connection: Any) -> None:
    """End every member."""
    with api_of(None, **connection) as api:
        api.kill_group(_name_of(group))
