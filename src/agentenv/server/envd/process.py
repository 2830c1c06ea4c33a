"""E2B's `process.Process` service."""

import base64
import signal
from typing import Annotated, Literal

from pydantic import Field, ValidationError
from starlette.types import ASGIApp, Scope

from agentenv.errors import GuestUnreachable, InvalidRequest
from agentenv.runtime.guest import commands
from agentenv.server.envd.call import Call, Route
from agentenv.server.envd.process_stream import ProcessStream
from agentenv.server.envd.streams import ServerStream
from agentenv.server.http.bodies import Body, Environment, Text

START = "POST", "/process.Process/Start"

_SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}


class Config(Body):
    cmd: Annotated[Text, Field(min_length=1)]
    args: list[Text] = Field(default_factory=list)
    envs: Environment = Field(default_factory=dict)
    cwd: Text | None = None


class Label(Body):
    """What `List` says of a command, which envd keeps meanwhile."""

    config: Config
    tag: Text | None = None


class Size(Body):
    cols: Annotated[int, Field(ge=0, le=65535)] = 0
    rows: Annotated[int, Field(ge=0, le=65535)] = 0


class Terminal(Body):
    size: Size = Size()

    @property
    def columns_and_rows(self) -> tuple[int, int]:
        return self.size.cols, self.size.rows


class StartRequest(Body):
    process: Config
    pty: Terminal | None = None
    tag: Text | None = None
    stdin: bool = True


class Selector(Body):
    pid: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    tag: Text | None = None


class Selecting(Body):
    process: Selector

    @property
    def selector(self) -> commands.Selector:
        if self.process.tag:
            return self.process.tag
        if self.process.pid is None:
            raise InvalidRequest("process must have a pid or a tag")
        return self.process.pid


class Input(Body):
    stdin: str = ""
    pty: str | None = None


class InputRequest(Selecting):
    input: Input


class InputData(Body):
    input: Input


class InputEvent(Body):
    start: Selecting | None = None
    data: InputData | None = None


class UpdateRequest(Selecting):
    pty: Terminal | None = None


class SignalRequest(Selecting):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


async def start(call: Call) -> ASGIApp:
    request = await call.streamed_message(StartRequest)
    config = request.process
    launch = commands.CommandSpec(
        arguments=[config.cmd, *config.args],
        environment=call.visit.environment | config.envs,
        user=call.user,
        directory=config.cwd or call.visit.workdir,
        directory_must_exist=bool(config.cwd),
        with_input=request.stdin,
        timeout_ms=call.timeout_ms,
        tag=request.tag or "",
        label=Label(config=config, tag=request.tag).model_dump_json(exclude_none=True),
        terminal=request.pty.columns_and_rows if request.pty else None,
    )
    return ProcessStream(call, commands.start(call.envd, launch), launch)


async def connect(call: Call) -> ASGIApp:
    request = await call.streamed_message(Selecting)
    return ProcessStream(call, commands.attach(call.envd, request.selector), None)


async def update(call: Call) -> ASGIApp:
    if (request := await call.message(UpdateRequest)).pty:
        await commands.resize(call.envd, request.selector, request.pty.columns_and_rows)
    return call.reply({})


async def list_processes(call: Call) -> ASGIApp:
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


async def _feed(call: Call, selector: commands.Selector, given: Input) -> None:
    try:
        # Protobuf's JSON allows either alphabet, with or without padding.
        text = (given.pty or given.stdin).rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise InvalidRequest("the input is not base64") from None
    await commands.send_input(call.envd, selector, data, terminal=given.pty is not None)


async def send_input(call: Call) -> ASGIApp:
    request = await call.message(InputRequest)
    await _feed(call, request.selector, request.input)
    return call.reply({})


class InputStream(ServerStream):
    async def run(self, scope: Scope) -> None:
        selector = None
        async for event in self._call.streamed_messages(InputEvent):
            selector = event.start.selector if event.start else selector
            if event.data:
                if selector is None:
                    raise InvalidRequest("the stream must begin with a start event")
                await _feed(self._call, selector, event.data.input)
        await self.send({}, is_last=True)


async def stream_input(call: Call) -> ASGIApp:
    return InputStream(call, {})


async def close_stdin(call: Call) -> ASGIApp:
    await commands.close_input(call.envd, (await call.message(Selecting)).selector)
    return call.reply({})


async def send_signal(call: Call) -> ASGIApp:
    request = await call.message(SignalRequest)
    number = _SIGNALS[request.signal] if isinstance(request.signal, str) else request.signal
    await commands.send_signal(call.envd, request.selector, number)
    return call.reply({})


ROUTES = {
    START: Route(start, "Start", "ProcessNews"),
    ("POST", "/process.Process/Connect"): Route(connect, "Select", "ProcessNews"),
    ("POST", "/process.Process/List"): Route(list_processes, "Empty", "Processes"),
    ("POST", "/process.Process/Update"): Route(update, "Update"),
    ("POST", "/process.Process/SendInput"): Route(send_input, "SendInput"),
    ("POST", "/process.Process/StreamInput"): Route(stream_input, "StreamInput"),
    ("POST", "/process.Process/CloseStdin"): Route(close_stdin, "Select"),
    ("POST", "/process.Process/SendSignal"): Route(send_signal, "SendSignal"),
}
