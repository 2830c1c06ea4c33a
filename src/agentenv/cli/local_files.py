"""Reads this host's files, to send them."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from agentenv.cli.client import PIECE
from agentenv.errors import AenvError


def last_name(path: str) -> str:
    """What a copy is called inside a directory. It is empty if only the content is meant."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


@contextlib.contextmanager
def translating() -> Iterator[None]:
    """In a request's body, an OSError would be taken for the connection's."""
    try:
        yield
    except OSError as error:
        raise AenvError(f"{error.filename or 'a local file'}: {error.strerror}") from None


def pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    with translating():
        while piece := file.read(PIECE):
            yield piece


def walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Parents first. No link is followed but `root`."""
    yield root, root.stat()
    pending = [root] if root.is_dir() else []
    while pending:
        for entry in sorted(os.scandir(pending.pop()), key=lambda each: each.name):
            yield Path(entry), entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry))
