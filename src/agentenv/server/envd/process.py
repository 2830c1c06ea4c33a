"""E2B's `process.Process` service."""

import base64
import signal
from typing import Annotated, Literal

from pydantic import Field, ValidationError
from starlette.types import ASGIApp, Scope

from agentenv.config.validation import explained
from agentenv.errors import GuestUnreachable, InvalidRequest
from agentenv.runtime.guest import commands
from agentenv.server.envd import messages
from agentenv.server.envd.call import Call, Route
from agentenv.server.envd.process_stream import ProcessStream
from agentenv.server.envd.streams import ServerStream
from agentenv.server.http.bodies import Body, Environment, Text

START = "POST", "/process.Process/Start"
CONNECT = "POST", "/process.Process/Connect"

# The SDKs send all of one `send_stdin` as one message, in base64.
_MAX_INPUT_MESSAGE_BYTES = 256 << 20
_SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}


class Config(Body):
    """A program with its arguments, variables and working directory."""

    cmd: Annotated[Text, Field(min_length=1)]
    args: list[Text] = Field(default_factory=list)
    envs: Environment = Field(default_factory=dict)
    cwd: Text | None = None


class Label(Body):
    """What `List` says of a command. envd keeps it while the command runs."""

    config: Config
    tag: Text | None = None


class Size(Body):
    """A terminal's size in characters."""

    cols: Annotated[int, Field(ge=0, le=65535)] = 0
    rows: Annotated[int, Field(ge=0, le=65535)] = 0


class Terminal(Body):
    """The pseudo-terminal that a command runs in."""

    size: Size = Size()

    @property
    def columns_and_rows(self) -> tuple[int, int]:
        """The size, in the order that envd takes it."""
        return self.size.cols, self.size.rows


class StartRequest(Body):
    """A request to start a command."""

    process: Config
    pty: Terminal | None = None
    tag: Text | None = None
    stdin: bool = True
    # These two are not E2B's. The user may be `user:group`, which Basic authentication cannot say.
    user: Text | None = None
    require_program: bool = False


class Selector(Body):
    """The pid or the tag of a command."""

    pid: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    tag: Text | None = None


class SelectRequest(Body):
    """A request about a command that has been started."""

    process: Selector

    @property
    def selector(self) -> commands.Selector:
        """The command's tag if one is given, and else its pid."""
        if self.process.tag:
            return self.process.tag
        if self.process.pid is None:
            raise InvalidRequest("process must have a pid or a tag")
        return self.process.pid


class Input(Body):
    """Bytes in base64, for a command's stdin or for its terminal."""

    stdin: Annotated[str, Field(max_length=_MAX_INPUT_MESSAGE_BYTES)] = ""
    pty: str | None = None


class InputRequest(SelectRequest):
    """A request to write to a command."""

    input: Input


class InputData(Body):
    """One piece of a stream of input."""

    input: Input


class InputEvent(Body):
    """A message of a stream of input: first the command, then pieces and keepalives."""

    start: SelectRequest | None = None
    data: InputData | None = None


class UpdateRequest(SelectRequest):
    """A request to resize a command's terminal."""

    pty: Terminal | None = None


class SignalRequest(SelectRequest):
    """A request to signal a command. E2B has only the two names, and no `leaderOnly`."""

    signal: Annotated[
        Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"] | Annotated[int, Field(ge=1, le=64)],
        explained("must be SIGNAL_SIGKILL, SIGNAL_SIGTERM, or a number from 1 to 64"),
    ]
    leader_only: bool = False


