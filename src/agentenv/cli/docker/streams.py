"""The routes that follow a container's processes: attach, logs, wait and exec."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import secrets
from collections.abc import Iterator

from agentenv.cli.docker import lifecycle, options, processes
from agentenv.cli.docker.engine import Engine, handles, in_background, is_running
from agentenv.cli.docker.http import (
    STDERR,
    STDOUT,
    ClientGone,
    DockerError,
    Request,
    field,
    frame,
    stream_type,
)
from agentenv.cli.docker.processes import MAIN, NotStarted, Process
from agentenv.cli.docker.state import Entry, LogReader, timestamp
from agentenv.cli.guest import CommandSpec
from agentenv.client import Json
from agentenv.errors import AenvError

_ENDS = "die", "destroy"


@contextlib.contextmanager
def _watching(engine: Engine, name: str) -> Iterator[tuple[Json, int, LogReader]]:
    """Yield a container, the number of the last event that it reflects, and its log's beginning."""
    container = engine.container(name)
    # Its log stays for as long as this lock is held, even if the container is removed.
    readers = engine.store.locked(f"containers/{container['Id']}/readers", fcntl.LOCK_SH)
    with engine.using(container), readers:
        with engine.store.transaction():
            container, after = engine.container(container["Id"]), engine.store.last_event()
        yield container, after, LogReader(engine.store.directory_of(container["Id"]))


def _until_its_end(
    engine: Engine, container: Json, after: int, reader: LogReader, request: Request
) -> Iterator[Entry]:
    for event in engine.events_of(container, after, request):
        yield from reader.entries()
        if event and event["Action"] in _ENDS:
            return


def _streams(request: Request) -> set[int]:
    return {
        number for number, name in ((STDOUT, "stdout"), (STDERR, "stderr")) if request.flag(name)
    }


def _until_detached(request: Request, keys: bytes) -> Iterator[bytes]:
    """Yield a terminal's input, and hang up when the user types these keys."""
    held = b""
    for piece in request.input():
        held += piece
        if held == keys:
            request.hang_up()
            return
        if not keys.startswith(held):
            yield held
            held = b""


def _feed_main(engine: Engine, container: Json, after: int, request: Request, keys: bytes) -> None:
    config = container["Config"]
    if not is_running(container):
        actions = (
            event["Action"] for event in engine.events_of(container, after, request) if event
        )
        try:
            if next(action for action in actions if action in ("start", "destroy")) == "destroy":
                return
        except ClientGone:
            return
    pieces = _until_detached(request, keys) if config["Tty"] else request.input()
    guest, closes = engine.guest(container), config["StdinOnce"]
    try:
        processes.feed(guest, MAIN, pieces, is_terminal=config["Tty"], closes=closes)
    except AenvError:
        # Its input is cut, and its client must not go on waiting for an answer to all of it.
        if not engine.wait_for_exit(engine.store.get("container", container["Id"]) or container, 1):
            request.hang_up()
            raise


@handles("POST", "/containers/{}/attach")
def attach(engine: Engine, request: Request, name: str) -> None:
    """Join a client to the main process's streams, until the run that is on or comes next ends."""
    with _watching(engine, name) as (container, after, reader):
        if container["State"]["Status"] == "paused":
            raise DockerError(
                409, f"container {name} is paused, unpause the container before attach"
            )
        keys = options.detach_keys(request.text("detachKeys"))
        config, streams = container["Config"], _streams(request)
        if not request.flag("logs"):
            for _ in reader.entries(with_data=False):
                continue
        request.hijack(is_terminal=config["Tty"])
        if request.flag("stdin") and config["OpenStdin"]:
            in_background(_feed_main, engine, container, after, request, keys)
        entries = reader.entries()
        if request.flag("stream"):
            entries = _until_its_end(engine, container, after, reader, request)
        for entry in entries:
            if entry.stream in streams:
                request.write(frame(entry.stream, entry.data, is_terminal=config["Tty"]))


def _lines(entry: Entry, mid_line: set[int]) -> Iterator[tuple[bytes, bool]]:
    """Split an entry after each newline. Yield each part, and whether it begins a line."""
    *whole, rest = entry.data.split(b"\n")
    for part in filter(None, [*(line + b"\n" for line in whole), rest]):
        yield part, entry.stream not in mid_line
        mid_line.add(entry.stream)
        if part.endswith(b"\n"):
            mid_line.remove(entry.stream)


def _count_lines(reader: LogReader) -> int:
    mid_line: set[int] = set()
    return sum(begins for entry in reader.entries() for _, begins in _lines(entry, mid_line))


