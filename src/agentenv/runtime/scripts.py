"""Shell commands that the server itself runs in a guest, such as a template's start command."""

import asyncio
import collections
import contextlib
import re
import shlex
from collections.abc import Callable
from dataclasses import replace

from agentenv.errors import BuildError, GuestUnreachable, NotAService, PortClosed
from agentenv.runtime.guest import commands, files, ports, usage
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.commands import CommandSpec, CommandStream, ExitStatus, Output
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.snapshots.manifest import Boot
from agentenv.tasks import cancel

SHORT_SECONDS = 300

_MAX_LINE_BYTES = 2000
_LAST_LINES = 10
# What a terminal would obey.
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_POLL_SECONDS = 0.5
_NO_READY_COMMAND_SECONDS = 20
# The SDKs' own checks use programs that many images lack, so they are made without them.
_PORT = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]')
_URL = re.compile(
    r"curl -s -o /dev/null -w \"%\{http_code\}\" '?http://(?:localhost|127\.0\.0\.1):(\d{1,5})"
    r"(/[!#-&(-~]*)?'? \| grep -q \"(\d{3})\""
)
_PROCESS = re.compile(r"pgrep ([\w-]+) > /dev/null")


def printable(text: str) -> str:
    """Return a guest's text as one line, without anything that a terminal would obey."""
    return _CONTROLS.sub("", text.replace("\n", " "))


async def shell_command(
    machine: MicroVm, script: str, user: str = "", seconds: float = 0
) -> CommandSpec:
    """Return the command that runs a script in a login shell, with the guest's defaults."""
    arguments, defaults = ["/bin/bash", "-l", "-c", script], machine.defaults
    context = await machine.environment(), user or defaults.user, defaults.workdir
    return CommandSpec(arguments, *context, timeout_ms=round(seconds * 1000))


async def run_script(machine: MicroVm, script: str) -> bytes:
    """Run a short script, and return its stdout and stderr together, whatever its status."""
    try:
        async with asyncio.timeout(SHORT_SECONDS):
            return (await commands.run(machine.envd, await shell_command(machine, script)))[1]
    except TimeoutError:
        raise GuestUnreachable("the guest did not finish a short command") from None


class OutputLog:
    """Passes a command's output on a line at a time, and remembers the last lines."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._last: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)

    def _add(self, line: bytes) -> None:
        if text := printable(line[:_MAX_LINE_BYTES].decode(errors="replace")):
            self._last.append(text)
            self._say(text)

    async def follow(self, stream: CommandStream) -> ExitStatus:
        """Pass a command's output on until the command ends, and return its status."""
        partial: dict[int, bytes] = collections.defaultdict(bytes)
        try:
            while isinstance(event := await stream.next(), Output):
                *lines, rest = re.split(rb"[\r\n]+", partial[event.stream] + event.data)
                partial[event.stream] = rest[:_MAX_LINE_BYTES]
                for line in lines:
                    self._add(line)
                stream.acknowledge(stream.position)
            stream.acknowledge(stream.position)
        finally:
            for line in partial.values():
                self._add(line)
        return event

    def explain(self, failure: object) -> str:
        """Return a failure's text, followed by the last lines of output."""
        return "\n".join([f"{failure}{':' if self._last else ''}", *self._last])


async def _has_status(envd: EnvdClient, port: int, path: str, status: str) -> bool:
    with contextlib.suppress(PortClosed, OSError, ValueError):
        async with ports.connect(envd, port) as (reader, writer):
            writer.write(f"GET {path} HTTP/1.0\r\nHost: localhost:{port}\r\n\r\n".encode())
            return (await reader.readline()).split()[1:2] == [status.encode()]
    return False


async def _is_ready(machine: MicroVm, command: str, output: OutputLog) -> bool:
    envd = machine.envd
    if found := _URL.fullmatch(command):
        return await _has_status(envd, int(found[1]), found[2] or "/", found[3])
    if found := _PORT.fullmatch(command):
        # Listening, or for UDP, bound.
        wanted = re.compile(rb"\d: \w+:%04X \w+:0000 0[A7] " % int(found[1]))
        tables = [f"/proc/net/{name}" for name in ("tcp", "tcp6", "udp", "udp6")]
        return any([wanted.search(await files.read_small(envd, each) or b"") for each in tables])
    if found := _PROCESS.fullmatch(command):
        test = f'read -r n <"$f" && case $n in *{shlex.quote(found[1])}*) exit 0; esac'
        command = f"for f in /proc/[0-9]*/comm; do {test}; done 2>/dev/null; exit 1"
    async with commands.start(envd, await shell_command(machine, command)) as stream:
        return not (await output.follow(stream)).wait_status


async def _wait_until_ready(machine: MicroVm, command: str | None, output: OutputLog) -> None:
    if not command:
        return await asyncio.sleep(_NO_READY_COMMAND_SECONDS)
    while True:
        if await _is_ready(machine, command, output):
            return None
        await asyncio.sleep(_POLL_SECONDS)


async def _check_early_end(
    machine: MicroVm, boot: Boot, status: ExitStatus, output: OutputLog
) -> None:
    """Raise unless a start command that has ended may have left a service behind."""
    if boot.starts_as_image and not boot.ready_command:
        # envd itself is always there.
        if status.wait_status or len(await usage.list_processes(machine.envd)) == 1:
            raise NotAService(f"the image's command ended with {status}")
    elif status.wait_status:
        raise BuildError(output.explain(f"the start command failed with {status}"))


async def run_start_command(
    machine: MicroVm, boot: Boot, seconds: float, say: Callable[[str], None]
) -> None:
    """Start a template's start command, and wait until its ready command succeeds.

    The start command is left running.
    """
    output = OutputLog(say)
    async with contextlib.AsyncExitStack() as stack:
        ready = asyncio.create_task(_wait_until_ready(machine, boot.ready_command, output))
        stack.push_async_callback(cancel, ready)
        try:
            async with asyncio.timeout(seconds):
                if boot.start_command:
                    launch = await shell_command(machine, boot.start_command)
                    if boot.starts_as_image:
                        launch = replace(launch, arguments=shlex.split(boot.start_command))
                    stream = await stack.enter_async_context(commands.start(machine.envd, launch))
                    ended = asyncio.create_task(output.follow(stream))
                    stack.push_async_callback(cancel, ended)
                    await asyncio.wait([ready, ended], return_when=asyncio.FIRST_COMPLETED)
                    if ended.done():
                        await _check_early_end(machine, boot, ended.result(), output)
                await ready
        except TimeoutError:
            failure = f"the ready command did not succeed within {seconds:g} s"
            raise BuildError(output.explain(failure)) from None
