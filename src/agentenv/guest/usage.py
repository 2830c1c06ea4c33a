"""How much of its CPUs, memory and disk a guest uses."""

from dataclasses import dataclass, fields

from agentenv.guest.link import Link
from agentenv.guest.protocol import Request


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


async def measure(link: Link) -> Usage:
    async with link.open(Request.MEASURE) as channel:
        answer = await channel.answer()
        return Usage(*(answer.number() for _ in fields(Usage)))


async def reclaim(link: Link, kept_bytes: int) -> None:
    """Has it drop the least used of its file cache."""
    await link.call(Request.RECLAIM, kept_bytes)
