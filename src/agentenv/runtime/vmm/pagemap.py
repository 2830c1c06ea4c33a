"""Finds the pages that a process has changed in a private mapping of a file."""

import fcntl
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentenv.errors import VmmError
from agentenv.host import probes
from agentenv.host.linux import os_errors_as
from agentenv.storage.layers.extents import (
    LENGTH,
    OFFSET,
    ZERO,
    Extents,
    ExtentTable,
    make_extents,
    no_extents,
    stack,
    union,
)

# The top byte of a pagemap entry.
_PRESENT, _SWAPPED, _FILE_PAGE = 0x80, 0x40, 0x20
_SCANNING_KERNEL = (6, 7)
_PAGEMAP_SCAN, _SCAN, _SCAN_ROWS = 0xC0606610, struct.Struct("12Q"), 4096
# Which categories are inverted, required, alternatives and reported: not a file's page (4), and
# either present (8) or swapped (16).
_SCAN_CATEGORIES = 4, 4, 8 | 16, 0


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


def _scan_private(pagemap: int, region: Region) -> NDArray[np.int64]:
    """Have the kernel list the private ranges, as rows of a first and an end address."""
    found, start, end = [], region.address, region.address + region.length
    while start < end:
        rows = np.empty((_SCAN_ROWS, 3), np.int64)
        place = start, end, 0, rows.ctypes.data, _SCAN_ROWS, 0
        request = bytearray(_SCAN.pack(_SCAN.size, 0, *place, *_SCAN_CATEGORIES))
        found.append(rows[: fcntl.ioctl(pagemap, _PAGEMAP_SCAN, request), :2])
        start = _SCAN.unpack(request)[4]
    # A call that runs out of rows can leave its last range to the next call as well.
    edges = np.concatenate(found)
    ranges = union(make_extents(edges[:, 0], edges[:, 1] - edges[:, 0], 0, 0))
    return np.stack([ranges[:, OFFSET], ranges[:, OFFSET] + ranges[:, LENGTH]], axis=-1)


def _read_private(pagemap: int, region: Region) -> NDArray[np.int64]:
    """Do the same by reading an entry for every page, which takes some 20 ms for each GiB."""
    page = mmap.PAGESIZE
    wanted = region.length // page * 8
    entries = os.pread(pagemap, wanted, region.address // page * 8)
    if len(entries) != wanted:
        raise VmmError("the VMM ended while its memory was being read")
    flags = np.frombuffer(entries, np.uint8)[7::8]
    private = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _FILE_PAGE == 0)
    edges = np.flatnonzero(np.diff(private, prepend=False, append=False)) * page
    return (region.address + edges).astype(np.int64).reshape(-1, 2)


def _private_runs(pagemap: int, region: Region) -> Extents:
    find = _scan_private if probes.kernel_version() >= _SCANNING_KERNEL else _read_private
    starts, ends = find(pagemap, region).T
    # A scan of a process that has ended finds nothing, which must not pass for no change.
    if not os.pread(pagemap, 8, 0):
        raise VmmError("the VMM ended while its memory was being read")
    return make_extents(region.offset + starts - region.address, ends - starts, 0, starts)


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
