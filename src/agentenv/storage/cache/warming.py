"""Brings the pages that a guest is about to touch into the host's cache, ahead of its faults."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from agentenv.storage.layers.extents import LENGTH, OFFSET, Extents

_STEP = 1 << 20


def read_ahead(path: Path, ranges: Extents, is_wanted: Callable[[], bool]) -> None:
    """Blocks. It is only a help, so a failure is none."""
    with (
        contextlib.suppress(OSError),
        open(path, "rb", 0) as file,
        open(os.devnull, "wb", 0) as sink,
    ):
        for start, length in ranges[:, [OFFSET, LENGTH]].tolist():
            for offset in range(start, start + length, _STEP):
                if not is_wanted():
                    return
                os.sendfile(
                    sink.fileno(), file.fileno(), offset, min(_STEP, start + length - offset)
                )
