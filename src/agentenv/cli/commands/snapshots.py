"""Snapshots, their tree, and what differs between two."""

import collections
import sys
from collections.abc import Iterator

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, escaped, print_result, print_text, say, tables
from agentenv.client import Json, route

_COLUMNS: tables.Columns = {
    "SNAPSHOT ID": "snapshotID",
    "NAMES": lambda item: ",".join(item["names"]),
    "CREATED": tables.when("createdAt"),
    "EXPIRES": tables.when("expiresAt"),
    "METADATA": lambda item: tables.pairs(item["metadata"]),
}
_CHANGES: tables.Columns = {"CHANGE": "change", "TYPE": "type", "SIZE": "size", "PATH": "path"}


@click.group(cls=options.LazyGroup)
def snapshot() -> None:
    """Take, list and delete snapshots. `aenv start` starts from one."""


@snapshot.command()
@options.sandbox()
@click.option("--name", help="Give the snapshot this name. By default it has only an ID.")
@options.metadata("Add a label to those that the snapshot takes from the sandbox.")
@options.expiry
def create(
    sandbox: str, name: str | None, metadata: dict[str, str], expires_in: int | None
) -> None:
    """Save a sandbox as it is now. The sandbox keeps running.

    \b
    Example:
      aenv snapshot create 3f2a --name before-tests --expires-in 12h
    """
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, sandbox)
    taken = client.snapshot(sandbox_id, name=name, metadata=metadata, expiresInSeconds=expires_in)
    print_result(f"Created snapshot {taken['snapshotID']}")


@snapshot.command("list")
@click.option("--sandbox-id", help="List only the snapshots of this sandbox.")
@options.selection
@options.output
def list_snapshots(sandbox_id: str | None, metadata: dict[str, str], output: str | None) -> None:
    """List snapshots."""
    client = open_client()
    if sandbox_id is not None:
        sandbox_id = lookup.sandbox_id(client, sandbox_id, or_ended=True)
    tables.show(client.labelled("/snapshots", metadata, sandboxID=sandbox_id), _COLUMNS, output)


@snapshot.command()
@options.reference("snapshot")
@options.metadata("Add this label, or change its value.")
def label(snapshot: str, metadata: dict[str, str]) -> None:
    """Add labels to a snapshot, such as its score.

    \b
    Example:
      aenv snapshot label before-tests -m score=0.8
    """
    if not metadata:
        raise click.UsageError("Give a label with --metadata.")
    client = open_client()
    name = lookup.reference(client, snapshot)
    client.label(name, metadata)
    print_result(f"Labelled snapshot {name}")


@snapshot.command()
@options.reference("snapshots", nargs=-1)
@options.selection
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
def delete(snapshots: tuple[str, ...], metadata: dict[str, str], dry_run: bool) -> None:
    """Delete snapshots, by name or by label. Sandboxes and snapshots made from them stay."""
    if bool(snapshots) == bool(metadata):
        raise click.UsageError("Give either names or --metadata.")
    client = open_client()
    found = [lookup.reference(client, typed) for typed in snapshots] or [
        item["snapshotID"] for item in client.labelled("/snapshots", metadata)
    ]
    if not found:
        say("No snapshot matches.")
    for name in found:
        if not dry_run:
            client.call("DELETE", route("/templates/{}", name))
        print_result(f"{'Would delete' if dry_run else 'Deleted'} snapshot {name}")


@snapshot.command()
@options.reference("root")
@click.option(
    "--keep",
    multiple=True,
    help="Keep this snapshot and its ancestors. You can repeat this option.",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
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
@options.selection
def tree(of: str | None, output: str | None, metadata: dict[str, str]) -> None:
    """Draw how snapshots descend from each other, and where live sandboxes are."""
    client = open_client()
    related = client.tree(None if of is None else lookup.subject(client, of, or_ended=True)[0])
    snapshots = [item for item in related if metadata.items() <= item["metadata"].items()]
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
@click.option("--patch", is_flag=True, help="Print a patch for `git apply`.")
def diff(before: str, after: str, path: str, output: str | None, patch: bool) -> None:
    """List the files that differ between two snapshots or sandboxes.

    A patch's paths are relative to the git repository around PATH, or else to PATH.

    \b
    Example:
      aenv diff before-tests 3f2a /app --patch
    """
    options.exclusive(patch=patch, output=output)
    client = open_client()
    old, new = (lookup.subject(client, typed)[0] for typed in (before, after))
    with bar("Comparing"):
        found = client.patch(old, new, path) if patch else client.diff(old, new, path)
    if patch:
        print_text(found["patch"], sys.stdout)
    else:
        tables.show(found, _CHANGES, output)


@click.command()
@options.reference("subject", metavar="SANDBOX|SNAPSHOT")
@click.argument("time", metavar="TIME|never")
def expire(subject: str, time: str) -> None:
    """Have a snapshot deleted after TIME, or a sandbox once it is paused for that long.

    Write TIME as in 90s, 30m, 12h or 7d.

    \b
    Example:
      aenv expire before-tests 7d
    """
    seconds = None if time == "never" else options.Duration().convert(time, None, None)
    client = open_client()
    name, is_sandbox = lookup.subject(client, subject)
    client.expire(name, seconds, is_sandbox=is_sandbox)
    when = "never" if seconds is None else f"after {time}{' of a pause' if is_sandbox else ''}"
    print_result(f"{'Sandbox' if is_sandbox else 'Snapshot'} {name} expires {when}")
