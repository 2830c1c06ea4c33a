"""Snapshots, their tree, and what differs between two."""

import collections
import contextlib
from collections.abc import Iterator

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, escaped, print_result, say, tables
from agentenv.client import Json, route
from agentenv.errors import NotFound

_COLUMNS: tables.Columns = {
    "SNAPSHOT ID": "snapshotID",
    "NAMES": lambda item: ",".join(item["names"]),
    "CREATED": tables.when("createdAt"),
    "EXPIRES": tables.when("expiresAt"),
}
_CHANGES: tables.Columns = {"CHANGE": "change", "TYPE": "type", "SIZE": "size", "PATH": "path"}


@click.group(cls=options.LazyGroup)
def snapshot() -> None:
    """Take, list and delete snapshots. `aenv start` starts from one."""


@snapshot.command()
@options.sandbox("running")
@click.option("--name", help="What to call it. Default: only an ID.")
def create(sandbox: str, name: str | None) -> None:
    """Save a sandbox as it is now. It runs on."""
    client = open_client()
    path = route("/sandboxes/{}/snapshots", lookup.sandbox_id(client, sandbox))
    print_result(f"Created snapshot {client.call('POST', path, {'name': name})['snapshotID']}")


@snapshot.command("list")
@click.option("--sandbox-id", help="Only those taken from this sandbox.")
@options.output
def list_snapshots(sandbox_id: str | None, output: str | None) -> None:
    """List snapshots."""
    client = open_client()
    if sandbox_id is not None:
        sandbox_id = lookup.sandbox_id(client, sandbox_id, or_ended=True)
    tables.show(list(client.paginate("/snapshots", sandboxID=sandbox_id)), _COLUMNS, output)


@snapshot.command()
@options.reference("snapshots", nargs=-1, required=True)
def delete(snapshots: tuple[str, ...]) -> None:
    """Delete snapshots. Sandboxes and snapshots that came from them stay."""
    client = open_client()
    for name in [lookup.reference(client, typed) for typed in snapshots]:
        client.call("DELETE", route("/templates/{}", name))
        print_result(f"Deleted snapshot {name}")


@snapshot.command()
@options.reference("root")
@click.option("--keep", multiple=True, help="A snapshot to spare, with its ancestors.")
@click.option("--dry-run", is_flag=True, help="Only say which would go.")
def prune(root: str, keep: tuple[str, ...], dry_run: bool) -> None:
    """Delete a snapshot and its descendants."""
    client = open_client()
    root, *kept = (lookup.reference(client, typed) for typed in (root, *keep))
    for name in client.prune(root, kept, dry_run=dry_run):
        print_result(f"{'Would delete' if dry_run else 'Deleted'} snapshot {name}")


def _draw_tree(snapshots: list[Json]) -> Iterator[str]:
    """Yield a tree's lines. An only child goes below its parent, so a long chain stays narrow."""
    known = {item["snapshotID"] for item in snapshots}
    children = collections.defaultdict(list)
    for item in snapshots:
        children[item["parentID"] if item["parentID"] in known else None].append(item)
    # Each snapshot, with the prefix of its own line and that of its descendants' lines.
    pending = [(root, "", "") for root in reversed(children[None])]
    while pending:
        item, lead, indent = pending.pop()
        names = [name for name in item["names"] if name != item["snapshotID"]]
        live = [f"<- {' '.join(item['sandboxes'])}"] if item["sandboxes"] else []
        words = item["snapshotID"], *names, str(tables.when("createdAt")(item)), *live
        is_root = item["parentID"] not in known
        yield f"{lead}{'◆' if is_root else '●'} {escaped('  '.join(words))}"
        if below := children[item["snapshotID"]]:
            pending.append((below[-1], indent, indent))
            pending += [(child, f"{indent}├─", f"{indent}│ ") for child in reversed(below[:-1])]


@click.command()
@options.reference("of", required=False, metavar="[SANDBOX|SNAPSHOT]")
@options.output
def tree(of: str | None, output: str | None) -> None:
    """Draw how snapshots descend from each other, and where live sandboxes are."""
    client = open_client()
    if of is not None:
        typed = of
        of = lookup.reference(client, typed)
        if of == typed and not client.find(route("/snapshots/{}", typed), (400, 404)):
            with contextlib.suppress(NotFound):
                of = lookup.sandbox_id(client, typed, or_ended=True)
    snapshots = client.tree(of)
    if tables.wants_json(output):
        tables.print_json(snapshots)
    elif snapshots:
        print("\n".join(_draw_tree(snapshots)))
    else:
        say("There are no snapshots.")


@click.command()
@options.reference("before")
@options.reference("after")
@click.argument("path", default="/")
@options.output
def diff(before: str, after: str, path: str, output: str | None) -> None:
    """List the files that differ between two snapshots."""
    client = open_client()
    old, new = lookup.reference(client, before), lookup.reference(client, after)
    with bar("Comparing"):
        changes = client.diff(old, new, path)
    tables.show(changes, _CHANGES, output)
