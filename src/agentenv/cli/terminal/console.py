"""Joins a guest's command to this process's standard streams, or to its terminal."""

import contextlib
import os
import queue
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from dataclasses import replace

from agentenv.cli.guest import Command, CommandSpec, Guest
from agentenv.cli.options import LIFETIME_SECONDS
from agentenv.cli.terminal import escaped, say, unwind_on_signals, warn
from agentenv.client import CHUNK_BYTES, ApiError, Unreachable, route
from agentenv.errors import AenvError, NotFound

_REFRESH_SECONDS = 60
# envd falls back on whatever shell the image has.
_SHELL = "/bin/bash", "-l"
_TAG = "aenv-terminal"
_DETACH = b"\x1d"
# AgentENV's status for a sandbox that is paused or deleted under its terminal.
_SANDBOX_GONE = 130
# What a full-screen program may have left on: its screen, colours, mouse, paste and no cursor.
_RESET = b"\x1b[?1047l\x1b[0m\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?25h\r\n"


def _write_all(fd: int, data: bytes) -> None:
    """Write all of the data, even if another program has left the descriptor non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def _read_stdin() -> Iterator[bytes]:
    """Yield stdin's data as it arrives."""
    # Without a stdin, descriptor 0 is whatever was opened first.
    while sys.stdin:
        try:
            chunk = os.read(0, CHUNK_BYTES)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError:
            return
        else:
            if not chunk:
                return
            yield chunk


@contextlib.contextmanager
def kept_alive(guest: Guest) -> Iterator[None]:
    """Keep extending a sandbox's lifetime. If this process dies, it runs out as usual."""
    is_over = threading.Event()
    path = route("/sandboxes/{}/refreshes", guest.sandbox_id)

    def refresh() -> None:
        while not is_over.is_set():
            # The command's own stream reports a server or a sandbox that is gone.
            with contextlib.suppress(ApiError, Unreachable):
                guest.client.call("POST", path, {"duration": LIFETIME_SECONDS})
            is_over.wait(_REFRESH_SECONDS)

    threading.Thread(target=refresh, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _feed(command: Command) -> None:
    # A command need not read it all. Any other failure also ends the output, and is reported there.
    with contextlib.suppress(ApiError, Unreachable):
        for chunk in _read_stdin():
            command.send("stdin", chunk)
        command.close_input()


def run_piped(guest: Guest, spec: CommandSpec) -> int:
    """Run a command and return its status. Kill it on an interruption or a closed stdout."""
    with guest.start(spec) as command:
        try:
            if spec.with_input:
                threading.Thread(target=_feed, args=[command], daemon=True).start()
            for stream, data in command.output():
                _write_all(2 if stream == "stderr" else 1, data)
        except AenvError:
            raise
        except BaseException:
            with contextlib.suppress(ApiError, Unreachable):
                command.kill()
            raise
    if command.detail:
        warn(f"the command ended with {command.detail}")
    return command.status or 0


def has_terminal() -> bool:
    """Return whether stdin is a terminal."""
    return bool(sys.stdin) and sys.stdin.isatty()


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return columns or 80, rows or 24


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


class _Session:
    """A terminal session. Keys are read and sent by two threads, so a stuck guest can be left."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._sending: queue.SimpleQueue[bytes | tuple[int, int]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._is_over = False

    def _show_output(self) -> None:
        for _, data in self._command.output():
            if not self._is_over:
                _write_all(1, data)

    def _read_keys(self) -> None:
        for chunk in _read_stdin():
            keys, detaches, _ = chunk.partition(_DETACH)
            self._sending.put(keys)
            if detaches:
                return

    def _send_input(self) -> None:
        while True:
            item = self._sending.get()
            # Whatever has gone wrong also ends the output, and is reported there.
            with contextlib.suppress(ApiError, Unreachable):
                if isinstance(item, tuple):
                    self._command.resize(item)
                elif item:
                    self._command.send("pty", item)

    def _run_thread(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)

    def run(self) -> None:
        """Relay the terminal until the command ends or the user detaches."""
        signal.signal(signal.SIGWINCH, lambda *_: self._sending.put(_size()))
        self._sending.put(_size())
        with _raw_mode():
            for job in (self._show_output, self._read_keys, self._send_input):
                threading.Thread(target=self._run_thread, args=[job], daemon=True).start()
            try:
                if error := self._outcomes.get():
                    raise error
            finally:
                self._is_over = True
                if self._command.status is None:
                    _write_all(1, _RESET)


def _interact(guest: Guest, command: Command, *, outlives: bool) -> int:
    again = f"`aenv connect {guest.sandbox_id} --pid {command.pid}`"
    try:
        _Session(command).run()
    except ApiError as error:
        if error.code != "unavailable":
            raise
        warn(f"{error}; {again} resumes it" if "paused" in str(error) else str(error))
        return _SANDBOX_GONE
    if command.status is None and not outlives:
        return 128 + signal.SIGINT
    if command.status is None:
        say(f"Detached. It runs on, and {again} comes back to it.")
    elif command.detail:
        say(f"It ended with {escaped(command.detail)}.")
    return command.status or 0


def run_on_terminal(guest: Guest, spec: CommandSpec, *, outlives: bool = True) -> int:
    """Run a command on a terminal. `outlives` says if the sandbox stays after this process."""
    variables = {"TERM": "xterm-256color", "LANG": "C.UTF-8", **spec.environment}
    spec = replace(spec, environment=variables, with_input=True, terminal=_size(), tag=_TAG)
    unwind_on_signals()
    with guest.start(spec) as command:
        return _interact(guest, command, outlives=outlives)


def shell(guest: Guest) -> int:
    """Run a login shell, which reads its commands from stdin if that is no terminal."""
    with kept_alive(guest):
        if not has_terminal():
            unwind_on_signals()
            return run_piped(guest, CommandSpec(_SHELL, with_input=True))
        say(f"Connected to {guest.sandbox_id}. Ctrl-] detaches.")
        return run_on_terminal(guest, CommandSpec(_SHELL))


def attach(guest: Guest, pid: int | None) -> int:
    """Return to the terminal of process `pid`, or else to the newest one."""
    if pid is None:
        running = guest.call("process.Process/List")["processes"]
        pids = [process["pid"] for process in running if process.get("tag") == _TAG]
        if not pids:
            raise NotFound(f"sandbox {guest.sandbox_id} has no terminal; leave out --attach")
        pid = pids[-1]
    with kept_alive(guest):
        say(f"Attached to process {pid} of {guest.sandbox_id}. Ctrl-] detaches.")
        unwind_on_signals()
        with guest.attach(pid) as command:
            return _interact(guest, command, outlives=True)
