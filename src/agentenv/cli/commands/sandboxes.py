"""A sandbox's life: starting, listing, pausing, forking, rewinding and deleting."""

from typing import Any

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, print_result, run_batch, say, tables, warn
from agentenv.client import ApiError, route

_DELETIONS_AT_ONCE = 8
_MAX_FORKS = 100
_COLUMNS: tables.Columns = {
    "SANDBOX ID": "sandboxID",
    "TEMPLATE": lambda item: item.get("alias") or item["templateID"],
    "STATE": "state",
    "CPU": "cpuCount",
    "MEM (MiB)": "memoryMB",
    "DISK (MiB)": "diskSizeMB",
    "STARTED": tables.when("startedAt"),
    "METADATA": lambda item: tables.pairs(item["metadata"]),
}
_ENDED_COLUMNS: tables.Columns = {
    "SANDBOX ID": "sandboxID",
    "ENDED": tables.when("endedAt"),
    "REASON": "reason",
    "FAULT": "fault",
    "MESSAGE": "message",
    "METADATA": lambda item: tables.pairs(item["metadata"]),
}

_state = click.option(
    "--state",
    type=click.Choice(["running", "paused"]),
    help="Select only the sandboxes in this state.",
)


def _post(typed: str, action: str, body: dict[str, object]) -> str:
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, typed)
    client.call("POST", route("/sandboxes/{}/{}", sandbox_id, action), body)
    return sandbox_id


@click.command()
@options.reference("target")
@click.option(
    "--cold", is_flag=True, help="Treat TARGET as an image, even if a template has the same name."
)
@click.option(
    "--secure/--no-secure",
    default=True,
    help="Require the sandbox's access token for its commands and files. This is the default.",
)
@options.lifetime
@options.creation
@click.option(
    "--detach", "-d", is_flag=True, help="Print the sandbox's ID instead of opening a shell."
)
def start(
    target: str, cold: bool, secure: bool, timeout: int, detach: bool, **creation: Any
) -> int:
    """Start a sandbox from a template, a snapshot or an image, and open a shell in it.

    When its timeout has passed, the sandbox is paused. `aenv resume` continues it.

    \b
    Examples:
      aenv start python:3.12
      aenv start my-template --detach -m run=42
    """
    client = open_client()
    source = {"image": target} if cold else {"templateID": lookup.reference(client, target)}
    body = options.creation_body(**creation, is_cold=cold) | source
    body |= {"timeout": timeout, "secure": secure, "autoPause": True}
    with bar(f"Starting {target}"):
        sandbox = client.call("POST", "/sandboxes-cold" if cold else "/sandboxes", body)
    if detach:
        print_result(sandbox["sandboxID"])
        return 0
    from agentenv.cli.guest import Guest
    from agentenv.cli.terminal import console

    print_result(f"Started sandbox {sandbox['sandboxID']}")
    return console.shell(Guest.of(client, sandbox))


@click.command("list")
@options.selection
@_state
@click.option("--ended", is_flag=True, help="List the sandboxes that have ended, and why.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the sandboxes' IDs.")
@options.output
def list_sandboxes(
    metadata: dict[str, str], state: str | None, ended: bool, quiet: bool, output: str | None
) -> None:
    """List sandboxes, newest first.

    \b
    Examples:
      aenv ls -m run=42
      aenv ls --ended
    """
    options.exclusive(ended=ended, state=state)
    options.exclusive(quiet=quiet, output=output)
    client = open_client()
    found = client.labelled("/endings", metadata) if ended else client.sandboxes(metadata, state)
    if quiet:
        for item in found:
            print_result(item["sandboxID"])
    else:
        tables.show(found, _ENDED_COLUMNS if ended else _COLUMNS, output)


@click.command()
@options.sandbox("running")
@options.expiry
def pause(sandbox: str, expires_in: int | None) -> None:
    """Pause a sandbox, keeping its memory and its processes.

    \b
    Example:
      aenv pause 3f2a --expires-in 2d
    """
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, sandbox)
    client.pause(sandbox_id, expires_in)
    print_result(f"Paused {sandbox_id}")


