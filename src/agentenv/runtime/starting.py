"""Runs a template's start command, and waits until its ready command succeeds."""

import asyncio
import contextlib
import re
import shlex
from collections.abc import Callable

from agentenv.errors import BuildError, PortClosed
from agentenv.runtime.guest import commands, files, ports
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.scripts import OutputLog, shell_command
from agentenv.storage.snapshots.manifest import Boot
from agentenv.tasks import cancel

_POLL_SECONDS = 0.5
_NO_READY_COMMAND_SECONDS = 20
# The SDKs' own checks use programs that many images lack, so they are made without them.
_PORT = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]')
_URL = re.compile(
    r"curl -s -o /dev/null -w \"%\{http_code\}\" '?http://(?:localhost|127\.0\.0\.1):(\d{1,5})"
    r"(/[!#-&(-~]*)?'? \| grep -q \"(\d{3})\""
)
_PROCESS = re.compile(r"pgrep ([\w-]+) > /dev/null")


async def _has_status(envd: EnvdClient, port: int, path: str, status: str) -> bool:
    with contextlib.suppress(PortClosed, OSError, ValueError):
        async with ports.connect(envd, port) as (reader, writer):
            writer.write(f"GET {path} HTTP/1.0\r\nHost: localhost:{port}\r\n\r\n".encode())
            return (await reader.readline()).split()[1:2] == [status.encode()]
    return False


async def _is_ready(machine: MicroVm, command: str, transcript: OutputLog) -> bool:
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
        return not (await transcript.follow(stream)).wait_status


async def _wait_until_ready(machine: MicroVm, command: str | None, transcript: OutputLog) -> None:
    if not command:
        return await asyncio.sleep(_NO_READY_COMMAND_SECONDS)
    while True:
        if await _is_ready(machine, command, transcript):
            return None
        await asyncio.sleep(_POLL_SECONDS)


async def start_up(
    machine: MicroVm, boot: Boot, seconds: float, say: Callable[[str], None]
) -> None:
    """The start command is left running."""
    transcript = OutputLog(say)
    async with contextlib.AsyncExitStack() as stack:
        ready = asyncio.create_task(_wait_until_ready(machine, boot.ready_command, transcript))
        stack.push_async_callback(cancel, ready)
        try:
            async with asyncio.timeout(seconds):
                if boot.start_command:
                    launch = await shell_command(machine, boot.start_command)
                    stream = await stack.enter_async_context(commands.start(machine.envd, launch))
                    ended = asyncio.create_task(transcript.follow(stream))
                    stack.push_async_callback(cancel, ended)
                    await asyncio.wait([ready, ended], return_when=asyncio.FIRST_COMPLETED)
                    if ended.done() and ended.result().wait_status:
                        failure = f"the start command failed with {ended.result()}"
                        raise BuildError(transcript.explain(failure))
                await ready
        except TimeoutError:
            failure = f"the ready command did not succeed within {seconds:g} s"
            raise BuildError(transcript.explain(failure)) from None
