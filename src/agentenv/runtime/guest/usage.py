"""How much of its CPUs, memory and disk a guest uses."""

from dataclasses import dataclass, fields

from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Request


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


async def reclaim(envd: EnvdClient, kept_bytes: int) -> None:
    """Make a guest drop the least used of its file cache, down to `kept_bytes`."""
    await envd.call(Request.RECLAIM, kept_bytes)
