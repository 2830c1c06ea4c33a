"""Finds the pages that a process has changed in a private mapping of a file."""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agentenv.errors import VmmError
from agentenv.host.linux import os_errors_as
from agentenv.storage.layers.extents import (
    ZERO,
    Extents,
    ExtentTable,
    make_extents,
    no_extents,
    stack,
)

# The top byte of a pagemap entry.
_PRESENT, _SWAPPED, _FILE_PAGE = 0x80, 0x40, 0x20


class Region(NamedTuple):
    """A range of a file, and the address at which a process has mapped it."""

    offset: int
    address: int
    length: int


def mapped_regions(pid: int, name: str) -> list[Region]:
    """Find where a process has mapped the file of this name. It blocks."""
    regions = []
    with os_errors_as(VmmError, "read the VMM's page map"):
        lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
    for line in lines:
        if line.removesuffix(" (deleted)").endswith(f"/{name}"):
            addresses, _, offset = line.split(maxsplit=3)[:3]
            start, end = (int(address, 16) for address in addresses.split("-"))
            regions.append(Region(int(offset, 16), start, end - start))
    return sorted(regions)


def without(regions: Sequence[Region], offsets: range) -> list[Region]:
    """Return the regions with a range of file offsets cut out."""
    pieces = []
    for offset, address, length in regions:
        after = max(offset, offsets.stop)
        pieces.append(Region(offset, address, min(length, offsets.start - offset)))
        pieces.append(Region(after, address + after - offset, offset + length - after))
    return [piece for piece in pieces if piece.length > 0]


def _private_runs(pagemap: int, region: Region) -> Extents:
    page = mmap.PAGESIZE
    wanted = region.length // page * 8
    entries = os.pread(pagemap, wanted, region.address // page * 8)
    if len(entries) != wanted:
        raise VmmError("the VMM ended while its memory was being read")
    flags = np.frombuffer(entries, np.uint8)[7::8]
    private = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _FILE_PAGE == 0)
    edges = np.flatnonzero(np.diff(private, prepend=False, append=False)) * page
    starts, ends = edges[::2], edges[1::2]
    return make_extents(region.offset + starts, ends - starts, 0, region.address + starts)


def _unmapped(mapped: Sequence[Region], size: int) -> Extents:
    starts = np.array([0, *(region.offset + region.length for region in mapped)])
    lengths = np.array([*(region.offset for region in mapped), size]) - starts
    return make_extents(starts[lengths > 0], lengths[lengths > 0], ZERO, 0)


def changed_pages(pid: int, name: str, regions: Sequence[Region] | None = None) -> ExtentTable:
    """List the pages that a stopped process has changed in its mapping of a file. It blocks.

    The table reads from the process itself, so it is valid only while that is stopped. `regions` is
    where the file was mapped at first, for a VMM that replaces what its guest frees with anonymous
    memory.
    """
    mapped = mapped_regions(pid, name)
    regions = regions or mapped
    if not regions:
        raise VmmError("the VMM has no memory file mapped")
    with (
        os_errors_as(VmmError, "read the VMM's page map"),
        open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap,
    ):
        runs = [no_extents(), *(_private_runs(pagemap.fileno(), region) for region in regions)]
    freed = ExtentTable((), _unmapped(mapped, regions[-1].offset + regions[-1].length))
    return stack([freed, ExtentTable((f"/proc/{pid}/mem",), np.concatenate(runs))])
