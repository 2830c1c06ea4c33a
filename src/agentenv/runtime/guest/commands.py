"""Commands in a guest."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from agentenv import wire
from agentenv.errors import GuestBroken, TooLarge
from agentenv.runtime.guest.client import Channel, EnvdClient
from agentenv.runtime.guest.protocol import Cause, Frame, Request

_INPUT_CHUNK_BYTES = 1 << 20
_MAX_OUTPUT_BYTES = 4 << 20
_FIRST_COMMANDS = 4

# A pid, or the tag that a command was started with.
Selector = int | str


@dataclass(frozen=True)
class CommandSpec:
    """What to run in a guest, and how."""

    arguments: Sequence[str]
    environment: Mapping[str, str]
    user: str
    directory: str = "~"
    # If false, a missing directory means "/".
    directory_must_exist: bool = False
    with_input: bool = False
    # The command's whole session is killed after this much of the guest's running time.
    timeout_ms: int = 0
    tag: str = ""
    # envd does not read it. It is given back by `list_commands`.
    label: str = ""
    # The columns and rows of its terminal, if it has one.
    terminal: tuple[int, int] | None = None
    # If true, a missing program is an error, and not a command that exits with 127.
    program_must_exist: bool = False


@dataclass(frozen=True)
class Output:
    """A chunk of a command's output."""

    # STDOUT, STDERR or TERMINAL.
    stream: Frame
    data: bytes


@dataclass(frozen=True)
class ExitStatus:
    """How a command ended."""

    wait_status: int
    causes: Cause
    task_limit: int

    @property
    def status(self) -> str:
        """The exit code or the signal, in words."""
        if os.WIFEXITED(self.wait_status):
            return f"exit status {os.WEXITSTATUS(self.wait_status)}"
        number = os.WTERMSIG(self.wait_status)
        name = signal.strsignal(number) if number in signal.valid_signals() else None
        return f"signal: {(name or str(number)).lower()}"

    @property
    def shell_code(self) -> int:
        """The exit code as a shell gives it, which for a signal is 128 and its number."""
        if os.WIFEXITED(self.wait_status):
            return os.WEXITSTATUS(self.wait_status)
        return 128 + os.WTERMSIG(self.wait_status)

    @property
    def may_lack_output(self) -> bool:
        """Whether some of the command's output may never reach a client."""
        return bool(self.causes & (Cause.FILTER_LEFT | Cause.OUTPUT_DROPPED))

    def __str__(self) -> str:
        causes = {
            Cause.TIMEOUT: "it reached its timeout",
            Cause.MEMORY: "the sandbox ran out of memory",
            Cause.PROCESSES: f"it reached the limit of {self.task_limit} processes and threads",
            Cause.FORK_BOMB: f"it was a fork bomb, over the limit of {self.task_limit} processes",
            Cause.FILTER_LEFT: "its output may be cut: a filter that it went through has not ended",
            Cause.OUTPUT_DROPPED: "its output is cut: the oldest went while no client was reading",
        }
        named = "; ".join(text for cause, text in causes.items() if cause in self.causes)
        return f"{self.status} ({named})" if named else self.status


class CommandStream:
    """A command's output, as numbered frames.

    envd keeps each frame until `acknowledge` says that a client has it, and holds the command up
    when it keeps too many.
    """

    def __init__(self, envd: EnvdClient, channel: Channel, pid: int, position: int) -> None:
        self.pid = pid
        # The number of the next frame.
        self.position = position
        self._envd = envd
        self._channel = channel

    async def next(self) -> Output | ExitStatus:
        """Wait for the next output, or for the command's end."""
        kind, payload = await self._channel.receive(seconds=None)
        self.position += 1
        if kind in (Frame.STDOUT, Frame.STDERR, Frame.TERMINAL):
            return Output(Frame(kind), payload)
        if kind != Frame.END:
            raise GuestBroken(f"envd sent a frame of kind {kind} as a command's output")
        fields = wire.Fields(payload)
        return ExitStatus(fields.number() & 0xFFFF, Cause(fields.number() & 63), fields.number())

    def acknowledge(self, position: int) -> None:
        """Tell envd that it can drop the frames before `position`."""
        self._envd.note_received(self.pid, position)
        self._channel.post(Frame.RECEIPT, wire.pack(position))

    def report(self) -> None:
        """Record how many frames have been received, for a checkpoint."""
        self._envd.note_received(self.pid, self.position)


