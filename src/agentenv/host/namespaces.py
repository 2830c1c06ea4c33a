"""Network namespaces that have no name and no mount: each ends when its last user does."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Self

_CLONE_NEWNET = 0x40000000
_CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        result = _libc.setns(home, _CLONE_NEWNET)
        os.close(home)
        _check(result)


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def create(cls) -> Self:
        with _returning():
            _check(_libc.unshare(_CLONE_NEWNET))
            return cls(os.open(_CURRENT, os.O_RDONLY))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread. Never await inside: other tasks would run in here too."""
        with _returning():
            _check(_libc.setns(self._fd, _CLONE_NEWNET))
            yield

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
