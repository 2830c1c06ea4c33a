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

_state = click.option("--state", type=click.Choice(["running", "paused"]), help="Only these.")


def _post(typed: str, action: str, body: dict[str, object]) -> str:
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, typed)
    client.call("POST", route("/sandboxes/{}/{}", sandbox_id, action), body)
    return sandbox_id


@click.command()
@options.reference("target")
@click.option("--cold", is_flag=True, help="TARGET is an image, even if a template has its name.")
@click.option(
    "--secure/--no-secure",
    default=True,
    help="Whether its commands and files need its token, as they do by default.",
)
@options.lifetime
@options.creation
@click.option("--detach", "-d", is_flag=True, help="Print its ID, and open no shell.")
def start(
    target: str, cold: bool, secure: bool, timeout: int, detach: bool, **creation: Any
) -> int:
    """Start a sandbox from a template, a snapshot or an image, and open a shell in it.

    When its time is up, it is paused.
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
@click.option("--ended", is_flag=True, help="Those that have ended, and why.")
@click.option("--quiet", "-q", is_flag=True, help="Only their IDs.")
@options.output
def list_sandboxes(
    metadata: dict[str, str], state: str | None, ended: bool, quiet: bool, output: str | None
) -> None:
    """List sandboxes, newest first."""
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
    """Pause a sandbox, with its memory."""
    client = open_client()
    sandbox_id = lookup.sandbox_id(client, sandbox)
    client.pause(sandbox_id, expires_in)
    print_result(f"Paused {sandbox_id}")


@click.command()
@options.sandbox("paused")
@options.lifetime
def resume(sandbox: str, timeout: int) -> None:
    """Resume a paused sandbox."""
    print_result(f"Resumed {_post(sandbox, 'connect', {'timeout': timeout})}")


@click.command("timeout")
@options.sandbox("running")
@click.argument("seconds", type=click.IntRange(0))
def set_timeout(sandbox: str, seconds: int) -> None:
    """Set how long a sandbox may run from now."""
    print_result(f"Timeout for {_post(sandbox, 'timeout', {'timeout': seconds})} set to {seconds}s")


@click.command()
@options.sandbox(nargs=-1)
@options.selection
@_state
@click.option("--all", "everything", is_flag=True, help="Every sandbox that the key can see.")
@click.option("--dry-run", is_flag=True, help="Only say which would go.")
def delete(
    sandbox: tuple[str, ...],
    metadata: dict[str, str],
    state: str | None,
    everything: bool,
    dry_run: bool,
) -> int:
    """Kill sandboxes, by their IDs or their metadata."""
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
    "--count", "-n", type=click.IntRange(1, _MAX_FORKS), default=1, help="How many. Default: 1."
)
@options.lifetime
@options.metadata("A label for each copy.")
@options.variables("--env", "-e", help="A variable for each copy's commands.")
def fork(
    sandbox: str, count: int, timeout: int, metadata: dict[str, str], env: dict[str, str]
) -> int:
    """Copy a running or a paused sandbox, with its processes, and print the copies' IDs.

    In a label or a variable, {n} is the copy's number, from 0, as in -e SEED={n}.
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
@click.option("--timeout", type=click.IntRange(0), metavar="SECS", help="How long it may then run.")
def rewind(sandbox: str, snapshot: str, timeout: int | None) -> None:
    """Take a sandbox back to a snapshot. It keeps its ID."""
    client = open_client()
    snapshot = lookup.reference(client, snapshot)
    sandbox_id = lookup.sandbox_id(client, sandbox)
    client.rewind(sandbox_id, snapshot, timeout)
    print_result(f"Rewound {sandbox_id} to {snapshot}")
