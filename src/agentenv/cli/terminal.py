"""Messages for the operator. They go to stderr; stdout is for what a script would read."""

import sys
import time

_STARTED = time.monotonic()


def escaped(text: object) -> str:
    """One line that no terminal obeys: controls and marks of direction are spelled out."""
    if (text := str(text)).isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"aenv: {escaped(message)}")


def tell(result: str) -> None:
    print(escaped(result), flush=True)


def progress(message: str) -> None:
    say(f"[{time.monotonic() - _STARTED:4.0f} s] {message}")
