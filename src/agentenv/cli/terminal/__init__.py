"""What the user sees and does at the terminal: messages, progress bars and interruptions.

Messages and bars go to stderr, because stdout is for the results that a script would read.
"""

import contextlib
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TextIO

from agentenv.client import Unreachable
from agentenv.errors import AenvError

Advance = Callable[[int], None]

_STARTED = time.monotonic()


def escaped(text: object) -> str:
    """Return one line that no terminal obeys: controls and marks of direction are spelled out."""
    line = str(text)
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def say(message: str) -> None:
    """Print a trusted message on stderr."""
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Print an escaped warning on stderr."""
    say(f"aenv: {escaped(message)}")


def print_result(result: str) -> None:
    """Print an escaped line on stdout."""
    print(escaped(result), flush=True)


def print_text(text: str, stream: TextIO) -> None:
    """Print a guest's text: exactly into a file or a pipe, and escaped on a terminal."""
    if stream.isatty():
        text = re.sub("[^\n\t]+", lambda found: escaped(found[0]), text)
    stream.flush()
    stream.buffer.write(text.encode())
    stream.flush()


def progress(message: str) -> None:
    """Announce a step of a long job, with the seconds since the start."""
    say(f"[{time.monotonic() - _STARTED:4.0f} s] {message}")


@contextlib.contextmanager
def bar(
    title: str, total: int | None = None, unit: Literal["bytes", "items"] | None = None
) -> Iterator[Advance]:
    """Draw a progress bar, if stderr is a terminal. Lines printed meanwhile appear above it."""
    # Only one bar can be drawn at a time.
    if not sys.stderr.isatty() or threading.current_thread() is not threading.main_thread():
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
    ) as display:
        # A longer title would make the figures wrap.
        task = display.add_task(escaped(title)[: display.console.width // 3], total=total)
        yield lambda amount: display.advance(task, amount)


def counted(chunks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    """Yield the chunks, and advance a bar by the size of each."""
    for chunk in chunks:
        yield chunk
        advance(len(chunk))


def run_batch(title: str, items: Sequence[str], action: Callable[[str], str], jobs: int) -> int:
    """Apply `action` to the items in threads, print each outcome, and count the failures."""
    waiting = iter(items)
    outcomes: queue.SimpleQueue[tuple[str, str | Exception]] = queue.SimpleQueue()

    def take_items() -> None:
        for item in waiting:
            try:
                outcomes.put((item, action(item)))
            except Exception as error:
                outcomes.put((item, error))

    # Ctrl-C would have to wait for an executor's threads.
    for _ in items[:jobs]:
        threading.Thread(target=take_items, daemon=True).start()
    failures = 0
    with bar(title, len(items), "items") as advance:
        for item, outcome in (outcomes.get() for _ in items):
            advance(1)
            if isinstance(outcome, str):
                print_result(outcome)
            elif isinstance(outcome, Unreachable) or not isinstance(outcome, AenvError):
                raise outcome
            else:
                failures += 1
                warn(str(outcome) if item in str(outcome) else f"{item}: {outcome}")
    return failures


class Signalled(BaseException):
    """The counterpart of KeyboardInterrupt for other signals. Its argument is the signal."""


def unwind_on_signals() -> None:
    """Make SIGTERM and SIGHUP raise `Signalled`, so that a command cleans up as on Ctrl-C."""

    def stop(number: int, _frame: object) -> None:
        raise Signalled(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
