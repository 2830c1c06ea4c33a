"""Processes that outlive the server, and that its successor finds again."""

import asyncio
import contextlib
import mmap
import os
import re
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from agentenv import failpoints
from agentenv.errors import HostError, VmmError
from agentenv.host import probes
from agentenv.host.linux import os_errors_as
from agentenv.tasks import in_thread

# Each process carries its directory in this environment variable. Unlike a pid file, that is
# there from the first instruction, and can never name an unrelated process.
_DIRECTORY_VARIABLE = "AENV_PROCESS_DIRECTORY"
_LOG = "log"
_LOG_TAIL_BYTES = 2000
_KILL_SECONDS = 30
_EXIT_GRACE_SECONDS = 0.5
_GENERATED_CODE = re.compile(r"^\S+ rwxp .*?^Rss: +(\d+)", re.MULTILINE | re.DOTALL)


def marked_under(root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the pid and directory of each process that was started in a directory below `root`."""
    prefix = f"{_DIRECTORY_VARIABLE}=".encode()
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError, PermissionError):
            for variable in Path("/proc", entry, "environ").read_bytes().split(b"\0"):
                if variable.startswith(prefix):
                    directory = Path(os.fsdecode(variable.removeprefix(prefix)))
                    if directory.is_relative_to(root):
                        yield int(entry), directory


class Process:
    """A process that is held by pidfd, so that a reused pid is never signalled."""

    def __init__(self, pid: int, directory: Path, child: subprocess.Popen[bytes] | None) -> None:
        self.pid = pid
        self.directory = directory
        self.exited = asyncio.Event()
        self._child = child
        self._suspensions: set[str] = set()
        self._pidfd = os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._pidfd, self._on_exit)

    @classmethod
    async def start(
        cls,
        arguments: Sequence[str],
        directory: Path,
        *,
        stdin: int | Path | None = None,
        stdout: int | None = None,
        pass_fds: Sequence[int] = (),
        prepare: Callable[[], None] | None = None,
    ) -> Self:
        """Start a program whose log is in `directory`.

        It inherits whatever `prepare` does to the thread that starts it, the working directory
        included. A path as `stdin` is opened after that.
        """

        def spawn() -> subprocess.Popen[bytes]:
            with contextlib.ExitStack() as files:
                log = files.enter_context(open(directory / _LOG, "ab"))
                source = files.enter_context(open(os.devnull, "rb", 0))
                if prepare:
                    prepare()
                if isinstance(stdin, Path):
                    source = files.enter_context(open(stdin, "rb", 0))
                return subprocess.Popen(
                    arguments,
                    stdin=stdin if isinstance(stdin, int) else source,
                    stdout=log if stdout is None else stdout,
                    stderr=log,
                    cwd=None if prepare else directory,
                    env={_DIRECTORY_VARIABLE: str(directory)} | probes.loader_variables(),
                    pass_fds=pass_fds,
                    start_new_session=True,
                )

        def undo(child: subprocess.Popen[bytes]) -> None:
            child.kill()
            child.wait()

        with failpoints.step("process.start"):
            with os_errors_as(HostError, f"start {arguments[0]}"):
                child = await in_thread(spawn, undo=undo, dedicated_thread=prepare is not None)
            return cls(child.pid, directory, child)

    @classmethod
    def find_under(cls, root: Path) -> Iterator[Self]:
        """Yield the processes that an earlier server started in a directory below `root`."""
        for pid, directory in marked_under(root):
            with contextlib.suppress(ProcessLookupError):
                # Their children have the same mark.
                if os.getsid(pid) == pid:
                    yield cls(pid, directory, None)

    def _on_exit(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        if self._child:
            self._child.wait()
        self.exited.set()

    def signal(self, number: int) -> None:
        """Send a signal, unless the process has ended."""
        if not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    @property
    def is_suspended(self) -> bool:
        """Whether the process has a cause of suspension."""
        return bool(self._suspensions)

    def set_suspended(self, cause: str, is_suspended: bool) -> None:
        """Add or remove a cause of suspension. The process is stopped while it has any."""
        if is_suspended:
            self._suspensions.add(cause)
        else:
            self._suspensions.discard(cause)
        self.signal(signal.SIGSTOP if self._suspensions else signal.SIGCONT)

    async def kill(self) -> None:
        """Kill the process and wait for its end, or raise HostError if it does not die."""
        with failpoints.step("process.kill"):
            self.signal(signal.SIGKILL)
            try:
                await asyncio.wait_for(self.exited.wait(), _KILL_SECONDS)
            except TimeoutError:
                raise HostError(
                    f"process {self.pid} is stuck in the kernel and does not die"
                ) from None

    async def kill_with_children(self) -> None:
        """Kill the process and all that it has started."""
        children = []
        for pid, directory in marked_under(self.directory):
            with contextlib.suppress(ProcessLookupError):
                children.append(Process(pid, directory, None))
        for process in (self, *children):
            await process.kill()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[str]:
        """Yield a path to its directory in /proc that never leads to a later owner of its pid."""
        with contextlib.ExitStack() as stack:
            try:
                fd = os.open(f"/proc/{self.pid}", os.O_PATH)
                stack.callback(os.close, fd)
                signal.pidfd_send_signal(-1 if self.exited.is_set() else self._pidfd, 0)
            except OSError:
                raise VmmError(f"the VMM has ended: {self.exit_summary()}") from None
            yield f"/proc/{os.getpid()}/fd/{fd}"

    def command_line(self) -> list[str]:
        """Read the process's arguments. The list is empty once it has ended."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).split("\0")[:-1]
        return []

    def private_bytes(self) -> int:
        """Return the size of the memory that only the process's end would free."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/statm", "rb", 0) as file:
            _, resident, shared, *_ = map(int, file.read().split())
            return 0 if self.exited.is_set() else (resident - shared) * mmap.PAGESIZE
        return 0

    def generated_code_bytes(self) -> int:
        """Return the size of the process's memory that is both writable and executable."""
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{self.pid}/smaps").read_text(errors="replace")
            return sum(map(int, _GENERATED_CODE.findall(text))) << 10
        return 0

    async def ends_soon(self) -> bool:
        """Wait briefly and tell whether it has ended, to explain why a connection to it broke."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.exited.wait(), _EXIT_GRACE_SECONDS)
        return self.exited.is_set()

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs and if an earlier server started it."""
        return self._child.returncode if self._child else None

    def exit_summary(self) -> str:
        """Say how the process ended, with the end of its log."""
        status = self.status
        parts = []
        if status is not None:
            parts.append(f"signal {-status}" if status < 0 else f"exit status {status}")
        with contextlib.suppress(OSError), open(self.directory / _LOG, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            parts.append(log.read().decode(errors="replace").strip())
        return ": ".join(filter(None, parts)) or "it left no message"


@contextlib.contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """Yield a short name for a socket: an address holds 108 bytes, and a path may be longer."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def listen_at(path: Path) -> socket.socket:
    """Return a Unix socket that listens at a path of any length."""
    path.unlink(missing_ok=True)
    with contextlib.ExitStack() as undo, _short_address(path) as address:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        undo.pop_all()
    return listener


def connect_to(path: Path) -> socket.socket:
    """Connect to a Unix socket. It does not block: that succeeds at once or not at all."""
    with contextlib.ExitStack() as undo, _short_address(path) as address:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(address)
        undo.pop_all()
    return connection
