"""Network namespaces that have no name and no mount: each ends when its last user does."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from agentenv.host import probes
from agentenv.host.linux import CLONE_NEWNET, call

T = TypeVar("T")

_CURRENT = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def _restoring_namespace() -> Iterator[None]:
    with open(_CURRENT, "rb", buffering=0) as original:
        try:
            yield
        finally:
            call("setns", original.fileno(), CLONE_NEWNET)


def _run_and_return(work: Callable[[], T]) -> T:
    """Run work that changes its thread's namespace, and leave the caller where it was.

    Without root there is no way back to the host's network, so that takes a throwaway thread.
    """
    if probes.is_rootless():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()
    with _restoring_namespace():
        return work()


class NetworkNamespace:
    """A network namespace, held by a file descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def create(cls) -> Self:
        """Create an empty namespace."""

        def make() -> int:
            call("unshare", CLONE_NEWNET)
            return os.open(_CURRENT, os.O_RDONLY)

        return cls(_run_and_return(make))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        """Open the namespace that a process is in."""
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` inside the namespace. It blocks."""

        def run_inside() -> T:
            self.enter()
            return work()

        return _run_and_return(run_inside)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread into the namespace for the body.

        Never await in the body: other tasks would run in here too. Without root, this works only
        inside another namespace's `run`.
        """
        with _restoring_namespace():
            self.enter()
            yield

    def enter(self) -> None:
        """Move the calling thread into the namespace for good."""
        call("setns", self.fd, CLONE_NEWNET)

    def close(self) -> None:
        """Release the namespace. A second call does nothing."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
