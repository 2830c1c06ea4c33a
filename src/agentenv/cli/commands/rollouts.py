"""What follows the fork: grading a rollout, reading its transcript, and checkpointing its run."""

import json
import posixpath
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import click

from agentenv.cli import lookup, options
from agentenv.cli.commands.shells import own_exit_statuses, report_result
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, escaped, print_result, print_text, say, tables, warn
from agentenv.client import Json, route
from agentenv.errors import InvalidRequest, NotFound

_MAX_IGNORED_SHOWN = 20
_CHECKPOINTS: tables.Columns = {
    "NAME": "name",
    "CREATED": tables.when("createdAt"),
    "SANDBOXES": lambda item: len(item["sandboxes"]),
    "METADATA": lambda item: tables.pairs(item["metadata"]),
}
_RESTORED: tables.Columns = {
    "SANDBOX ID": "sandboxID",
    "REPLACES": "replaces",
    "STATE": "state",
    "METADATA": lambda item: tables.pairs(item["metadata"]),
}
# How each kind of step reads, apart from commands and grades.
_STEPS = {
    "created": "created from {snapshotID}",
    "forked": "{sandboxID} forked from {parentID}",
    "restored": "{sandboxID} restored from the checkpoint {checkpoint}",
    "rewound": "rewound to {snapshotID}",
    "snapshot": "snapshot {snapshotID} taken",
    "ended": "ended: {message} [reason: {reason}, fault: {fault}]",
    "write": "wrote {path} ({size} bytes)",
    "remove": "removed {path}",
    "move": "moved {path} to {destination}",
    "connection": "connection {outcome}: {destination} ({count} times)",
    "gap": "[earlier steps of {sandboxID} are not kept]",
}


def _read_files(given: tuple[str, ...]) -> dict[str, bytes]:
    """Read each LOCAL:REMOTE, where LOCAL is a file or a directory."""
    contents = {}
    for pair in given:
        local, _, remote = pair.rpartition(":")
        if not local or not remote:
            raise InvalidRequest(f"write --file LOCAL:REMOTE, not {pair!r}")
        top = Path(local).expanduser()
        if not top.is_dir():
            contents[remote + top.name if remote.endswith("/") else remote] = top.read_bytes()
        for path in sorted(top.rglob("*")):
            if path.is_file():
                contents[posixpath.join(remote, path.relative_to(top).as_posix())] = (
                    path.read_bytes()
                )
    return contents


@click.command(cls=options.PassthroughCommand)
@options.sandbox()
@click.argument("command", nargs=-1, required=True)
@click.option(
    "--start",
    required=True,
    help="Grade in a copy of this snapshot or template, which the rollout started from.",
)
@click.option(
    "--include",
    "-i",
    multiple=True,
    required=True,
    metavar="PATTERN",
    help="Carry over the changes that match, as in src or '!**/conftest.py'."
    " You can repeat this option.",
)
@click.option(
    "--file",
    "-f",
    "files",
    multiple=True,
    metavar="LOCAL:REMOTE",
    help="Add a local file or directory, such as hidden tests. You can repeat this option.",
)
@click.option(
    "--timeout",
    type=options.POSITIVE,
    default=60,
    metavar="SECS",
    help="Kill the command after this many seconds. Default: 60.",
)
@click.option("--user", "-u", help="Run the command as this user.")
@click.option(
    "--cwd", "-w", help="Run the command in this directory. Relative paths and patterns start here."
)
@options.variables("--env", "-e", help="Set a variable for the command.")
@click.option(
    "--output", "-o", type=click.Choice(["json"]), help="Print the result as JSON, with its patch."
)
def grade(
    sandbox: str,
    command: tuple[str, ...],
    start: str,
    include: tuple[str, ...],
    files: tuple[str, ...],
    timeout: int,
    user: str | None,
    cwd: str | None,
    env: dict[str, str],
    output: str | None,
) -> int:
    """Run a command in a clean sandbox that has only some of a rollout's changes.

    It exits with the command's status: 124 if that timed out, and 125 if it could not be run.

    \b
    Example:
      aenv grade 3f2a --start my-template --cwd /app -i src -f ./tests:tests -- pytest -q
    """
    with own_exit_statuses():
        client = open_client()
        sandbox_id = lookup.sandbox_id(client, sandbox, or_ended=True)
        fields = {
            "start": lookup.reference(client, start),
            "user": user,
            "cwd": cwd,
            "envVars": env,
        }
        with bar("Grading"):
            found = client.grade(
                sandbox_id, command, timeout, _read_files(files), include=include, **fields
            )
    if output:
        tables.print_json(found)
        return int(found["exitCode"])
    print_text(found["stdout"], sys.stdout)
    print_text(found["stderr"], sys.stderr)
    for path in found["ignored"][:_MAX_IGNORED_SHOWN]:
        warn(f"ignored: {path}")
    if len(found["ignored"]) > _MAX_IGNORED_SHOWN:
        warn(f"{len(found['ignored'])} paths are ignored in all; `-o json` lists them")
    return report_result(found, timeout)


