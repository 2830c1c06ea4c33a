"""A client of E2B's protocol for port 49983: one sandbox's commands and files."""

import base64
import contextlib
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from agentenv.cli import lookup
from agentenv.cli.client import Json, Refusal, Reply, Server, route
from agentenv.errors import Conflict, InvalidRequest

_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_KEEPALIVE_SECONDS = 30
# What the guest's signals are called, from 1 on. This host may number them otherwise.
_SIGNALS = (
    *("hangup", "interrupt", "quit", "illegal instruction", "trace/breakpoint trap", "aborted"),
    *("bus error", "floating point exception", "killed", "user defined signal 1"),
    *("segmentation fault", "user defined signal 2", "broken pipe", "alarm clock", "terminated"),
)


@dataclass(frozen=True)
class Launch:
    arguments: tuple[str, ...]
    cwd: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: int | None = None
    with_input: bool = False
    # Its columns and rows.
    terminal: tuple[int, int] | None = None
    tag: str | None = None


def _terminal(size: tuple[int, int]) -> Json:
    return {"size": {"cols": size[0], "rows": size[1]}}


@dataclass(frozen=True)
class Guest:
    server: Server
    sandbox_id: str
    token: str | None
    user: str | None = None

    def __post_init__(self) -> None:
        # The protocol would drop the group without a word.
        if self.user and ":" in self.user:
            raise InvalidRequest("--user takes a name or a number; leave out the group")

    @classmethod
    def of(cls, server: Server, sandbox: Json, user: str | None = None) -> Self:
        return cls(server, sandbox["sandboxID"], sandbox.get("envdAccessToken"), user)

    @classmethod
    def find(cls, typed: str, user: str | None = None) -> Self:
        server = Server()
        sandbox = server.get(route("/sandboxes/{}", found := lookup.sandbox_id(server, typed)))
        if sandbox["state"] == "paused" and not sandbox["lifecycle"]["autoResume"]:
            raise Conflict(f"sandbox {found} is paused; run `aenv resume {found}`")
        return cls.of(server, sandbox, user)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"E2b-Sandbox-Id": self.sandbox_id, "E2b-Sandbox-Port": "49983"}
        if self.user:
            headers["Authorization"] = f"Basic {base64.b64encode(self.user.encode()).decode()}"
        return headers | ({"X-Access-Token": self.token} if self.token else {})

    def request(
        self, method: str, path: str, body: bytes | Iterable[bytes] | None = None, **headers: str
    ) -> contextlib.AbstractContextManager[Reply]:
        return self.server.request(method, path, body, self.headers | headers)

    def call(self, method: str, **message: object) -> Json:
        kind = {"Content-Type": "application/json"}
        with self.request("POST", f"/{method}", json.dumps(message).encode(), **kind) as reply:
            return reply.json()

    def stat(self, path: str) -> Json:
        """None if there is no such file."""
        try:
            return self.call("filesystem.Filesystem/Stat", path=path)["entry"]
        except Refusal as refusal:
            if refusal.code != 404:
                raise
            return None

    @contextlib.contextmanager
    def _follow(self, method: str, message: Json, seconds: int | None) -> Iterator["Command"]:
        content = json.dumps(message).encode()
        headers = {
            "Content-Type": "application/connect+json",
            "Keepalive-Ping-Interval": str(_KEEPALIVE_SECONDS),
            "Connect-Timeout-Ms": str((seconds or 0) * 1000),
        }
        body = _ENVELOPE.pack(0, len(content)) + content
        with self.request("POST", f"/process.Process/{method}", body, **headers) as reply:
            yield Command(self, reply)

    def start(self, launch: Launch) -> contextlib.AbstractContextManager["Command"]:
        """Leaving the context leaves the command running."""
        program, *arguments = launch.arguments
        process = {"cmd": program, "args": arguments, "envs": launch.environment, "cwd": launch.cwd}
        message = {"process": process, "stdin": launch.with_input, "tag": launch.tag}
        terminal = {"pty": _terminal(launch.terminal)} if launch.terminal else {}
        return self._follow("Start", message | terminal, launch.seconds)

    def attach(self, pid: int) -> contextlib.AbstractContextManager["Command"]:
        return self._follow("Connect", {"process": {"pid": pid}}, None)


class Command:
    def __init__(self, guest: Guest, reply: Reply) -> None:
        self._guest, self._reply = guest, reply
        # As a shell would give it, once the output has ended.
        self.status: int | None = None
        # The server's words, if there is more to the end than a status.
        self.remark: str | None = None
        self.pid: int = self._event()["start"]["pid"]

    def _event(self) -> Json:
        if len(header := self._reply.read(_ENVELOPE.size)) < _ENVELOPE.size:
            raise Refusal("unavailable", "the server has broken off the command's output")
        flags, size = _ENVELOPE.unpack(header)
        message = json.loads(self._reply.read(size))
        if flags & _END_OF_STREAM:
            raise Refusal(message["error"]["code"], message["error"]["message"])
        return message["event"]

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Each piece, after "stdout", "stderr" or "pty"."""
        while "end" not in (event := self._event()):
            for stream, data in event.get("data", {}).items():
                yield stream, base64.b64decode(data)
        end = event["end"]
        name = end["status"].removeprefix("signal: ")
        signalled = 129 + _SIGNALS.index(name) if name in _SIGNALS else 255
        self.status = end["exitCode"] if end["exited"] else signalled
        if not end["exited"] or end.get("error", end["status"]) != end["status"]:
            self.remark = end["error"]

    def _call(self, method: str, **message: object) -> None:
        self._guest.call(f"process.Process/{method}", process={"pid": self.pid}, **message)

    def send(self, stream: str, data: bytes) -> None:
        self._call("SendInput", input={stream: base64.b64encode(data).decode()})

    def close_input(self) -> None:
        self._call("CloseStdin")

    def resize(self, size: tuple[int, int]) -> None:
        self._call("Update", pty=_terminal(size))

    def kill(self) -> None:
        self._call("SendSignal", signal="SIGNAL_SIGKILL")
