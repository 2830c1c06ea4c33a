"""The routes that tell what a sandbox is doing, what it has done, and why it ended."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from typing_extensions import TypedDict

from agentenv.errors import Conflict, GuestUnreachable, NotRunning, Unhealthy
from agentenv.runtime.endings import EndedSandbox, Fault, Reason
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.usage import list_processes
from agentenv.runtime.telemetry import journal
from agentenv.runtime.telemetry.observer import Sample
from agentenv.runtime.telemetry.transcript import Step, with_finishes
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.serialization import Repeated, optional_rfc3339, rfc3339, split_commas
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.tasks import gather_all, logging_failure

router = APIRouter()

_PROCESS_LIST_SECONDS = 45
_COMMAND_LIST_SECONDS = 5
_MAX_COMMANDS = 100

Count = Annotated[int, Query(ge=0, le=10_000)]


class EndingInfo(TypedDict):
    """Why a sandbox ended, and whose fault that was."""

    sandboxID: str
    reason: Reason
    fault: Fault | None
    message: str
    endedAt: str
    metadata: dict[str, str]


class CommandInfo(TypedDict):
    """A command that a client has started. Only a timeout can have a `fault`."""

    pid: int
    command: list[str]
    user: str
    startedAt: str
    endedAt: str | None
    status: Literal["running", "exited", "signalled", "timed_out", "unknown"]
    exitCode: int | None
    stalledSeconds: float
    fault: Fault | None


class GuestStatus(TypedDict):
    """Whether a guest owes an answer that the host has given it ample time for."""

    hung: bool


class ProcessInfo(TypedDict):
    """A process in a guest."""

    pid: int
    ppid: int
    state: str
    command: str
    cpuSeconds: float
    rssBytes: int


class MetricSample(TypedDict):
    """A guest's use of its CPUs, memory and disk at one time. Sizes are in bytes."""

    timestamp: str
    timestampUnix: int
    cpuCount: int
    cpuUsedPct: float
    memUsed: int
    memTotal: int
    memCache: int
    diskUsed: int
    diskTotal: int


class LatestMetrics(TypedDict):
    """The latest sample of each running sandbox that was asked for, by its ID."""

    sandboxes: dict[str, MetricSample]


class LogLine(TypedDict):
    """An event of a sandbox's log, in E2B's older form."""

    timestamp: str
    line: str


class LogEntry(TypedDict):
    """An event of a sandbox's life, or a line of its console."""

    timestamp: str
    message: str
    level: str
    fields: dict[str, str]


class LogsV1(TypedDict):
    """A sandbox's log, in both forms."""

    logs: list[LogLine]
    logEntries: list[LogEntry]


class Logs(TypedDict):
    """A part of a sandbox's log."""

    logs: list[LogEntry]


class Refusal(TypedDict):
    """A destination that a sandbox was kept from, and how many times."""

    destination: str
    count: int


def describe_ending(ended: EndedSandbox) -> EndingInfo:
    """Describe how a sandbox ended."""
    return {
        "sandboxID": ended.sandbox_id,
        "reason": ended.ending.reason,
        "fault": ended.ending.fault,
        "message": ended.ending.message,
        "endedAt": rfc3339(ended.time),
        "metadata": ended.metadata,
    }


@router.get("/sandboxes/{sandbox_id}/ending")
async def ending(node: ThisNode, sandbox_id: str) -> EndingInfo:
    """Tell why a sandbox ended."""
    if ended := await node.sandboxes.ending_of(sandbox_id):
        return describe_ending(ended)
    raise Conflict(f"sandbox {sandbox_id} has not ended; ask again once it has")


def _describe_command(command: Step, is_alive: bool) -> CommandInfo:
    facts = command.facts
    return {
        "pid": facts["pid"],
        "command": facts["command"],
        "user": facts["user"],
        "startedAt": rfc3339(command.time),
        "endedAt": optional_rfc3339(facts.get("ended")),
        "status": facts.get("status", "running" if is_alive else "unknown"),
        "exitCode": facts.get("exitCode"),
        "stalledSeconds": facts.get("stalledSeconds", 0),
        "fault": facts.get("fault"),
    }


