"""How much of its CPUs, memory and disk a guest uses, and which processes it runs."""

import contextlib
import re
from dataclasses import dataclass, fields

from agentenv.errors import GuestError
from agentenv.runtime.guest import files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Request
from agentenv.tasks import map_bounded

_MAX_PROCESSES = 2000
_AT_ONCE = 4
_MAX_COMMAND_BYTES = 2000
_TICKS_PER_SECOND, _PAGE = 100, 4096
# Its name, state, parent, ticks in user and kernel mode, and resident pages.
_STAT = re.compile(
    rb"\d+ \((.*)\) (\w) (\d{1,9}) (?:\S+ ){9}(\d{1,19}) (\d{1,19}) (?:\S+ ){8}(\d{1,19}) ",
    re.DOTALL,
)


@dataclass(frozen=True)
class Usage:
    """A guest's own count of its CPU time, memory and disk."""

    # Since it booted.
    busy_ticks: int
    all_ticks: int
    # In bytes.
    memory_total: int
    memory_available: int
    memory_cached: int
    disk_total: int
    disk_available: int


async def measure(envd: EnvdClient) -> Usage:
    """Ask a guest for its usage."""
    async with envd.open(Request.MEASURE) as channel:
        answer = await channel.answer()
        return Usage(*(answer.number() for _ in fields(Usage)))


async def reclaim(envd: EnvdClient, kept_bytes: int, zeroed_bytes: int) -> None:
    """Make a guest drop the least used of its file cache, and zero some free memory."""
    await envd.call(Request.RECLAIM, kept_bytes, zeroed_bytes)


async def limit_disk(envd: EnvdClient, room: int | None) -> None:
    """Make a guest's file system full once it has taken `room` more bytes. None lifts the limit."""
    await envd.call(Request.LIMIT_DISK, -1 if room is None else max(0, room))


@dataclass(frozen=True)
class GuestProcess:
    """A process in a guest."""

    pid: int
    parent: int
    state: str
    command: str
    cpu_seconds: float
    resident_bytes: int


async def _read(envd: EnvdClient, path: str, length: int) -> bytes:
    """Read the start of a file in /proc, or nothing if its process has ended."""
    content = b""
    with contextlib.suppress(GuestError):
        async with contextlib.aclosing(files.read(envd, "root", path, 0, length)) as chunks:
            async for chunk in chunks:
                content += chunk
                if len(content) > length:
                    break
    return content[:length]


async def list_processes(envd: EnvdClient) -> list[GuestProcess]:
    """List a guest's processes from its /proc, without the kernel's own threads."""

    async def describe(pid: int) -> GuestProcess | None:
        found = _STAT.match(await _read(envd, f"/proc/{pid}/stat", _PAGE))
        if not found:
            return None
        words = await _read(envd, f"/proc/{pid}/cmdline", _MAX_COMMAND_BYTES)
        command = words.rstrip(b"\0").replace(b"\0", b" ") or b"[%s]" % found[1]
        parent, user, kernel, pages = map(int, found.groups()[2:])
        text = command.decode(errors="replace")
        seconds = (user + kernel) / _TICKS_PER_SECOND
        return GuestProcess(pid, parent, found[2].decode(), text, seconds, pages * _PAGE)

    threads = {b"2", *(await _read(envd, "/proc/2/task/2/children", 16 * _PAGE)).split()}
    async with contextlib.aclosing(files.list_directory(envd, "root", "/proc", 1)) as entries:
        listed = {entry.path.removeprefix("/proc/").encode() async for entry in entries}
    pids = sorted(int(each) for each in listed - threads if re.fullmatch(rb"\d{1,9}", each))
    found = await map_bounded(describe, pids[:_MAX_PROCESSES], _AT_ONCE)
    return [process for process in found if process and process.parent != 2]
