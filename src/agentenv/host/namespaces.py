"""Network namespaces that have no name and no mount: each ends when its last user does."""

import contextlib
import os
from collections.abc import Iterator
from typing import Self

from agentenv.host.linux import CLONE_NEWNET, call

_CURRENT = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with open(_CURRENT, "rb", buffering=0) as home:
        try:
            yield
        finally:
            call("setns", home.fileno(), CLONE_NEWNET)


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def create(cls) -> Self:
        with _returning():
            call("unshare", CLONE_NEWNET)
            return cls(os.open(_CURRENT, os.O_RDONLY))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread. Never await inside: other tasks would run in here too."""
        with _returning():
            self.enter()
            yield

    def enter(self) -> None:
        """Moves the calling thread for good."""
        call("setns", self.fd, CLONE_NEWNET)

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