@contextlib.asynccontextmanager
async def _asking_guest(sandbox_id: str, seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except (GuestUnreachable, TimeoutError):
        raise Unhealthy(f"sandbox {sandbox_id} does not answer; see its logs") from None


async def _live_pids(node: Node, sandbox_id: str) -> set[int] | None:
    """Return the pids of a sandbox's running commands, or None if its guest cannot be asked."""
    instance = node.sandboxes.find_instance(sandbox_id)
    if not instance:
        try:
            await node.sandboxes.get(sandbox_id)
        except NotRunning:
            return set()
    elif not instance.is_hibernating:
        with logging_failure("asking the guest for its commands"):
            async with _asking_guest(sandbox_id, _COMMAND_LIST_SECONDS):
                return {pid for pid, _ in await commands.list_commands(instance.machine.envd)}
    return None


async def _read_commands(node: Node, sandbox_id: str) -> list[Step]:
    stored = await node.runtime.recorder.read(sandbox_id, ["command", "finish"], 3 * _MAX_COMMANDS)
    return with_finishes(stored)[-_MAX_COMMANDS:]


@router.get("/sandboxes/{sandbox_id}/commands")
async def list_commands(node: ThisNode, sandbox_id: str) -> list[CommandInfo]:
    """List the latest commands that clients have started in a sandbox, even one that has ended."""
    history = await _read_commands(node, sandbox_id)
    if not history:
        # This raises if there never was such a sandbox.
        await node.sandboxes.ending_of(sandbox_id)
    if all("ended" in command.facts for command in history):
        return [_describe_command(command, False) for command in history]
    pids = await _live_pids(node, sandbox_id)
    known = {command.time for command in history}
    # A pid can be used again, and is then the latest command's.
    latest = {command.facts["pid"]: command.time for command in history}
    described = []
    # The history is read again, for commands that began or ended while the guest was asked.
    for command in await _read_commands(node, sandbox_id):
        pid = command.facts["pid"]
        is_listed = pids is None or pid in pids
        is_alive = command.time not in known or (is_listed and latest[pid] == command.time)
        described.append(_describe_command(command, is_alive))
    return described


@router.get("/sandboxes/{sandbox_id}/guest")
async def guest_status(node: ThisNode, sandbox_id: str) -> GuestStatus:
    """Tell whether a sandbox's guest has stopped answering. The guest itself is not asked."""
    await node.sandboxes.get(sandbox_id)
    instance = node.sandboxes.find_instance(sandbox_id)
    return {"hung": bool(instance and instance.machine.envd.is_hung)}


@router.get("/sandboxes/{sandbox_id}/processes")
async def processes(node: ThisNode, sandbox_id: str) -> list[ProcessInfo]:
    """List the processes in a sandbox, waking it if it hibernates."""
    instance = await node.sandboxes.instance(sandbox_id)
    with instance.serving_request():
        await node.sandboxes.wake(instance)
        async with _asking_guest(sandbox_id, _PROCESS_LIST_SECONDS):
            found = await list_processes(instance.machine.envd)
    return [
        {
            "pid": process.pid,
            "ppid": process.parent,
            "state": process.state,
            "command": process.command,
            "cpuSeconds": process.cpu_seconds,
            "rssBytes": process.resident_bytes,
        }
        for process in found
    ]


def _describe_sample(sample: Sample, vcpus: int) -> MetricSample:
    usage = sample.usage
    return {
        "timestamp": rfc3339(sample.time),
        "timestampUnix": sample.time // 10**6,
        "cpuCount": vcpus,
        "cpuUsedPct": round(sample.cpu_percent, 2),
        "memUsed": usage.memory_total - usage.memory_available,
        "memTotal": usage.memory_total,
        "memCache": usage.memory_cached,
        "diskUsed": usage.disk_total - usage.disk_available,
        "diskTotal": usage.disk_total,
    }


async def _measure(node: Node, sandbox_id: str) -> list[MetricSample]:
    """Take a sample of a running sandbox, and return all that it has."""
    instance = node.sandboxes.find_instance(sandbox_id)
    if not instance or not owners.may_see(instance.sandbox.spec.owner):
        return []
    await instance.observer.sample()
    vcpus = instance.sandbox.spec.vcpus
    return [_describe_sample(sample, vcpus) for sample in instance.observer.samples]


@router.get("/sandboxes/metrics")
async def latest_metrics(node: ThisNode, sandbox_ids: Repeated = None) -> LatestMetrics:
    """Measure several sandboxes. Those that are not running are left out."""
    ids = split_commas(sandbox_ids)
    found = zip(ids, await gather_all(*(_measure(node, key) for key in ids)), strict=True)
    return {"sandboxes": {sandbox_id: samples[-1] for sandbox_id, samples in found if samples}}


@router.get("/sandboxes/{sandbox_id}/metrics")
async def metrics(
    node: ThisNode, sandbox_id: str, start: int = 0, end: int = 2**62
) -> list[MetricSample]:
    """Measure a sandbox, and list its samples between two Unix times in seconds."""
    await node.sandboxes.get(sandbox_id)
    samples = await _measure(node, sandbox_id)
    return [sample for sample in samples if start <= sample["timestampUnix"] <= end]


def _describe_event(event: journal.Event) -> LogEntry:
    return {
        "timestamp": rfc3339(event.time),
        "message": event.text,
        "level": "info",
        "fields": {"source": event.source},
    }


def _as_json_line(event: journal.Event) -> str:
    """Return an event in the form that E2B's command line parses."""
    return json.dumps({"level": "info", "logger": event.source, "message": event.text})


async def _read_events(node: Node, sandbox_id: str) -> list[journal.Event]:
    """Bring a sandbox's log up to date, and read it. The log outlasts the sandbox."""
    if instance := node.sandboxes.find_instance(sandbox_id):
        await instance.observer.record()
    events = await node.store.database.run(journal.read, sandbox_id)
    if not events:
        await node.sandboxes.get(sandbox_id)
    return events


@router.get("/sandboxes/{sandbox_id}/logs")
async def logs(node: ThisNode, sandbox_id: str, start: int = 0, limit: Count = 1000) -> LogsV1:
    """Read a sandbox's log from a Unix time in milliseconds."""
    events = [event for event in await _read_events(node, sandbox_id) if event.time >= start * 1000]
    return {
        "logs": [
            {"timestamp": rfc3339(event.time), "line": _as_json_line(event)}
            for event in events[:limit]
        ],
        "logEntries": list(map(_describe_event, events[:limit])),
    }


@router.get("/v2/sandboxes/{sandbox_id}/logs")
async def paged_logs(
    node: ThisNode,
    sandbox_id: str,
    cursor: int | None = None,
    limit: Count = 1000,
    direction: Literal["forward", "backward"] = "forward",
    level: Literal["debug", "info", "warn", "error"] = "debug",
    search: str = "",
) -> Logs:
    """Search a sandbox's log, either way from a Unix time in milliseconds."""
    step = 1 if direction == "forward" else -1
    events = [
        event
        for event in (await _read_events(node, sandbox_id))[::step]
        if (cursor is None or (event.time // 1000 - cursor) * step >= 0) and search in event.text
    ]
    # Every event has the level "info".
    shown = events[:limit] if level in ("debug", "info") else []
    return {"logs": list(map(_describe_event, shown))}


@router.get("/sandboxes/{sandbox_id}/network/refusals")
async def refusals(node: ThisNode, sandbox_id: str) -> list[Refusal]:
    """List the destinations that a sandbox's network policy has refused."""
    await _read_events(node, sandbox_id)
    found = await node.store.database.run(journal.refusals_of, sandbox_id)
    return [{"destination": destination, "count": count} for destination, count in found]
