"""How much of its CPUs, memory and disk a guest uses."""

from dataclasses import dataclass, fields

from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Request


@dataclass(frozen=True)
class Usage:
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
    async with envd.open(Request.MEASURE) as channel:
        answer = await channel.answer()
        return Usage(*(answer.number() for _ in fields(Usage)))


async def reclaim(envd: EnvdClient, kept_bytes: int) -> None:
    """Has it drop the least used of its file cache."""
    await envd.call(Request.RECLAIM, kept_bytes)