def _selector_fields(selector: Selector) -> wire.Field:
    return (0, selector) if isinstance(selector, str) else (selector, "")


@contextlib.asynccontextmanager
async def _follow(
    envd: EnvdClient, request: Request, fields: wire.Field
) -> AsyncIterator[CommandStream]:
    async with envd.open(request, fields) as channel:
        opening = await channel.answer()
        stream = CommandStream(envd, channel, opening.number() & 0xFFFFFFFF, opening.number())
        envd.reporters.add(stream.report)
        try:
            yield stream
        finally:
            envd.reporters.discard(stream.report)


def start(
    envd: EnvdClient, spec: CommandSpec
) -> contextlib.AbstractAsyncContextManager[CommandStream]:
    """Start a command and follow its output. Leaving the context leaves the command running."""
    if envd.first_commands is not None and len(envd.first_commands) < _FIRST_COMMANDS:
        envd.first_commands.append(spec)
    variables = [f"{name}={value}" for name, value in spec.environment.items()]
    if "-l" in spec.arguments[1:3] and "PATH" in spec.environment:
        # For the file that envd puts in /etc/profile.d.
        variables.append(f"AENV_PATH={spec.environment['PATH']}")
    fields = (
        (spec.tag, spec.label, spec.with_input, spec.timeout_ms),
        (spec.user, spec.directory, spec.directory_must_exist),
        (list(spec.arguments), variables),
        (spec.terminal is not None, spec.terminal or ()),
        spec.program_must_exist,
    )
    return _follow(envd, Request.START, fields)


def attach(
    envd: EnvdClient, selector: Selector
) -> contextlib.AbstractAsyncContextManager[CommandStream]:
    """Follow the output of a command that was started earlier."""
    return _follow(envd, Request.ATTACH, _selector_fields(selector))


async def run(envd: EnvdClient, spec: CommandSpec) -> tuple[ExitStatus, bytes]:
    """Run one of the server's own short commands, and return its status and both streams."""
    output = bytearray()
    async with start(envd, spec) as stream:
        event = await stream.next()
        while isinstance(event, Output):
            output += event.data
            if len(output) > _MAX_OUTPUT_BYTES:
                raise TooLarge(f"a short command printed over {_MAX_OUTPUT_BYTES >> 20} MiB")
            stream.acknowledge(stream.position)
            event = await stream.next()
        stream.acknowledge(stream.position)
    return event, bytes(output)


async def list_commands(envd: EnvdClient) -> list[tuple[int, str]]:
    """Return the pid and label of each running command, oldest first."""
    found = []
    async with envd.open(Request.LIST_COMMANDS) as channel:
        fields = await channel.answer()
        while fields:
            found.append((fields.number(), fields.text()))
    return found[::-1]


async def send_input(envd: EnvdClient, selector: Selector, data: bytes, *, terminal: bool) -> None:
    """Write to a command's standard input, or to its terminal."""
    for start in range(0, len(data) or 1, _INPUT_CHUNK_BYTES):
        chunk = data[start : start + _INPUT_CHUNK_BYTES]
        await envd.call(Request.SEND_INPUT, _selector_fields(selector), chunk, terminal)


async def resize(envd: EnvdClient, selector: Selector, size: tuple[int, int]) -> None:
    """Set the columns and rows of a command's terminal."""
    await envd.call(Request.RESIZE, _selector_fields(selector), size)


async def close_input(envd: EnvdClient, selector: Selector) -> None:
    """Close a command's standard input."""
    await envd.call(Request.CLOSE_INPUT, _selector_fields(selector))


async def send_signal(
    envd: EnvdClient, selector: Selector, number: int, *, leader_only: bool = False
) -> None:
    """Send a signal to the command's whole session, or only to its first process."""
    await envd.call(Request.SEND_SIGNAL, _selector_fields(selector), number, leader_only)
