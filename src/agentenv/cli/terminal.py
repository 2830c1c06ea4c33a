"""Messages for the operator. They go to stderr; stdout is for what a script would read."""

import sys
import time

_STARTED = time.monotonic()


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(message: str) -> None:
    say(f"[{time.monotonic() - _STARTED:4.0f} s] {message}")
