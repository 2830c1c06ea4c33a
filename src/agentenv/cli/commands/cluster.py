"""The nodes of a cluster."""

import click

from agentenv.cli import options, tables
from agentenv.cli.client import Server, route
from agentenv.cli.groups import Commands
from agentenv.cli.terminal import escaped, say
from agentenv.errors import AenvError

_COLUMNS: tables.Columns = {
    "ID": "id",
    "HOST": "host",
    "STATUS": "status",
    "RUNNING": "sandboxCount",
    "PAUSED": "sandboxPausedCount",
    "URL": "url",
}


@click.group(cls=Commands)
def node() -> None:
    """List a cluster's nodes, or drain one. Needs the operator's key."""


@node.command("list")
@options.output
def list_nodes(output: str | None) -> None:
    """List the nodes."""
    tables.show(Server().call("GET", "/nodes"), _COLUMNS, output)


@node.command()
@click.argument("name", metavar="[NODE]", default="")
@click.option(
    "--grace",
    type=click.FloatRange(0, 3600),
    default=10,
    metavar="SECS",
    help="How long each sandbox's open requests may take to end. Default: 10.",
)
def drain(name: str, grace: float) -> int:
    """Move a node's sandboxes to the others, and send it no more until it is started again.

    NODE is its host's name, or a prefix of its ID. It can be left out if there is only one, as when
    the client is pointed at the node itself.
    """
    server = Server()
    everyone = server.call("GET", "/nodes")
    found = [
        each for each in everyone if each.get("host") == name or each["id"].startswith(name[:12])
    ]
    if len(found) != 1:
        raise AenvError(f"{len(found)} nodes match {name!r}; give an ID from `aenv node ls`")
    result = server.call("POST", route("/nodes/{}/drain", found[0]["id"]), {"graceSeconds": grace})
    for each in result["moved"]:
        print(escaped(each["sandboxID"]), escaped(each["nodeID"]))
    for each in result["stuck"]:
        say(escaped(f"sandbox {each['sandboxID']} still runs there: {each['message']}"))
    return int(bool(result["stuck"]))
