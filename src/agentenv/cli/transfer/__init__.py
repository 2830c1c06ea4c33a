"""Moves files, images, build contexts and TCP streams between this host and a server."""

import contextlib
import posixpath
from collections.abc import Iterator
from typing import IO

from agentenv.errors import AenvError
from agentenv.sdk.client import CHUNK_BYTES


def copy_name(path: str) -> str:
    """Return what a copy is called inside a directory, or "" if only the content is meant."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


@contextlib.contextmanager
def blaming_local_files() -> Iterator[None]:
    """Reword an OSError in a request's body, which would be taken for the connection's."""
    try:
        yield
    except OSError as error:
        raise AenvError(f"{error.filename or 'a local file'}: {error.strerror}") from None


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's content as a request's body."""
    with blaming_local_files():
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
