"""What a process's threads have been waiting for."""

import contextlib
import os
from typing import NamedTuple

# Where a thread sleeps while FUSE, or the page cache behind a mapping, has not answered.
_IO = (b"request_wait_answer", b"fuse_", b"folio_wait", b"wait_on_page", b"io_schedule", b"blk_")


class Thread(NamedTuple):
    # In all, ready to run but without a CPU.
    delay_seconds: float
    # How often it has been given one.
    turns: int
    is_in_io: bool
    is_stopped: bool


def _read(path: str) -> bytes:
    with open(path, "rb", 0) as file:
        return file.read(256)


def threads_of(pid: int) -> dict[int, Thread]:
    """Blocks. Leaves out those that have ended, and all if the kernel keeps no such counts."""
    found = {}
    with contextlib.suppress(OSError):
        for tid in os.listdir(tasks := f"/proc/{pid}/task"):
            with contextlib.suppress(OSError, ValueError):
                _, delay, turns = map(int, _read(f"{tasks}/{tid}/schedstat").split())
                place = _read(f"{tasks}/{tid}/wchan")
                is_in_io = any(each in place for each in _IO)
                found[int(tid)] = Thread(delay / 1e9, turns, is_in_io, b"signal_stop" in place)
    return found
