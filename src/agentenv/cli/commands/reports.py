"""What a sandbox is doing, or did."""

import collections
import json
import shlex
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime

import click

from agentenv.cli import lookup, options, tables
from agentenv.cli.client import Json, Refusal, Server, route
from agentenv.cli.terminal import escaped, say, tell

_POLL_SECONDS = 1
_MOST_LINES = 10_000
_METRICS_AT_ONCE = 100


def _took(command: Json) -> str | None:
    if not command["endedAt"] and command["status"] != "running":
        return None
    end = datetime.fromisoformat(command["endedAt"]) if command["endedAt"] else datetime.now(UTC)
    return f"{(end - datetime.fromisoformat(command['startedAt'])).total_seconds():.1f}"


_PROCESSES: tables.Columns = {
    "PID": "pid",
    "PPID": "ppid",
    "STATE": "state",
    "CPU (s)": "cpuSeconds",
    "RSS (MiB)": lambda each: tables.mebibytes(each["rssBytes"]),
    "PROCESS": "command",
}
_COMMANDS: tables.Columns = {
    "PID": "pid",
    "STARTED": tables.when("startedAt"),
    "TOOK (s)": _took,
    "STALLED (s)": lambda each: each["stalledSeconds"] or None,
    "STATUS": "status",
    "CODE": "exitCode",
    "USER": "user",
    "COMMAND": lambda each: shlex.join(each["command"]),
}
_FACTS: tables.Columns = {
    "Sandbox": "sandboxID",
    "Template": lambda each: each.get("alias") or each.get("templateID"),
    "State": "state",
    "CPU": "cpuCount",
    "Memory (MiB)": "memoryMB",
    "Disk (MiB)": "diskSizeMB",
    "Started": tables.when("startedAt"),
    "Deadline": tables.when("endAt"),
    "Hibernated": tables.when("hibernatedAt"),
    "Metadata": lambda each: tables.pairs(each.get("metadata", {})),
    "Ended": tables.when("endedAt"),
    "Reason": "reason",
    "Fault": "fault",
    "Message": "message",
}
_USAGE: tables.Columns = {
    "SANDBOX ID": "sandboxID",
    "TEMPLATE": _FACTS["Template"],
    "CPU %": "cpuUsedPct",
    "MEM (MiB)": lambda each: tables.mebibytes(each.get("memUsed")),
    "OF": "memoryMB",
    "DISK (MiB)": lambda each: tables.mebibytes(each.get("diskUsed")),
    "METADATA": lambda each: tables.pairs(each["metadata"]),
}


def _examine(server: Server, sandbox_id: str) -> Json:
    path = route("/sandboxes/{}", sandbox_id)
    if not (found := server.find(path)):
        found = {**server.get(f"{path}/ending"), "state": "ended"}
    # This is what gets pasted into reports of bugs.
    found = {name: value for name, value in found.items() if not name.endswith("AccessToken")}
    found |= {"commands": server.get(f"{path}/commands"), "processes": None}
    if found["state"] == "running":
        try:
            found["processes"] = server.get(f"{path}/processes")
        except Refusal as refusal:
            found["processesError"] = str(refusal)
    return found


@click.command()
@options.sandbox()
@options.output
def inspect(sandbox: str, output: str | None) -> None:
    """Show a sandbox's processes and recent commands, or why it ended."""
    server = Server()
    found = _examine(server, lookup.sandbox_id(server, sandbox, or_ended=True))
    if tables.wants_json(output):
        return tables.print_json(found)
    facts = {
        name: each(found) if callable(each) else found.get(each) for name, each in _FACTS.items()
    }
    for name, value in facts.items():
        if value:
            print(f"{name:13} {escaped(value)}")
    if found["processes"]:
        print(f"\n{tables.table(found['processes'], _PROCESSES)}")
    elif "processesError" in found:
        print(f"\nIts processes cannot be listed: {found['processesError']}")
    return print(f"\n{tables.table(found['commands'], _COMMANDS)}")


