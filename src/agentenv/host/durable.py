"""Files that must survive a crash of the host, sparse files, and room for a full disk."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from agentenv.host import probes
from agentenv.host.linux import call

_SYNC_STEP_BYTES = 4 << 20
_BALLAST_BYTES, _BALLAST_STEP_BYTES = 16 << 20, 512 << 10
_PUNCH_HOLE = 3
_WAIT, _WRITE = 1, 2


def sync(path: Path) -> None:
    """Make a file's content, or a directory's entries, durable."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_gently(path: Path) -> None:
    """Make a large file durable in small steps, so as not to hold up other uses of the disk."""
    with open(path, "rb", buffering=0) as file:
        done = gathered = 0
        for start, end in allocated_ranges(file.fileno()):
            for offset in range(start, end, _SYNC_STEP_BYTES):
                stop = min(offset + _SYNC_STEP_BYTES, end)
                gathered += stop - offset
                if gathered >= _SYNC_STEP_BYTES:
                    # The disk has the next step to work on while the previous one is waited for.
                    call("sync_file_range", file.fileno(), done, stop - done, _WRITE)
                    if done:
                        call("sync_file_range", file.fileno(), 0, done, _WAIT)
                    done, gathered = stop, 0
        os.fsync(file.fileno())


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yield a place to make a file or a directory, which then appears at `path`.

    It appears whole and durable, or not at all. The caller keeps other writers of `path` away.
    """
    partial = path.with_name(path.name + ".partial")
    _discard(partial)
    try:
        yield partial
        for member in partial.iterdir() if partial.is_dir() else ():
            sync(member)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        _discard(partial)


@contextlib.contextmanager
def locked(directory: Path, *, wait: bool) -> Iterator[None]:
    """Lock a directory against other processes. Without `wait`, BlockingIOError is raised."""
    operation = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
    with contextlib.ExitStack() as stack:
        fd = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, fd)
        fcntl.flock(fd, operation)
        # On a network file system, only a file's lock holds on other hosts too.
        if probes.network_file_system(directory):
            fcntl.flock(stack.enter_context(open(directory / ".lock", "ab")), operation)
        yield


def allocated_ranges(fd: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of data in a sparse file."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def punch(fd: int, offset: int, length: int) -> None:
    """Free a range of a file, which then reads as zeros."""
    call("fallocate", fd, _PUNCH_HOLE, offset, length)


class Ballast:
    """A file that only takes up room, so that there is some to give back when the disk is full."""

    def __init__(self, home: Path) -> None:
        self._path = home / "ballast"

    def fill(self) -> None:
        """Bring the file to its full size. It blocks."""
        if not self._path.exists() or self._path.stat().st_size < _BALLAST_BYTES:
            with open(self._path, "ab") as file:
                os.posix_fallocate(file.fileno(), 0, _BALLAST_BYTES)

    def release_some(self, near: Path) -> bool:
        """Free a part of it on the file system of `near`, and tell whether there was any."""
        with contextlib.suppress(FileNotFoundError):
            status = self._path.stat()
            if status.st_size and status.st_dev == near.stat().st_dev:
                os.truncate(self._path, max(0, status.st_size - _BALLAST_STEP_BYTES))
                sync(self._path)
                return True
        return False
