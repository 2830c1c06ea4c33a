"""Finds the pages that a process has changed in a private mapping of a file."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from agentenv.errors import VmmError
from agentenv.layers.extents import Extents, Table, make_extents

# The top byte of a pagemap entry.
_PRESENT, _SWAPPED, _FILE_PAGE = 0x80, 0x40, 0x20


def _mappings(pid: int, suffix: str) -> Iterator[tuple[int, int, int]]:
    """The offset, address and length of each mapping of the file whose name ends so."""
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        if line.removesuffix(" (deleted)").endswith(suffix):
            addresses, _, offset = line.split(maxsplit=3)[:3]
            start, end = (int(address, 16) for address in addresses.split("-"))
            yield int(offset, 16), start, end - start


def _private_runs(pagemap: int, offset: int, address: int, length: int) -> Extents:
    page = mmap.PAGESIZE
    wanted = length // page * 8
    entries = os.pread(pagemap, wanted, address // page * 8)
    if len(entries) != wanted:
        raise VmmError("the VMM ended while its memory was being read")
    flags = np.frombuffer(entries, np.uint8)[7::8]
    private = (flags & (_PRESENT | _SWAPPED) != 0) & (flags & _FILE_PAGE == 0)
    edges = np.flatnonzero(np.diff(private, prepend=False, append=False)) * page
    starts, ends = edges[::2], edges[1::2]
    return make_extents(offset + starts, ends - starts, 0, address + starts)


def private_pages(pid: int, suffix: str) -> Table:
    """Blocks. The table reads from the process itself, so it holds only while that is stopped."""
    try:
        with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
            runs = [
                _private_runs(pagemap.fileno(), *mapping)
                for mapping in sorted(_mappings(pid, suffix))
            ]
    except OSError as error:
        raise VmmError(f"cannot read the VMM's page map: {error}") from error
    if not runs:
        raise VmmError("the VMM has no memory file mapped")
    return Table((f"/proc/{pid}/mem",), np.concatenate(runs))
