"""Shell commands that the server itself runs in a guest."""

import asyncio
import collections
import re
from collections.abc import Callable

from agentenv.errors import GuestUnreachable
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.commands import CommandSpec, CommandStream, ExitStatus, Output
from agentenv.runtime.microvm import MicroVm

SHORT_SECONDS = 300

_LONGEST_LINE = 2000
_LAST_LINES = 10
# What a terminal would obey.
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub("", text.replace("\n", " "))


async def shell_command(
    machine: MicroVm, script: str, user: str = "", seconds: float = 0
) -> CommandSpec:
    arguments, defaults = ["/bin/bash", "-l", "-c", script], machine.defaults
    context = await machine.environment(), user or defaults.user, defaults.workdir
    return CommandSpec(arguments, *context, timeout_ms=round(seconds * 1000))


async def run_script(machine: MicroVm, script: str) -> bytes:
    """Both of its streams, whatever its status."""
    try:
        async with asyncio.timeout(SHORT_SECONDS):
            return (await commands.run(machine.envd, await shell_command(machine, script)))[1]
    except TimeoutError:
        raise GuestUnreachable("the guest did not finish a short command") from None


class OutputLog:
    """Passes a command's output on a line at a time, and remembers its end."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._last: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)

    def _add(self, line: bytes) -> None:
        if text := printable(line[:_LONGEST_LINE].decode(errors="replace")):
            self._last.append(text)
            self._say(text)

    async def follow(self, stream: CommandStream) -> ExitStatus:
        partial: dict[int, bytes] = collections.defaultdict(bytes)
        try:
            while isinstance(event := await stream.next(), Output):
                *lines, rest = re.split(rb"[\r\n]+", partial[event.stream] + event.data)
                partial[event.stream] = rest[:_LONGEST_LINE]
                for line in lines:
                    self._add(line)
                stream.acknowledge(stream.position)
            stream.acknowledge(stream.position)
        finally:
            for line in partial.values():
                self._add(line)
        return event

    def explain(self, failure: object) -> str:
        return "\n".join([f"{failure}{':' if self._last else ''}", *self._last])
