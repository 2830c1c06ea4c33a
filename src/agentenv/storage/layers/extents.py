"""Tables of extents: which source holds each byte of a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

# One row for each extent, sorted and disjoint, in bytes. This is also blockd's own layout.
Extents: TypeAlias = NDArray[np.int64]
OFFSET, LENGTH, SOURCE, POSITION = range(4)
# As a source: the range reads as zeros and hides lower layers.
ZERO = -1


def make_extents(
    offsets: ArrayLike, lengths: ArrayLike, sources: ArrayLike, positions: ArrayLike
) -> Extents:
    """Build extents from their four columns. A scalar stands for a whole column."""
    columns = np.broadcast_arrays(offsets, lengths, sources, positions)
    return np.stack(columns, axis=-1).astype(np.int64, copy=False).reshape(-1, 4)


def no_extents() -> Extents:
    """Return an empty array of extents."""
    return np.empty((0, 4), np.int64)


def extents_from_bytes(data: bytes) -> Extents:
    """Parse extents in blockd's layout."""
    return np.frombuffer(data, np.int64).reshape(-1, 4)


def data_size(extents: Extents) -> int:
    """Return how many bytes the extents cover, not counting zeros."""
    return int(extents[extents[:, SOURCE] != ZERO, LENGTH].sum())


def join_neighbours(extents: Extents) -> Extents:
    """Merge the extents that are adjacent both in the device and in their source."""
    if len(extents) < 2:
        return extents
    left, right = extents[:-1], extents[1:]
    joins = (
        (left[:, OFFSET] + left[:, LENGTH] == right[:, OFFSET])
        & (left[:, SOURCE] == right[:, SOURCE])
        & ((left[:, SOURCE] == ZERO) | (left[:, POSITION] + left[:, LENGTH] == right[:, POSITION]))
    )
    firsts = np.flatnonzero(np.concatenate(([True], ~joins)))
    joined = extents[firsts]
    joined[:, LENGTH] = np.add.reduceat(extents[:, LENGTH], firsts)
    return joined


def _overlay(lower: Extents, upper: Extents) -> Extents:
    if not len(lower) or not len(upper):
        return lower if len(lower) else upper
    both = np.concatenate((lower, upper))
    ends = both[:, OFFSET] + both[:, LENGTH]
    cuts = np.sort(np.concatenate((both[:, OFFSET], ends)), kind="stable")
    lengths = np.diff(cuts)
    starts, lengths = cuts[:-1][lengths > 0], lengths[lengths > 0]

    rows = np.full(len(starts), -1)
    for first_row, layer in ((0, lower), (len(lower), upper)):
        found = np.searchsorted(layer[:, OFFSET], starts, side="right") - 1
        covers = (found >= 0) & (starts < ends[first_row + found])
        rows[covers] = first_row + found[covers]

    mapped = rows >= 0
    pieces = both[rows[mapped]]
    pieces[:, POSITION] += starts[mapped] - pieces[:, OFFSET]
    pieces[:, OFFSET], pieces[:, LENGTH] = starts[mapped], lengths[mapped]
    return join_neighbours(pieces)


def union(*parts: Extents) -> Extents:
    """Return the ranges that any part covers. The parts need be neither sorted nor disjoint."""
    rows = np.concatenate(parts)
    rows = rows[np.argsort(rows[:, OFFSET], kind="stable")]
    if not len(rows):
        return rows
    starts, ends = rows[:, OFFSET], np.maximum.accumulate(rows[:, OFFSET] + rows[:, LENGTH])
    has_gap = starts[1:] > ends[:-1]
    starts, ends = starts[np.concatenate(([True], has_gap))], ends[np.append(has_gap, True)]
    return make_extents(starts, ends - starts, 0, starts)


def subtract(extents: Extents, holes: Extents) -> Extents:
    """Return the parts of the extents' data that lie outside `holes`."""
    rest = _overlay(extents, make_extents(holes[:, OFFSET], holes[:, LENGTH], ZERO, 0))
    return rest.compress(rest[:, SOURCE] != ZERO, axis=0)


@dataclass(frozen=True)
class ExtentTable:
    """Extents, and the paths of the files that their source numbers index."""

    sources: tuple[str, ...]
    extents: Extents

    def moved(self, offset: int) -> "ExtentTable":
        """Return the table with every extent `offset` bytes further into the device."""
        if not offset:
            return self
        return ExtentTable(self.sources, self.extents + np.array([offset, 0, 0, 0]))

    def under(self, offsets: NDArray[np.int64], length: int) -> tuple[Extents, NDArray[np.intp]]:
        """Return the data in some ranges of the device, and which range each piece belongs to."""
        data = self.extents[self.extents[:, SOURCE] != ZERO]
        firsts = np.searchsorted(data[:, OFFSET] + data[:, LENGTH], offsets, side="right")
        counts = np.searchsorted(data[:, OFFSET], offsets + length) - firsts
        owners = np.repeat(np.arange(len(offsets)), counts)
        pieces = data[np.arange(len(owners)) + (firsts + counts - np.cumsum(counts))[owners]]
        starts = np.maximum(pieces[:, OFFSET], offsets[owners])
        ends = np.minimum(pieces[:, OFFSET] + pieces[:, LENGTH], offsets[owners] + length)
        positions = pieces[:, POSITION] + starts - pieces[:, OFFSET]
        return make_extents(starts, ends - starts, pieces[:, SOURCE], positions), owners


def stack(layers: Sequence[ExtentTable]) -> ExtentTable:
    """Flatten layers, given from the bottom up. The topmost that maps a byte wins."""
    sources: tuple[str, ...] = ()
    merged = no_extents()
    # From the top, since the bottom layer is mostly the largest, and is then walked only once.
    for layer in reversed(layers):
        extents = layer.extents.copy()
        extents[extents[:, SOURCE] != ZERO, SOURCE] += len(sources)
        sources += layer.sources
        merged = _overlay(extents, merged)
    return ExtentTable(sources, merged)
