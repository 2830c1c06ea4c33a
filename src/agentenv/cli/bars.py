"""Progress bars, drawn only where stderr is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from agentenv.cli.terminal import escaped

Advance = Callable[[int], None]


@contextlib.contextmanager
def bar(
    title: str, total: int | None = None, unit: Literal["bytes", "items"] | None = None
) -> Iterator[Advance]:
    """Lines that are printed meanwhile appear above it."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    counts: dict[str | None, list[progress.ProgressColumn]] = {
        "bytes": [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()],
        "items": [progress.MofNCompleteColumn()],
    }
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *counts.get(unit, ()),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as drawing:
        # A longer title would make the figures wrap.
        task = drawing.add_task(escaped(title)[: drawing.console.width // 3], total=total)
        yield lambda amount: drawing.advance(task, amount)


def counted(pieces: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    for piece in pieces:
        yield piece
        advance(len(piece))
