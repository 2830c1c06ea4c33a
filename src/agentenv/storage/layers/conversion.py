"""Makes local layers out of other files, and back."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from agentenv.host.durable import allocated_ranges
from agentenv.storage.layers import lsmt
from agentenv.storage.layers.extents import ZERO, join_neighbours, make_extents, no_extents

_PAGE = 4096
_BATCH = 4 << 20


def _allocated_pieces(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    fd = file.fileno()
    for start, end in allocated_ranges(fd):
        start, end = start - start % _PAGE, end + -end % _PAGE
        for offset in range(start, end, _BATCH):
            yield offset, os.pread(fd, min(_BATCH, end - offset), offset)


def layer_from_raw(raw: Path, layer: Path) -> None:
    """Write a bottom layer with the nonzero pages of a raw image, which is whole pages long."""
    found = [no_extents()]
    with open(raw, "rb") as source, open(layer, "wb") as target:
        target.write(bytes(lsmt.HEADER_SIZE))
        for offset, data in _allocated_pieces(source):
            pages = np.frombuffer(data, np.uint64).reshape(-1, _PAGE // 8)
            used = np.flatnonzero(pages.any(axis=1))
            positions = target.tell() + np.arange(len(used)) * _PAGE
            found.append(make_extents(offset + used * _PAGE, _PAGE, 0, positions))
            target.write(pages[used].tobytes())
    lsmt.seal(layer, lsmt.Index(raw.stat().st_size, join_neighbours(np.concatenate(found))))


def raw_from_layer(layer: Path, raw: Path) -> None:
    """Write a sparse raw image of a bottom layer."""
    index = lsmt.read_index(layer)
    with open(layer, "rb") as source, open(raw, "wb") as target:
        target.truncate(index.size)
        for offset, length, origin, position in index.extents.tolist():
            source.seek(position)
            target.seek(offset)
            if origin != ZERO:
                for done in range(0, length, _BATCH):
                    target.write(source.read(min(_BATCH, length - done)))
