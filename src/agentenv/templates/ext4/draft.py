"""A disk made of finished layers and of one that is being written."""

import bisect
import os
from collections.abc import Sequence
from typing import BinaryIO

from agentenv.templates.ext4.inodes import BLOCK

# An offset in the disk, a length, and a position in a file, in bytes.
Span = tuple[int, int, int]


class Draft:
    """A disk whose top layer is being written.

    Files' content goes straight to `output`, and cannot be read back. The other blocks change
    often, so they wait in memory.
    """

    def __init__(self, lower: Sequence[tuple[int, int, int, int]], output: BinaryIO) -> None:
        """Take the offset, length, open file and position of each lower extent, in order."""
        self._lower = lower
        self._starts = [extent[0] for extent in lower]
        self._output = output
        self._blocks: dict[int, bytes] = {}
        # Each run ascends. A later one hides an earlier, whose blocks were freed and used again.
        self._runs: list[list[Span]] = [[]]

    def _read_lower(self, offset: int, length: int) -> bytes:
        data = bytearray(length)
        for index in range(max(0, bisect.bisect(self._starts, offset) - 1), len(self._lower)):
            start, size, fd, position = self._lower[index]
            if start >= offset + length:
                break
            begin, end = max(start, offset), min(start + size, offset + length)
            if begin < end:
                piece = os.pread(fd, end - begin, position + begin - start)
                data[begin - offset : end - offset] = piece
        return bytes(data)

    def read(self, offset: int, length: int) -> bytes:
        """Read metadata, from memory or from the lower layers."""
        first = offset - offset % BLOCK
        blocks = [
            self._blocks.get(at) or self._read_lower(at, BLOCK)
            for at in range(first, offset + length, BLOCK)
        ]
        return b"".join(blocks)[offset - first : offset - first + length]

    def write(self, offset: int, data: bytes) -> None:
        """Write metadata, which stays in memory until `finish`."""
        if (offset | len(data)) % BLOCK:
            lead, end = offset % BLOCK, offset + len(data)
            offset -= lead
            data = self.read(offset, lead) + data + self.read(end, -end % BLOCK)
        for at in range(0, len(data), BLOCK):
            self._blocks[offset + at] = data[at : at + BLOCK]

    def append(self, offset: int, data: bytes) -> None:
        """Write a file's content to the output, padded to whole blocks."""
        length = len(data) + -len(data) % BLOCK
        position = self._output.tell()
        run = self._runs[-1]
        self._output.write(data)
        self._output.write(bytes(length - len(data)))
        for at in range(offset, offset + length, BLOCK):
            self._blocks.pop(at, None)
        end = run[-1][0] + run[-1][1] if run else -1
        if offset == end:
            run[-1] = run[-1][0], run[-1][1] + length, run[-1][2]
        elif offset > end:
            run.append((offset, length, position))
        else:
            self._runs.append([(offset, length, position)])

    def finish(self) -> list[list[Span]]:
        """Write out the changed metadata, and return the runs of spans, from the bottom up."""
        written = {at for run in self._runs for at in self._blocks if _covers(run, at)}
        self._runs.append([])
        for offset, block in sorted(self._blocks.items()):
            if offset in written or block != self._read_lower(offset, BLOCK):
                self.append(offset, block)
        self._output.flush()
        return [run for run in self._runs if run]


def _covers(run: Sequence[Span], offset: int) -> bool:
    index = bisect.bisect(run, offset, key=lambda piece: piece[0]) - 1
    return index >= 0 and offset < run[index][0] + run[index][1]
