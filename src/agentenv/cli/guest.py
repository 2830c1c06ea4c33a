"""The client of envd's API, through which `aenv` reaches a sandbox's processes and files."""

import base64
import contextlib
import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from agentenv.client import ApiError, Body, Client, Json, Response
from agentenv.errors import InvalidRequest

_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_KEEPALIVE_SECONDS = 30
# The names of the guest's signals, from 1 on. This host may number them otherwise.
_SIGNALS = (
    *("hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted"),
    *("bus error", "floating point exception", "killed", "user defined signal 1"),
    *("segmentation fault", "user defined signal 2", "broken pipe", "alarm clock", "terminated"),
    *("stack fault", "child exited", "continued", "stopped (signal)", "stopped"),
    *("stopped (tty input)", "stopped (tty output)", "urgent i/o condition"),
    *("cpu time limit exceeded", "file size limit exceeded", "virtual timer expired"),
    *("profiling timer expired", "window changed", "i/o possible", "power failure"),
    "bad system call",
)


@dataclass(frozen=True)
class CommandSpec:
    """A command to start in a sandbox. `seconds` is its timeout."""

    arguments: tuple[str, ...]
    cwd: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: int | None = None
    with_input: bool = False
    # The terminal's columns and rows, or None for pipes.
    terminal: tuple[int, int] | None = None
    tag: str | None = None
    # With this, `user:group` is possible, and a missing program is an error.
    exact_user: str | None = None


def _pty_message(size: tuple[int, int]) -> Json:
    return {"size": {"cols": size[0], "rows": size[1]}}


@dataclass(frozen=True)
class Guest:
    """One sandbox, as seen by one of its users."""

    client: Client
    sandbox_id: str
    token: str | None
    user: str | None = None

    def __post_init__(self) -> None:
        # The protocol would drop the group without a word.
        if self.user and ":" in self.user:
            raise InvalidRequest("--user takes a name or a number; leave out the group")

    @classmethod
    def of(cls, client: Client, sandbox: Json, user: str | None = None) -> Self:
        """Build one from the control API's description of a sandbox."""
        return cls(client, sandbox["sandboxID"], sandbox.get("envdAccessToken"), user)

    @property
    def headers(self) -> dict[str, str]:
        """The headers that route a request to this sandbox's envd, and authorise it."""
        headers = {"E2b-Sandbox-Id": self.sandbox_id, "E2b-Sandbox-Port": "49983"}
        if self.user:
            headers["Authorization"] = f"Basic {base64.b64encode(self.user.encode()).decode()}"
        return headers | ({"X-Access-Token": self.token} if self.token else {})

    def stream(
        self, method: str, path: str, body: Body = None, **headers: str
    ) -> contextlib.AbstractContextManager[Response]:
        """Make a request to envd."""
        return self.client.stream(method, path, body, self.headers | headers)

    def call(self, method: str, **message: object) -> Json:
        """Make a unary Connect call, such as "process.Process/List"."""
        kind = {"Content-Type": "application/json"}
        with self.stream("POST", f"/{method}", json.dumps(message).encode(), **kind) as response:
            return response.json()

    def stat(self, path: str) -> Json:
        """Describe a file, or return None if there is none."""
        try:
            return self.call("filesystem.Filesystem/Stat", path=path)["entry"]
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    @contextlib.contextmanager
    def _open_command(self, method: str, message: Json, seconds: int | None) -> Iterator["Command"]:
        content = json.dumps(message).encode()
        headers = {
            "Content-Type": "application/connect+json",
            "Keepalive-Ping-Interval": str(_KEEPALIVE_SECONDS),
            "Connect-Timeout-Ms": str((seconds or 0) * 1000),
        }
        body = _ENVELOPE.pack(0, len(content)) + content
        with self.stream("POST", f"/process.Process/{method}", body, **headers) as response:
            yield Command(self, response)

    def start(self, spec: CommandSpec) -> contextlib.AbstractContextManager["Command"]:
        """Start a command. Leaving the context leaves it running."""
        program, *arguments = spec.arguments
        process = {"cmd": program, "args": arguments, "envs": spec.environment, "cwd": spec.cwd}
        message = {"process": process, "stdin": spec.with_input, "tag": spec.tag}
        if spec.exact_user:
            message |= {"user": spec.exact_user, "requireProgram": True}
        terminal = {"pty": _pty_message(spec.terminal)} if spec.terminal else {}
        return self._open_command("Start", message | terminal, spec.seconds)

    def attach(self, which: int | str) -> contextlib.AbstractContextManager["Command"]:
        """Follow a command that has been started, by its pid or its tag."""
        selector = {"tag" if isinstance(which, str) else "pid": which}
        return self._open_command("Connect", {"process": selector}, None)


class Command:
    """A running command, and the stream of its events."""

    def __init__(self, guest: Guest, response: Response) -> None:
        self._guest = guest
        self._response = response
        # The exit status as a shell would give it, once the output has ended.
        self.status: int | None = None
        # The server's description of the end, if a status does not tell it all.
        self.detail: str | None = None
        self.pid: int = self._read_event()["start"]["pid"]

    def _read_event(self) -> Json:
        header = self._response.read(_ENVELOPE.size)
        if len(header) < _ENVELOPE.size:
            raise ApiError("unavailable", "the server has broken off the command's output")
        flags, size = _ENVELOPE.unpack(header)
        message = json.loads(self._response.read(size))
        if flags & _END_OF_STREAM:
            raise ApiError(message["error"]["code"], message["error"]["message"])
        return message["event"]

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Yield ("stdout", "stderr" or "pty", data) until the command ends."""
        event = self._read_event()
        while "end" not in event:
            for stream, data in event.get("data", {}).items():
                yield stream, base64.b64decode(data)
            event = self._read_event()
        end = event["end"]
        name = end["status"].removeprefix("signal: ")
        signalled = 129 + _SIGNALS.index(name) if name in _SIGNALS else 255
        self.status = end["exitCode"] if end["exited"] else signalled
        if not end["exited"] or end.get("error", end["status"]) != end["status"]:
            self.detail = end["error"]

    def _call(self, method: str, **message: object) -> None:
        self._guest.call(f"process.Process/{method}", process={"pid": self.pid}, **message)

    def send(self, stream: str, data: bytes) -> None:
        """Write to the command's "stdin" or "pty"."""
        self._call("SendInput", input={stream: base64.b64encode(data).decode()})

    def close_input(self) -> None:
        """Close the command's stdin."""
        self._call("CloseStdin")

    def resize(self, size: tuple[int, int]) -> None:
        """Set the columns and rows of the command's terminal."""
        self._call("Update", pty=_pty_message(size))

    def kill(self) -> None:
        """Send the command SIGKILL."""
        self._call("SendSignal", signal="SIGNAL_SIGKILL")
