"""System calls that Python's `os` lacks."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from agentenv.errors import AenvError

CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library, or raise OSError. Numbers are passed at full width."""
    passed = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*passed)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@contextlib.contextmanager
def os_errors_as(kind: type[AenvError], action: str) -> Iterator[None]:
    """Turn the body's OSError into an error that says "cannot `action`", with the cause."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {action}: {error}") from error


def trim_heap() -> None:
    """Give freed memory back, which glibc would otherwise keep for each thread. It blocks."""
    if hasattr(_libc, "malloc_trim"):
        call("malloc_trim", 0)
