"""Snapshots, their tree, and what differs between two."""

import collections
import contextlib
from collections.abc import Iterator

import click

from agentenv.cli import lookup, options, tables
from agentenv.cli.bars import bar
from agentenv.cli.client import Json, Server, route
from agentenv.cli.groups import Commands
from agentenv.cli.terminal import escaped, say, tell
from agentenv.errors import NotFound

_COLUMNS: tables.Columns = {
    "SNAPSHOT ID": "snapshotID",
    "NAMES": lambda each: ",".join(each["names"]),
    "CREATED": tables.when("createdAt"),
    "EXPIRES": tables.when("expiresAt"),
}
_CHANGES: tables.Columns = {"CHANGE": "change", "TYPE": "type", "SIZE": "size", "PATH": "path"}


@click.group(cls=Commands)
def snapshot() -> None:
    """Take, list and delete snapshots. `aenv start` starts from one."""


@snapshot.command()
@options.sandbox("running")
@click.option("--name", help="What to call it. Default: only an ID.")
def create(sandbox: str, name: str | None) -> None:
    """Save a sandbox as it is now. It runs on."""
    server = Server()
    path = route("/sandboxes/{}/snapshots", lookup.sandbox_id(server, sandbox))
    tell(f"Created snapshot {server.call('POST', path, {'name': name})['snapshotID']}")


@snapshot.command("list")
@click.option("--sandbox-id", help="Only those taken from this sandbox.")
@options.output
def list_snapshots(sandbox_id: str | None, output: str | None) -> None:
    """List snapshots."""
    server = Server()
    if sandbox_id is not None:
        sandbox_id = lookup.sandbox_id(server, sandbox_id, or_ended=True)
    tables.show(list(server.listed("/snapshots", sandboxID=sandbox_id)), _COLUMNS, output)


@snapshot.command()
@options.reference("snapshots", nargs=-1, required=True)
def delete(snapshots: tuple[str, ...]) -> None:
    """Delete snapshots. Sandboxes and snapshots that came from them stay."""
    server = Server()
    for each in [lookup.reference(server, typed) for typed in snapshots]:
        server.call("DELETE", route("/templates/{}", each))
        tell(f"Deleted snapshot {each}")


@snapshot.command()
@options.reference("root")
@click.option("--keep", multiple=True, help="A snapshot to spare, with its ancestors.")
@click.option("--dry-run", is_flag=True, help="Only say which would go.")
def prune(root: str, keep: tuple[str, ...], dry_run: bool) -> None:
    """Delete a snapshot and its descendants."""
    server = Server()
    root, *kept = (lookup.reference(server, each) for each in (root, *keep))
    body = {"snapshotID": root, "keep": kept, "dryRun": dry_run}
    for each in server.call("POST", "/snapshot-tree/prune", body)["deleted"]:
        tell(f"{'Would delete' if dry_run else 'Deleted'} snapshot {each}")


def drawn(snapshots: list[Json]) -> Iterator[str]:
    """An only child goes under its parent and not to its right, so a long line stays narrow."""
    known, children = {each["snapshotID"] for each in snapshots}, collections.defaultdict(list)
    for each in snapshots:
        children[each["parentID"] if each["parentID"] in known else None].append(each)
    # Each with what begins its own line, and what begins those of its descendants.
    pending = [(root, "", "") for root in reversed(children[None])]
    while pending:
        each, lead, indent = pending.pop()
        names = [name for name in each["names"] if name != each["snapshotID"]]
        live = [f"<- {' '.join(each['sandboxes'])}"] if each["sandboxes"] else []
        words = each["snapshotID"], *names, str(tables.when("createdAt")(each)), *live
        is_root = each["parentID"] not in known
        yield f"{lead}{'◆' if is_root else '●'} {escaped('  '.join(words))}"
        if below := children[each["snapshotID"]]:
            pending.append((below[-1], indent, indent))
            pending += [(child, f"{indent}├─", f"{indent}│ ") for child in reversed(below[:-1])]


@click.command()
@options.reference("of", required=False, metavar="[SANDBOX|SNAPSHOT]")
@options.output
def tree(of: str | None, output: str | None) -> None:
    """Draw how snapshots descend from each other, and where live sandboxes are."""
    server = Server()
    if of is not None:
        typed, of = of, lookup.reference(server, of)
        if of == typed and not server.find(route("/snapshots/{}", typed), 400):
            with contextlib.suppress(NotFound):
                of = lookup.sandbox_id(server, typed, or_ended=True)
    snapshots = server.get(route("/snapshot-tree", of=of))
    if tables.wants_json(output):
        return tables.print_json(snapshots)
    return print("\n".join(drawn(snapshots))) if snapshots else say("There are no snapshots.")


@click.command()
@options.reference("before")
@options.reference("after")
@click.argument("path", default="/")
@options.output
def diff(before: str, after: str, path: str, output: str | None) -> None:
    """List the files that differ between two snapshots."""
    server = Server()
    ends = {"from": lookup.reference(server, before), "to": lookup.reference(server, after)}
    with bar("Comparing"):
        changes = server.get(route("/snapshot-diff", **ends, path=path))
    tables.show(changes, _CHANGES, output)