def _entries(server: Server, sandbox_id: str, *, follow: bool) -> Iterator[list[Json]]:
    """A cursor is a millisecond, so the last lines of one answer come again in the next."""
    cursor: int | None = None
    seen: collections.Counter[str] = collections.Counter()
    while True:
        is_last = not (follow and server.find(route("/sandboxes/{}", sandbox_id)))
        path = route("/v2/sandboxes/{}/logs", sandbox_id, cursor=cursor, limit=_MOST_LINES)
        entries, new = server.get(path)["logs"], []
        for entry in entries:
            seen[key := json.dumps(entry)] -= 1
            new += [entry] * (seen[key] < 0)
        yield new
        if is_last and not (new and len(entries) == _MOST_LINES):
            return
        if entries:
            cursor = int(datetime.fromisoformat(entries[-1]["timestamp"]).timestamp() * 1000) - 1
            seen = collections.Counter(map(json.dumps, entries))
        time.sleep(0 if is_last else _POLL_SECONDS)


@click.command()
@options.sandbox()
@click.option("--follow", "-f", is_flag=True, help="Go on until the sandbox ends.")
@click.option("--tail", "-n", type=click.IntRange(0), help="Begin with only this many lines.")
@click.option(
    "--output", "-o", type=click.Choice(["table", "json"]), help="json: an object a line."
)
def logs(sandbox: str, follow: bool, tail: int | None, output: str | None) -> None:
    """Print a sandbox's events and its console, also after its end."""
    server, stamp = Server(), tables.when("timestamp")
    for batch in _entries(server, lookup.sandbox_id(server, sandbox, or_ended=True), follow=follow):
        for entry in batch if tail is None else batch[max(0, len(batch) - tail) :]:
            line = f"{stamp(entry)} {entry['fields']['source']:9} {entry['message']}"
            tell(json.dumps(entry) if output == "json" else line)
        tail = None


def _usage(server: Server, metadata: dict[str, str]) -> list[Json]:
    running, metrics = lookup.sandboxes(server, metadata, "running"), {}
    for first in range(0, len(running), _METRICS_AT_ONCE):
        ids = ",".join(each["sandboxID"] for each in running[first : first + _METRICS_AT_ONCE])
        metrics.update(server.get(route("/sandboxes/metrics", sandbox_ids=ids))["sandboxes"])
    found = [each | metrics.get(each["sandboxID"], {}) for each in running]
    return sorted(found, key=lambda each: -each.get("cpuUsedPct", 0))


def _node_summary(server: Server) -> str:
    """Empty for a key that may not see the node."""
    lines = []
    for node in server.find("/nodes", 403) or ():
        used, total = (node["metrics"][f"memory{each}Bytes"] >> 20 for each in ("Used", "Total"))
        counts = f"{node['sandboxCount']} running, {node['sandboxPausedCount']} paused"
        load = f"CPU {node['metrics']['cpuPercent']}%, memory {used} of {total} MiB"
        lines.append(
            escaped(f"{node['id']}: {counts}, {node['admission']['waiting']} queued; {load}")
        )
    return "".join(f"{line}\n\n" for line in lines)


@click.command()
@options.sandbox("running", required=False)
@options.metadata("Only those that have this label.")
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=2, metavar="SECS")
@click.option("--once", is_flag=True, help="Print it once, as in a pipe.")
@options.output
def top(
    sandbox: str | None, metadata: dict[str, str], interval: float, once: bool, output: str | None
) -> None:
    """Watch what running sandboxes use, busiest first, or the processes of one."""
    if sandbox is not None and metadata:
        raise click.UsageError("Give either an ID or --metadata.")
    server = Server()
    sandbox_id = None if sandbox is None else lookup.sandbox_id(server, sandbox)

    def measure() -> list[Json]:
        if not sandbox_id:
            return _usage(server, metadata)
        processes = server.get(route("/sandboxes/{}/processes", sandbox_id))
        return sorted(processes, key=lambda each: -each["cpuSeconds"])

    def draw() -> str:
        if sandbox_id:
            return tables.table(measure(), _PROCESSES)
        return _node_summary(server) + tables.table(measure(), _USAGE)

    if tables.wants_json(output):
        return tables.print_json(measure())
    if once or not sys.stdout.isatty():
        return print(draw())
    from rich.live import Live
    from rich.text import Text

    say("Ctrl-C ends it.")
    with Live(auto_refresh=False) as screen:
        while True:
            screen.update(Text(draw(), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(interval)
