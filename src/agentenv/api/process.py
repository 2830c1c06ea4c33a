"""E2B's `process.Process` service."""

import base64
import signal
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from agentenv.api.bodies import Body, Environment, Text
from agentenv.api.call import Call, Handler
from agentenv.api.process_stream import ProcessStream
from agentenv.errors import GuestUnreachable, InvalidRequest, Unsupported
from agentenv.guest import commands

_DEFAULT_KEEPALIVE_SECONDS = 90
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


class StartRequest(Body):
    process: Config
    pty: dict[str, Any] | None = None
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


class SignalRequest(Selecting):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


def _environment(call: Call, own: dict[str, str]) -> dict[str, str]:
    identity = {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": call.sandbox.id,
        "E2B_TEMPLATE_ID": call.sandbox.spec.template_id,
    }
    return call.defaults.environment | identity | call.sandbox.spec.environment | own


def _keepalive(call: Call) -> int:
    return call.number_header("Keepalive-Ping-Interval", _DEFAULT_KEEPALIVE_SECONDS)


async def start(call: Call) -> ASGIApp:
    request = await call.streamed_message(StartRequest)
    if request.pty is not None:
        raise Unsupported("a terminal (pty)")
    config, timeout_ms = request.process, call.number_header("Connect-Timeout-Ms", 0)
    launch = commands.Launch(
        arguments=[config.cmd, *config.args],
        environment=_environment(call, config.envs),
        user=call.user,
        directory=config.cwd or call.defaults.workdir,
        directory_must_exist=bool(config.cwd),
        with_input=request.stdin,
        timeout_ms=timeout_ms,
        tag=request.tag or "",
        label=Label(config=config, tag=request.tag).model_dump_json(exclude_none=True),
    )
    return ProcessStream(
        commands.start(call.link, launch),
        timeout_ms=timeout_ms,
        keepalive_seconds=_keepalive(call),
        started_it=True,
    )


async def connect(call: Call) -> ASGIApp:
    request = await call.streamed_message(Selecting)
    return ProcessStream(
        commands.attach(call.link, request.selector),
        timeout_ms=call.number_header("Connect-Timeout-Ms", 0),
        keepalive_seconds=_keepalive(call),
        started_it=False,
    )


async def list_processes(call: Call) -> ASGIApp:
    await call.message(Body)
    try:
        processes = [
            {"pid": pid, **Label.model_validate_json(label).model_dump(exclude_none=True)}
            for pid, label in await commands.list_commands(call.link)
            if label
        ]
    except ValidationError as error:
        raise GuestUnreachable("envd's list of commands is malformed") from error
    return JSONResponse({"processes": processes})


async def send_input(call: Call) -> ASGIApp:
    request = await call.message(InputRequest)
    if request.input.pty is not None:
        raise Unsupported("a terminal (pty)")
    try:
        # Protobuf's JSON allows either alphabet, with or without padding.
        text = request.input.stdin.rstrip("=")
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise InvalidRequest("input.stdin is not base64") from None
    await commands.send_input(call.link, request.selector, data, terminal=False)
    return JSONResponse({})


async def close_stdin(call: Call) -> ASGIApp:
    await commands.close_input(call.link, (await call.message(Selecting)).selector)
    return JSONResponse({})


async def send_signal(call: Call) -> ASGIApp:
    request = await call.message(SignalRequest)
    number = _SIGNALS[request.signal] if isinstance(request.signal, str) else request.signal
    await commands.send_signal(call.link, request.selector, number)
    return JSONResponse({})


ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/process.Process/Start"): start,
    ("POST", "/process.Process/Connect"): connect,
    ("POST", "/process.Process/List"): list_processes,
    ("POST", "/process.Process/SendInput"): send_input,
    ("POST", "/process.Process/CloseStdin"): close_stdin,
    ("POST", "/process.Process/SendSignal"): send_signal,
}