@handles("GET", "/containers/{}/logs")
def logs(engine: Engine, request: Request, name: str) -> None:
    """Stream what a container's main process has printed."""
    streams, is_stamped = _streams(request), request.flag("timestamps")
    if not streams:
        raise DockerError(400, "Bad parameters: you must choose at least one stream")
    tail = int(request.text("tail")) if request.text("tail").isdecimal() else None
    since, until = request.number("since") * 10**9, (request.number("until") or math.inf) * 10**9
    with _watching(engine, name) as (container, after, reader):
        is_terminal, unwanted = container["Config"]["Tty"], 0
        if tail is not None:
            unwanted = _count_lines(LogReader(engine.store.directory_of(container["Id"]))) - tail
        entries = reader.entries()
        if request.flag("follow") and is_running(container):
            entries = _until_its_end(engine, container, after, reader, request)
        mid_line: set[int] = set()
        with request.streaming(stream_type(is_terminal=is_terminal)) as write:
            for entry in itertools.takewhile(lambda each: each.nanoseconds <= until, entries):
                stamp = f"{timestamp(entry.nanoseconds)} ".encode() if is_stamped else b""
                frames = []
                # Clients take each frame for a line.
                for line, begins in _lines(entry, mid_line):
                    unwanted -= begins
                    if unwanted < 0 and entry.stream in streams and entry.nanoseconds >= since:
                        shown = stamp + line if begins else line
                        frames.append(frame(entry.stream, shown, is_terminal=is_terminal))
                if frames:
                    write(b"".join(frames))


@handles("POST", "/containers/{}/wait")
def wait(engine: Engine, request: Request, name: str) -> None:
    """Answer with a container's exit code, once it is not running, ends next, or is removed."""
    condition = request.text("condition") or "not-running"
    if condition not in ("not-running", "next-exit", "removed"):
        raise DockerError(400, f'invalid condition: "{condition}"')
    # Clients start the container only once they have the answer's head.
    with (
        _watching(engine, name) as (container, after, _),
        request.streaming("application/json") as write,
    ):
        code, error = container["State"]["ExitCode"], container["State"]["Error"]
        if condition != "not-running" or is_running(container):
            awaited = ("destroy",) if condition == "removed" else _ENDS
            events = filter(None, engine.events_of(container, after, request))
            end = next(event for event in events if event["Action"] in awaited)["Actor"]
            code, error = int(end["Attributes"]["exitCode"]), end["Attributes"]["error"]
        # A start's error has been its own request's answer.
        is_lost = error.startswith(lifecycle.WAS_LOST)
        answer = {"StatusCode": code, **({"Error": {"Message": error}} if is_lost else {})}
        write(json.dumps(answer).encode() + b"\n")


def _resize(engine: Engine, request: Request, container: Json, tag: str) -> None:
    if container["State"]["Status"] != "running":
        raise lifecycle.not_running(container)
    processes.resize(
        engine.guest(container), tag, int(request.number("w")), int(request.number("h"))
    )


@handles("POST", "/containers/{}/resize")
def resize(engine: Engine, request: Request, name: str) -> None:
    """Set the size of the main process's terminal."""
    _resize(engine, request, engine.container(name), MAIN)


# Further processes.


def _require_running(container: Json) -> None:
    if container["State"]["Status"] == "paused":
        way = "unpause the container before exec"
        raise DockerError(409, f"Container {container['Name']} is paused, {way}")
    if container["State"]["Status"] != "running":
        raise lifecycle.not_running(container)


@handles("POST", "/containers/{}/exec", 201)
def create_exec(engine: Engine, request: Request, name: str) -> Json:
    """Record a process that is to run in a container."""
    container, given = engine.container(name), request.json()
    _require_running(container)
    config, arguments = container["Config"], options.words(given, "Cmd")
    if not arguments:
        raise DockerError(400, "No exec command specified")
    if field(given, "Privileged", bool) and not container["HostConfig"].get("Privileged"):
        raise DockerError(400, "aenv docker cannot run one exec privileged; run the container so")
    is_terminal = field(given, "Tty", bool)
    terminal = {"TERM": "xterm"} | options.variables(config["Env"]) if is_terminal else {}
    record = {
        "Id": secrets.token_hex(32),
        "ContainerID": container["Id"],
        **{
            f"Open{end}": field(given, f"Attach{end}", bool)
            for end in ("Stdin", "Stdout", "Stderr")
        },
        "Running": False,
        "ExitCode": None,
        "Pid": 0,
        # The rest is not in Docker's. "Follower" is the pid of the `aenv docker` that started it.
        "Arguments": arguments,
        "User": field(given, "User", str) or config["User"],
        "Directory": field(given, "WorkingDir", str) or config["WorkingDir"] or "/",
        "Variables": terminal | options.variables(field(given, "Env", list, str)),
        "Terminal": processes.terminal_of(given, is_terminal),
        "DetachKeys": list(options.detach_keys(field(given, "DetachKeys", str))),
        "Follower": None,
        "Error": None,
    }
    engine.store.put("exec", record, parent=container["Id"])
    return {"Id": record["Id"]}


def _exec(engine: Engine, exec_id: str) -> Json:
    if record := engine.store.get("exec", exec_id):
        return record
    raise DockerError(404, f"No such exec instance: {exec_id}")


