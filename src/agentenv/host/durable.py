"""The one way to write something that must survive a crash of the host."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    """Makes a file's content, or a directory's entries, durable."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yields a place to make a file, or a directory of files. It appears at `path` whole and
    durable, or not at all. The caller keeps other writers of `path` away."""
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
    """Keeps other processes out. Without `wait`, raises BlockingIOError if one is in."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(fd)
