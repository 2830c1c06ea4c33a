"""Messages for the operator. They go to stderr; stdout is for what a script would read."""

import logging
import sys
import time

_STARTED = time.monotonic()


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    # It logs the end of every VMM as a failure.
    logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def progress(message: str) -> None:
    say(f"[{time.monotonic() - _STARTED:4.0f} s] {message}")