@click.command()
@options.sandbox("paused")
@options.lifetime
def resume(sandbox: str, timeout: int) -> None:
    """Resume a paused sandbox.

    \b
    Example:
      aenv resume 3f2a --timeout 3600
    """
    print_result(f"Resumed {_post(sandbox, 'connect', {'timeout': timeout})}")


@click.command("timeout")
@options.sandbox("running")
@click.argument("seconds", type=click.IntRange(0))
def set_timeout(sandbox: str, seconds: int) -> None:
    """Set how long a sandbox may run from now.

    \b
    Example:
      aenv timeout 3f2a 3600
    """
    print_result(f"Timeout for {_post(sandbox, 'timeout', {'timeout': seconds})} set to {seconds}s")


@click.command()
@options.sandbox(nargs=-1)
@options.selection
@_state
@click.option(
    "--all", "everything", is_flag=True, help="Delete every sandbox that your API key can see."
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
def delete(
    sandbox: tuple[str, ...],
    metadata: dict[str, str],
    state: str | None,
    everything: bool,
    dry_run: bool,
) -> int:
    """Delete sandboxes, chosen by their IDs or by their labels.

    \b
    Examples:
      aenv rm 3f2a 9c41
      aenv rm -m run=42 --dry-run
    """
    if [bool(sandbox), bool(metadata or state), everything].count(True) != 1:
        raise click.UsageError("Give either IDs, or --metadata and --state, or --all.")
    client = open_client()
    # A mistake in any of them is found before anything goes.
    ids = [lookup.sandbox_id(client, typed) for typed in sandbox] or [
        item["sandboxID"] for item in client.sandboxes(metadata, state)
    ]

    def kill(sandbox_id: str) -> str:
        if dry_run:
            return f"Would delete sandbox {sandbox_id}"
        try:
            client.kill(sandbox_id)
        except ApiError as error:
            if sandbox or error.code != 404:
                raise
            return f"Sandbox {sandbox_id} has ended meanwhile"
        return f"Deleted sandbox {sandbox_id}"

    if not ids:
        say("No sandbox matches.")
    failures = run_batch("Deleting", list(dict.fromkeys(ids)), kill, _DELETIONS_AT_ONCE)
    return 1 if failures else 0


@click.command()
@options.sandbox()
@click.option(
    "--count",
    "-n",
    type=click.IntRange(1, _MAX_FORKS),
    default=1,
    help="Start this many copies. Default: 1.",
)
@options.lifetime
@options.metadata("Put a label on each copy.")
@options.variables("--env", "-e", help="Set a variable for each copy's commands.")
def fork(
    sandbox: str, count: int, timeout: int, metadata: dict[str, str], env: dict[str, str]
) -> int:
    """Copy a running or a paused sandbox, with its processes, and print the copies' IDs.

    In a label or a variable, {n} is the copy's number, from 0, as in -e SEED={n}.

    \b
    Example:
      aenv fork 3f2a -n 16 -m run=42 -e SEED={n}
    """

    def numbered(pairs: dict[str, str], number: int) -> dict[str, str]:
        return {name: value.replace("{n}", str(number)) for name, value in pairs.items()}

    forks = [{"metadata": numbered(metadata, n), "envVars": numbered(env, n)} for n in range(count)]
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, sandbox)
    with bar("Forking"):
        results = client.fork(sandbox_id, forks, timeout)
    for result in results:
        if "error" in result:
            warn(f"a fork failed: {result['error']['message']}")
        else:
            print_result(result["sandbox"]["sandboxID"])
    return any("error" in result for result in results)


@click.command()
@options.sandbox()
@options.reference("snapshot")
@click.option(
    "--timeout",
    type=click.IntRange(0),
    metavar="SECS",
    help="Let the sandbox run for this many seconds after the rewind.",
)
def rewind(sandbox: str, snapshot: str, timeout: int | None) -> None:
    """Take a sandbox back to a snapshot. The sandbox keeps its ID.

    \b
    Example:
      aenv rewind 3f2a before-tests
    """
    client = open_client()
    snapshot = lookup.reference(client, snapshot)
    sandbox_id = lookup.sandbox_id(client, sandbox)
    client.rewind(sandbox_id, snapshot, timeout)
    print_result(f"Rewound {sandbox_id} to {snapshot}")
