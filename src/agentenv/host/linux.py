"""System calls that Python's `os` lacks, and the network namespaces that they make."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from agentenv.errors import AenvError
from agentenv.host import probes

T = TypeVar("T")

CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000

_libc = ctypes.CDLL(None, use_errno=True)

_THREAD_NETWORK = "/proc/thread-self/ns/net"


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


def on_own_thread(work: Callable[[], T]) -> T:
    """Run work that changes its thread for good on a throwaway thread. It blocks."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@contextlib.contextmanager
def _restoring_namespace() -> Iterator[None]:
    with open(_THREAD_NETWORK, "rb", buffering=0) as original:
        try:
            yield
        finally:
            call("setns", original.fileno(), CLONE_NEWNET)


def _run_and_return(work: Callable[[], T]) -> T:
    """Run work that changes its thread's namespace, and leave the caller where it was.

    Without root there is no way back to the host's network, so that takes a throwaway thread.
    """
    if probes.is_rootless():
        return on_own_thread(work)
    with _restoring_namespace():
        return work()


class NetworkNamespace:
    """A network namespace that has no name and no mount. It ends when its last user does."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @classmethod
    def create(cls) -> Self:
        """Create an empty namespace."""

        def make() -> int:
            call("unshare", CLONE_NEWNET)
            return os.open(_THREAD_NETWORK, os.O_RDONLY)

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