async def start(call: Call) -> ASGIApp:
    """Start a command, and stream its output."""
    request = await call.streamed_message(StartRequest)
    config = request.process
    spec = commands.CommandSpec(
        arguments=[config.cmd, *config.args],
        environment=call.environment | config.envs,
        user=request.user or call.user,
        directory=config.cwd or call.defaults.workdir,
        directory_must_exist=bool(config.cwd) or call.defaults.requires_workdir(call.user),
        with_input=request.stdin,
        timeout_ms=call.timeout_ms,
        tag=request.tag or "",
        label=Label(config=config, tag=request.tag).model_dump_json(exclude_none=True),
        terminal=request.pty.columns_and_rows if request.pty else None,
        program_must_exist=request.require_program,
    )
    return ProcessStream(call, commands.start(call.envd, spec), spec, config.envs)


async def connect(call: Call) -> ASGIApp:
    """Stream the output of a command that another request has started."""
    request = await call.streamed_message(SelectRequest)
    return ProcessStream(call, commands.attach(call.envd, request.selector), None, {})


async def update(call: Call) -> ASGIApp:
    """Resize a command's terminal."""
    request = await call.message(UpdateRequest)
    if request.pty:
        await commands.resize(call.envd, request.selector, request.pty.columns_and_rows)
    return call.reply({})


async def list_processes(call: Call) -> ASGIApp:
    """List the running commands that clients have started."""
    await call.message(Body)
    try:
        processes = [
            {"pid": pid, **Label.model_validate_json(label).model_dump(exclude_none=True)}
            for pid, label in await commands.list_commands(call.envd)
            if label
        ]
    except ValidationError as error:
        raise GuestUnreachable("envd's list of commands is malformed") from error
    return call.reply({"processes": processes})


async def _write_input(call: Call, selector: commands.Selector, given: Input) -> None:
    try:
        # Protobuf's JSON allows either alphabet, with or without padding.
        text = (given.pty or given.stdin).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise InvalidRequest("the input is not base64") from None
    await commands.send_input(call.envd, selector, data, terminal=given.pty is not None)


async def send_input(call: Call) -> ASGIApp:
    """Write to a command's stdin or terminal."""
    request = await call.message(InputRequest, _MAX_INPUT_MESSAGE_BYTES)
    await _write_input(call, request.selector, request.input)
    return call.reply({})


class _InputStream(ServerStream):
    """The response that reads a client's stream of input, and answers at its end."""

    async def run(self, scope: Scope) -> None:
        selector = None
        async for event in self._call.streamed_messages(InputEvent):
            if event.start:
                selector = event.start.selector
            if event.data:
                if selector is None:
                    raise InvalidRequest("the stream must begin with a start event")
                await _write_input(self._call, selector, event.data.input)
        await self.send({}, is_last=True)


async def stream_input(call: Call) -> ASGIApp:
    """Write a stream of input to a command, in order."""
    return _InputStream(call, {})


async def close_stdin(call: Call) -> ASGIApp:
    """Close a command's stdin."""
    await commands.close_input(call.envd, (await call.message(SelectRequest)).selector)
    return call.reply({})


async def send_signal(call: Call) -> ASGIApp:
    """Send a command a signal."""
    request = await call.message(SignalRequest)
    number = _SIGNALS[request.signal] if isinstance(request.signal, str) else request.signal
    await commands.send_signal(call.envd, request.selector, number, leader_only=request.leader_only)
    return call.reply({})


_SERVICE = "/process.Process"
ROUTES = {
    START: Route(start, messages.StartCommand, messages.CommandUpdate),
    CONNECT: Route(connect, messages.SelectCommand, messages.CommandUpdate),
    ("POST", f"{_SERVICE}/List"): Route(list_processes, messages.Empty, messages.CommandList),
    ("POST", f"{_SERVICE}/Update"): Route(update, messages.ResizeTerminal),
    ("POST", f"{_SERVICE}/SendInput"): Route(send_input, messages.CommandInput),
    ("POST", f"{_SERVICE}/StreamInput"): Route(stream_input, messages.InputEvent),
    ("POST", f"{_SERVICE}/CloseStdin"): Route(close_stdin, messages.SelectCommand),
    ("POST", f"{_SERVICE}/SendSignal"): Route(send_signal, messages.SignalCommand),
}
