"""Network namespaces that have no name and no mount: each ends when its last user does."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

from agentenv.host import probes
from agentenv.host.linux import CLONE_NEWNET, call, on_own_thread

T = TypeVar("T")

_CURRENT = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with open(_CURRENT, "rb", buffering=0) as home:
        try:
            yield
        finally:
            call("setns", home.fileno(), CLONE_NEWNET)


def _away(work: Callable[[], T]) -> T:
    """For work that moves its thread. Without root, there is no way back to the host's network."""
    if probes.is_rootless():
        return on_own_thread(work)
    with _returning():
        return work()


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def create(cls) -> Self:
        def make() -> int:
            call("unshare", CLONE_NEWNET)
            return os.open(_CURRENT, os.O_RDONLY)

        return cls(_away(make))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    def run(self, work: Callable[[], T]) -> T:
        """Blocks until the work has been done in here."""

        def visit() -> T:
            self.enter()
            return work()

        return _away(visit)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread. Never await inside: other tasks would run in here too.
        Without root, only for work that is being `run` in another."""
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
