"""Commands that show what a sandbox is doing or did, and what takes the disk."""

import collections
import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import escaped, print_result, say, tables
from agentenv.client import ApiError, Client, Json, route

_POLL_SECONDS = 1
_MAX_LINES = 10_000
_METRICS_AT_ONCE = 100


def _duration(command: Json) -> str | None:
    if not command["endedAt"] and command["status"] != "running":
        return None
    end = datetime.fromisoformat(command["endedAt"]) if command["endedAt"] else datetime.now(UTC)
    return f"{(end - datetime.fromisoformat(command['startedAt'])).total_seconds():.1f}"


_PROCESSES: tables.Columns = {
    "PID": "pid",
    "PPID": "ppid",
    "STATE": "state",
    "CPU (s)": "cpuSeconds",
    "RSS (MiB)": lambda item: tables.mebibytes(item["rssBytes"]),
    "PROCESS": "command",
}
_COMMANDS: tables.Columns = {
    "PID": "pid",
    "STARTED": tables.when("startedAt"),
    "TOOK (s)": _duration,
    "STALLED (s)": lambda item: item["stalledSeconds"] or None,
    "STATUS": "status",
    "CODE": "exitCode",
    "USER": "user",
    "COMMAND": lambda item: shlex.join(item["command"]),
}
_FACTS: tables.Columns = {
    "Sandbox": "sandboxID",
    "Template": lambda item: item.get("alias") or item.get("templateID"),
    "State": "state",
    "CPU": "cpuCount",
    "Memory (MiB)": "memoryMB",
    "Disk (MiB)": "diskSizeMB",
    "Started": tables.when("startedAt"),
    "Deadline": tables.when("endAt"),
    "Hibernated": tables.when("hibernatedAt"),
    "Metadata": lambda item: tables.pairs(item.get("metadata", {})),
    "Ended": tables.when("endedAt"),
    "Reason": "reason",
    "Fault": "fault",
    "Message": "message",
}
_USAGE: tables.Columns = {
    "SANDBOX ID": "sandboxID",
    "TEMPLATE": _FACTS["Template"],
    "CPU %": "cpuUsedPct",
    "MEM (MiB)": lambda item: tables.mebibytes(item.get("memUsed")),
    "OF": "memoryMB",
    "DISK (MiB)": lambda item: tables.mebibytes(item.get("diskUsed")),
    "METADATA": lambda item: tables.pairs(item["metadata"]),
}


def _examine(client: Client, sandbox_id: str) -> Json:
    path = route("/sandboxes/{}", sandbox_id)
    found = client.find(path)
    if not found:
        found = {**client.get(f"{path}/ending"), "state": "ended"}
    # The tokens are left out because this output gets pasted into bug reports.
    found = {name: value for name, value in found.items() if not name.endswith("AccessToken")}
    found |= {"commands": client.get(f"{path}/commands"), "processes": None}
    if found["state"] == "running":
        try:
            found["processes"] = client.get(f"{path}/processes")
        except ApiError as error:
            found["processesError"] = str(error)
    return found


@click.command()
@options.sandbox()
@options.output
def inspect(sandbox: str, output: str | None) -> None:
    """Show a sandbox's processes and recent commands, or why it ended.

    \b
    Example:
      aenv inspect 3f2a
    """
    client = open_client()
    found = _examine(client, lookup.sandbox_id(client, sandbox, or_ended=True))
    if tables.wants_json(output):
        tables.print_json(found)
        return
    for name, column in _FACTS.items():
        if value := tables.value_of(found, column):
            print(f"{name:13} {escaped(value)}")
    if found["processes"]:
        print(f"\n{tables.table(found['processes'], _PROCESSES)}")
    elif "processesError" in found:
        print(f"\nIts processes cannot be listed: {escaped(found['processesError'])}")
    print(f"\n{tables.table(found['commands'], _COMMANDS)}")


def _entries(client: Client, sandbox_id: str, *, follow: bool) -> Iterator[list[Json]]:
    """Yield batches of new log entries. A cursor is only a millisecond, so answers overlap."""
    cursor: int | None = None
    seen: collections.Counter[str] = collections.Counter()
    while True:
        is_last = not (follow and client.find(route("/sandboxes/{}", sandbox_id)))
        path = route("/v2/sandboxes/{}/logs", sandbox_id, cursor=cursor, limit=_MAX_LINES)
        entries = client.get(path)["logs"]
        new = []
        for entry in entries:
            key = json.dumps(entry)
            seen[key] -= 1
            if seen[key] < 0:
                new.append(entry)
        yield new
        if is_last and not (new and len(entries) == _MAX_LINES):
            return
        if entries:
            cursor = int(datetime.fromisoformat(entries[-1]["timestamp"]).timestamp() * 1000) - 1
            seen = collections.Counter(map(json.dumps, entries))
        time.sleep(0 if is_last else _POLL_SECONDS)