def _lines_of(step: Json) -> Iterator[str]:
    if step["kind"] == "graded":
        yield f"graded: exit {step['exitCode']} {step.get('message') or 'in ' + step['graderID']}"
    elif step["kind"] != "command":
        yield _STEPS.get(step["kind"], step["kind"]).format_map(step)
    else:
        words = step["command"]
        is_script = words[:-1] in (["/bin/bash", "-l", "-c"], ["/bin/bash", "-c"])
        first, *rest = (words[-1] if is_script else shlex.join(words)).split("\n")
        yield f"{'#' if step['user'] == 'root' else '$'} {first}"
        yield from (f"> {line}" for line in rest)
        for stream, mark in (("stdout", "|"), ("stderr", "!")):
            yield from (
                f"  {mark} {line}" for line in step.get(stream, "").expandtabs().splitlines()
            )
        if step["endedAt"]:
            took = datetime.fromisoformat(step["endedAt"]) - datetime.fromisoformat(step["time"])
            ending = f"exit {step['exitCode']}" if step["status"] == "exited" else step["status"]
            yield f"  {ending.replace('_', ' ')} after {took.total_seconds():.1f} s"


@click.command()
@options.sandbox(metavar="SANDBOX|SNAPSHOT")
@click.option("--branch", is_flag=True, help="Leave out what a rewind has undone.")
@click.option(
    "--output",
    "-o",
    type=click.Choice(["table", "json"]),
    help="Choose the format. With json, the default in a pipe, each line is one object.",
)
def transcript(sandbox: str, branch: bool, output: str | None) -> None:
    """Print what a sandbox has done, even after it has ended, or the steps behind a snapshot.

    \b
    Example:
      aenv transcript 3f2a
    """
    client = open_client()
    subject, is_sandbox = lookup.subject(client, sandbox, or_ended=True)
    if is_sandbox:
        steps = client.transcript(subject, branch=branch)
    else:
        found = client.find(route("/snapshots/{}", subject), (400, 404))
        if not found or not found["sandboxID"]:
            raise NotFound(f"there is no sandbox, and no snapshot of one, called {sandbox!r}")
        steps = client.transcript(found["sandboxID"], branch=True, until=found["createdAt"])
    for step in steps:
        if tables.wants_json(output):
            print(json.dumps(step))
            continue
        stamp = str(tables.when("time")(step))
        for line in _lines_of(step):
            print(stamp, escaped(line))
            stamp = " " * len(stamp)


@click.group(cls=options.LazyGroup)
def checkpoint() -> None:
    """Save and restore all the sandboxes of a run together."""


@checkpoint.command()
@click.argument("name")
@options.metadata("Save the sandboxes that have this label.")
def create(name: str, metadata: dict[str, str]) -> None:
    """Take a durable snapshot of every sandbox with the given labels: all of them or none.

    \b
    Example:
      aenv checkpoint create step-100 -m run=42
    """
    if not metadata:
        raise click.UsageError("Say which sandboxes with --metadata.")
    with bar("Checkpointing"):
        taken = open_client().checkpoint(name, metadata)
    print_result(f"Created checkpoint {name} of {len(taken['sandboxes'])} sandboxes")


@checkpoint.command("list")
@options.selection
@options.output
def list_checkpoints(metadata: dict[str, str], output: str | None) -> None:
    """List checkpoints, oldest first."""
    tables.show(open_client().labelled("/run-checkpoints", metadata), _CHECKPOINTS, output)


@checkpoint.command()
@click.argument("name")
@click.option(
    "--timeout",
    type=options.POSITIVE,
    metavar="SECS",
    help="Let each restored sandbox run for this many seconds.",
)
@options.output
def restore(name: str, timeout: int | None, output: str | None) -> None:
    """End the run's sandboxes, and start new ones from a checkpoint: all of them or none."""
    with bar("Restoring"):
        restored = open_client().restore(name, timeout)
    tables.show(restored, _RESTORED, output)


@checkpoint.command()
@click.argument("names", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete checkpoints. Sandboxes that were restored from them stay."""
    client = open_client()
    for name in names:
        client.call("DELETE", route("/run-checkpoints/{}", name))
        print_result(f"Deleted checkpoint {name}")


@click.command()
@options.metadata("Delete what has this label.")
@click.option(
    "--keep-checkpoints",
    is_flag=True,
    help="Keep the run's checkpoints, so that you can restore it later.",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
def clean(metadata: dict[str, str], keep_checkpoints: bool, dry_run: bool) -> None:
    """Delete all that a run has left: its sandboxes, snapshots and checkpoints.

    \b
    Example:
      aenv clean -m run=42 --dry-run
    """
    if not metadata:
        raise click.UsageError("Say which run with --metadata.")
    kind = None
    for kind, name in open_client().clean(
        metadata, keep_checkpoints=keep_checkpoints, dry_run=dry_run
    ):
        print_result(f"{'Would delete' if dry_run else 'Deleted'} {kind} {name}")
    if not kind:
        say("Nothing matches.")