def _note(engine: Engine, record: Json, **changes: object) -> None:
    with engine.store.changing("exec", record["Id"]) as current:
        if current:
            current.update(changes)


def _follow(engine: Engine, record: Json, process: Process, request: Request | None) -> None:
    """Pass on a process's output for as long as its client listens, and record its end."""
    wanted = {STDOUT: record["OpenStdout"], STDERR: record["OpenStderr"]}
    try:
        for stream, data in process.output():
            try:
                if request and wanted[stream]:
                    request.write(frame(stream, data, is_terminal=request.is_terminal))
            except ClientGone:
                request = None
    except AenvError as error:
        _fail(engine, record, error, request)
    else:
        _note(engine, record, Running=False, ExitCode=process.exit_code)


def _fail(engine: Engine, record: Json, error: AenvError, request: Request | None) -> None:
    """Record that an exec has no exit code. Whoever asks for one gets this error instead."""
    _note(engine, record, Running=False, Error=f"the exec was lost: {error}")
    if request:
        request.write(
            frame(STDERR, f"aenv docker: {error}\n".encode(), is_terminal=request.is_terminal)
        )


def _feed_exec(engine: Engine, container: Json, record: Json, request: Request) -> None:
    guest, is_terminal = engine.guest(container), bool(record["Terminal"])
    pieces = (
        _until_detached(request, bytes(record["DetachKeys"])) if is_terminal else request.input()
    )
    try:
        processes.feed(guest, record["Id"], pieces, is_terminal=is_terminal, closes=True)
    except AenvError as error:
        current = engine.store.get("exec", record["Id"])
        if current and current["Running"]:
            _note(engine, record, Error=f"some of the exec's input was lost: {error}")
            request.hang_up()


@handles("POST", "/exec/{}/start")
def start_exec(engine: Engine, request: Request, exec_id: str) -> None:
    """Run a process, with no shell. Unless it is detached, the connection becomes its streams."""
    given, record = request.json(), _exec(engine, exec_id)
    container = engine.container(record["ContainerID"])
    _require_running(container)
    with engine.store.changing("exec", exec_id) as current:
        if not current or current["Follower"]:
            raise DockerError(409, f"exec command {exec_id} has already run")
        # Its variables may be secrets.
        current.update(Running=True, Follower=os.getpid(), Variables={})
    size = processes.terminal_of(given, bool(record["Terminal"] and given.get("ConsoleSize")))
    is_detached = field(given, "Detach", bool)
    spec = CommandSpec(
        tuple(record["Arguments"]),
        record["Directory"],
        record["Variables"],
        with_input=record["OpenStdin"] and not is_detached,
        terminal=size or record["Terminal"],
        tag=exec_id,
        exact_user=record["User"] or "root",
    )
    process = Process(engine, container, exec_id)
    with engine.using(container):
        try:
            _note(engine, record, Pid=process.start(spec))
        except NotStarted as error:
            _note(engine, record, Running=False, ExitCode=error.exit_code)
            message = f"OCI runtime exec failed: exec failed: {error}"
            if is_detached:
                raise DockerError(400, message) from None
            request.hijack(is_terminal=field(given, "Tty", bool))
            request.write(frame(STDOUT, f"{message}\r\n".encode(), is_terminal=request.is_terminal))
            return
        except AenvError as error:
            _fail(engine, record, error, None)
            raise DockerError(500, str(error)) from None
        if is_detached:
            in_background(_follow, engine, record, process, None)
            return
        with contextlib.suppress(ClientGone):
            request.hijack(is_terminal=field(given, "Tty", bool))
        if spec.with_input:
            in_background(_feed_exec, engine, container, record, request)
        _follow(engine, record, process, request)


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        os.kill(pid, 0)
        return True
    return False


@handles("GET", "/exec/{}/json")
def inspect_exec(engine: Engine, _request: Request, exec_id: str) -> Json:
    """Describe a process. "Pid" is the guest's, so that a `kill` in the container finds it."""
    record = _exec(engine, exec_id)
    if record["Error"]:
        raise DockerError(500, record["Error"])
    if record["Running"] and not _is_alive(record["Follower"]):
        _note(engine, record, Follower=os.getpid())
        process = Process(engine, engine.container(record["ContainerID"]), exec_id)
        in_background(_follow, engine, record, process, None)
    program, *arguments = record["Arguments"]
    config = {"entrypoint": program, "arguments": arguments, "user": record["User"]}
    shown = "ContainerID", "OpenStdin", "OpenStdout", "OpenStderr", "Running", "ExitCode", "Pid"
    return {
        "ID": exec_id,
        **{key: record[key] for key in shown},
        "ProcessConfig": config | {"tty": bool(record["Terminal"]), "privileged": False},
    }


@handles("POST", "/exec/{}/resize")
def resize_exec(engine: Engine, request: Request, exec_id: str) -> None:
    """Set the size of a process's terminal."""
    _resize(engine, request, engine.container(_exec(engine, exec_id)["ContainerID"]), exec_id)