@click.command()
@options.sandbox()
@click.option(
    "--follow", "-f", is_flag=True, help="Keep printing new lines until the sandbox ends."
)
@click.option(
    "--tail", "-n", type=click.IntRange(0), help="Begin with only this many of the latest lines."
)
@click.option(
    "--output",
    "-o",
    type=click.Choice(["table", "json"]),
    help="Choose the format. With json, each line is one object.",
)
def logs(sandbox: str, follow: bool, tail: int | None, output: str | None) -> None:
    """Print a sandbox's events and its console, even after it has ended.

    \b
    Example:
      aenv logs 3f2a --follow
    """
    client = open_client()
    stamp = tables.when("timestamp")
    for batch in _entries(client, lookup.sandbox_id(client, sandbox, or_ended=True), follow=follow):
        for entry in batch if tail is None else batch[max(0, len(batch) - tail) :]:
            line = f"{stamp(entry)} {entry['fields']['source']:9} {entry['message']}"
            print_result(json.dumps(entry) if output == "json" else line)
        tail = None


def _usage(client: Client, metadata: dict[str, str]) -> list[Json]:
    running = client.sandboxes(metadata, "running")
    metrics = {}
    for first in range(0, len(running), _METRICS_AT_ONCE):
        ids = ",".join(item["sandboxID"] for item in running[first : first + _METRICS_AT_ONCE])
        metrics.update(client.get(route("/sandboxes/metrics", sandbox_ids=ids))["sandboxes"])
    found = [item | metrics.get(item["sandboxID"], {}) for item in running]
    return sorted(found, key=lambda item: -item.get("cpuUsedPct", 0))


def _node_summary(client: Client) -> str:
    """Describe each node's load, or return "" if the key may not see the nodes."""
    lines = []
    for node in client.find("/nodes", (403, 404)) or ():
        used, total = (node["metrics"][f"memory{part}Bytes"] >> 20 for part in ("Used", "Total"))
        counts = f"{node['sandboxCount']} running, {node['sandboxPausedCount']} paused"
        load = f"CPU {node['metrics']['cpuPercent']}%, memory {used} of {total} MiB"
        lines.append(
            escaped(f"{node['id']}: {counts}, {node['admission']['waiting']} queued; {load}")
        )
    return "".join(f"{line}\n\n" for line in lines)


@click.command()
@options.sandbox("running", required=False)
@options.selection
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=2,
    metavar="SECS",
    help="Wait this many seconds between updates. Default: 2.",
)
@click.option("--once", is_flag=True, help="Print the table once and exit, as happens in a pipe.")
@options.output
def top(
    sandbox: str | None, metadata: dict[str, str], interval: float, once: bool, output: str | None
) -> None:
    """Watch what running sandboxes use, busiest first, or the processes of one."""
    if sandbox is not None and metadata:
        raise click.UsageError("Give either an ID or --metadata.")
    client = open_client()
    sandbox_id = None if sandbox is None else lookup.sandbox_id(client, sandbox)

    def measure() -> list[Json]:
        if not sandbox_id:
            return _usage(client, metadata)
        processes = client.get(route("/sandboxes/{}/processes", sandbox_id))
        return sorted(processes, key=lambda item: -item["cpuSeconds"])

    def draw() -> str:
        if sandbox_id:
            return tables.table(measure(), _PROCESSES)
        return _node_summary(client) + tables.table(measure(), _USAGE)

    if tables.wants_json(output):
        tables.print_json(measure())
    elif once or not sys.stdout.isatty():
        print(draw())
    else:
        _redraw_every(interval, draw)


def _redraw_every(interval: float, draw: Callable[[], str]) -> None:
    from rich.live import Live
    from rich.text import Text

    say("Ctrl-C ends it.")
    with Live(auto_refresh=False) as screen:
        while True:
            screen.update(Text(draw(), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(interval)


_STORED: tables.Columns = {
    "KIND": "kind",
    "NAME": "name",
    "KEY": "key",
    "SIZE (MiB)": lambda item: tables.mebibytes(item["bytes"]),
    "EXCLUSIVE (MiB)": lambda item: tables.mebibytes(item["exclusiveBytes"]),
}
_KEYS: tables.Columns = {
    "KEY": lambda item: item["key"] or "(the operator's)",
    "STORED (MiB)": lambda item: tables.mebibytes(item["bytes"]),
}
_DISK = {
    "totalBytes": "Disk",
    "freeBytes": "Free",
    "reserveBytes": "Of that, kept from guests",
    "buildCacheBytes": "Reclaimable from the build cache",
    "repositoryGarbageBytes": "Reclaimable by `aenv gc`",
}


@click.command()
@options.output
def df(output: str | None) -> None:
    """Show what takes each node's disk, and what can be reclaimed.

    Things share layers, so their sizes overlap. Deleting one frees its exclusive part.
    """
    nodes = open_client().get("/storage")
    if tables.wants_json(output):
        tables.print_json(nodes)
        return
    for node in nodes:
        print(f"Node {escaped(node['host'])}\n")
        print(tables.table(node["items"], _STORED), end="\n\n")
        print(tables.table(node["keys"], _KEYS), end="\n\n")
        for field, size in node.get("disk", {}).items():
            print(f"{_DISK[field]}: {'unknown' if size is None else f'{size / 2**20:.0f} MiB'}")
