"""Groups of sandboxes that share a private network, and are saved and restored at one instant."""

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, print_result, tables
from agentenv.client import Client, Json, route
from agentenv.errors import InvalidRequest

_COLUMNS: tables.Columns = {
    "GROUP": "name",
    "CLOSED": "closed",
    "MEMBERS": lambda item: tables.pairs(
        {name: member["sandboxID"] for name, member in item["members"].items()}
    ),
}

_name = click.argument("name", metavar="GROUP")
_share_volumes = click.option(
    "--share-volumes", is_flag=True, help="Allow volumes, which every copy then shares."
)


def _find(typed: str) -> tuple[Client, str]:
    """Return a client, and the group's name that `typed` is or begins."""
    client = open_client()
    names = [item["name"] for item in client.get("/groups") if item["name"].startswith(typed)]
    if typed not in names and len(names) > 1:
        raise InvalidRequest(f"several groups begin with {typed!r}: {', '.join(names[:5])}")
    return client, names[0] if len(names) == 1 else typed


def _act(typed: str, action: str, **body: object) -> tuple[str, Json]:
    client, name = _find(typed)
    return name, client.act_on_group(name, action, **body)


@click.group(cls=options.LazyGroup)
def group() -> None:
    """Give sandboxes a private network, and pause, snapshot, fork and rewind them together."""


@group.command()
@_name
@click.argument("members", metavar="MEMBER=TEMPLATE...", nargs=-1, required=True)
@click.option("--closed", is_flag=True, help="Let the members reach nothing but each other.")
@options.lifetime
@options.metadata("Put a label on each member.")
@options.output
def create(
    name: str,
    members: tuple[str, ...],
    closed: bool,
    timeout: int,
    metadata: dict[str, str],
    output: str | None,
) -> None:
    """Start a group, with a member from each template, snapshot or image.

    \b
    Example:
      aenv group create shop db=postgres:16 app=my-template
    """
    templates = dict(member.partition("=")[::2] for member in members)
    if not all(templates.values()) or len(templates) < len(members):
        raise click.UsageError("Write each member as NAME=TEMPLATE, with a name of its own.")
    with bar(f"Starting {name}"):
        made = open_client().create_group(name, templates, closed, timeout, metadata)
    tables.show([made], _COLUMNS, output)


@group.command()
@_name
@options.sandbox()
@click.argument("member")
def join(name: str, sandbox: str, member: str) -> None:
    """Add a sandbox to a group, where the others reach it as MEMBER."""
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, sandbox)
    client.call("PUT", route("/sandboxes/{}/group", sandbox_id), {"name": name, "member": member})
    print_result(f"{sandbox_id} is {member} in {name}")


@group.command("list")
@options.output
def list_groups(output: str | None) -> None:
    """List groups, with their members' IDs."""
    tables.show(open_client().get("/groups"), _COLUMNS, output)


@group.command()
@_name
def close(name: str) -> None:
    """Let a group's members reach nothing but each other from now on."""
    print_result(f"Closed {_act(name, 'close')[0]}")


@group.command()
@_name
def pause(name: str) -> None:
    """Pause all members at one instant."""
    print_result(f"Paused {_act(name, 'pause')[0]}")


@group.command()
@_name
@options.lifetime
def resume(name: str, timeout: int) -> None:
    """Resume the paused members, and let every member run for at least --timeout seconds."""
    print_result(f"Resumed {_act(name, 'resume', timeout=timeout)[0]}")


@group.command()
@_name
@click.option(
    "--name",
    "snapshot_name",
    help="Give the snapshot this name. Default: the group's name with a suffix.",
)
@_share_volumes
def snapshot(name: str, snapshot_name: str | None, share_volumes: bool) -> None:
    """Snapshot all members at one instant, and print the snapshot's name."""
    _, taken = _act(name, "snapshots", name=snapshot_name, shareVolumes=share_volumes)
    print_result(taken["snapshotID"])


@group.command()
@_name
@click.argument("snapshot")
@options.lifetime
@options.output
def start(name: str, snapshot: str, timeout: int, output: str | None) -> None:
    """Start a new group from a group's snapshot."""
    tables.show([open_client().start_group(name, snapshot, timeout)], _COLUMNS, output)


@group.command()
@_name
@click.option(
    "--count",
    "-n",
    type=options.POSITIVE,
    default=1,
    help="Start this many copies of the group. Default: 1.",
)
@options.lifetime
@_share_volumes
@options.output
def fork(name: str, count: int, timeout: int, share_volumes: bool, output: str | None) -> None:
    """Start copies of a group as it is at one instant: all of them or none.

    \b
    Example:
      aenv group fork shop --count 8
    """
    client, name = _find(name)
    with bar(f"Forking {name}"):
        copies = client.fork_group(name, count, timeout, share_volumes)
    tables.show(copies, _COLUMNS, output)


@group.command()
@_name
@click.argument("snapshot")
def rewind(name: str, snapshot: str) -> None:
    """Take a group back to a group's snapshot."""
    print_result(f"Rewound {_act(name, 'rewind', snapshotID=snapshot)[0]} to {snapshot}")


@group.command()
@click.argument("names", metavar="GROUP...", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete groups, with all of their members."""
    for client, name in list(map(_find, names)):
        client.kill_group(name)
        print_result(f"Deleted group {name}")
