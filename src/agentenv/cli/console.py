"""Joins a guest's terminal to this one."""

import contextlib
import functools
import os
import queue
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from dataclasses import replace

from agentenv.cli import piping
from agentenv.cli.client import Refusal
from agentenv.cli.guest import Command, Guest, Launch
from agentenv.cli.signals import unwind_on_signals
from agentenv.cli.terminal import escaped, say
from agentenv.errors import AenvError, NotFound

# envd falls back on whatever shell the image has.
_SHELL = "/bin/bash", "-l"
_TAG = "aenv-terminal"
_DETACH = b"\x1d"
# AgentENV's status for a sandbox that is paused or deleted under its terminal.
_SANDBOX_GONE = 130
# What a full-screen program may have left on: its screen, colours, mouse, paste and no cursor.
_RESET = b"\x1b[?1047l\x1b[0m\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?25h\r\n"


def has_terminal() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return columns or 80, rows or 24


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


class _Session:
    """Keys are read by one thread and sent by another, so a stuck guest can still be left."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._sending: queue.SimpleQueue[bytes | tuple[int, int]] = queue.SimpleQueue()
        self._ends: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._is_over = False

    def _show(self) -> None:
        for _, data in self._command.output():
            if not self._is_over:
                piping.write_all(1, data)

    def _read(self) -> None:
        for piece in piping.input_pieces():
            keys, detaches, _ = piece.partition(_DETACH)
            self._sending.put(keys)
            if detaches:
                return

    def _send(self) -> None:
        while True:
            item = self._sending.get()
            # Whatever has gone wrong also ends the output, and is told there.
            with contextlib.suppress(AenvError):
                if isinstance(item, tuple):
                    self._command.resize(item)
                elif item:
                    self._command.send("pty", item)

    def _work(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._ends.put(error)
        else:
            self._ends.put(None)

    def run(self) -> None:
        """Until the command ends or the user detaches."""
        signal.signal(signal.SIGWINCH, lambda *_: self._sending.put(_size()))
        self._sending.put(_size())
        with _raw():
            for job in (self._show, self._read, self._send):
                threading.Thread(target=functools.partial(self._work, job), daemon=True).start()
            try:
                if error := self._ends.get():
                    raise error
            finally:
                self._is_over = True
                if self._command.status is None:
                    piping.write_all(1, _RESET)


def _leave(guest: Guest, command: Command, *, outlives: bool) -> int:
    again = f"`aenv connect {guest.sandbox_id} --pid {command.pid}`"
    try:
        _Session(command).run()
    except Refusal as refusal:
        if refusal.code != "unavailable":
            raise
        say(f"aenv: {refusal}" + (f"; {again} resumes it" if "paused" in str(refusal) else ""))
        return _SANDBOX_GONE
    if command.status is None and not outlives:
        return 128 + signal.SIGINT
    if command.status is None:
        say(f"Detached. It runs on, and {again} comes back to it.")
    elif command.remark:
        say(f"It ended with {escaped(command.remark)}.")
    return command.status or 0


def _attend(
    guest: Guest, opening: contextlib.AbstractContextManager[Command], *, outlives: bool = True
) -> int:
    unwind_on_signals()
    with opening as command:
        return _leave(guest, command, outlives=outlives)


def run(guest: Guest, launch: Launch, *, outlives: bool = True) -> int:
    """`outlives` says whether the sandbox will still be there after this process."""
    variables = {"TERM": "xterm-256color", "LANG": "C.UTF-8", **launch.environment}
    launch = replace(launch, environment=variables, with_input=True, terminal=_size(), tag=_TAG)
    return _attend(guest, guest.start(launch), outlives=outlives)


def shell(guest: Guest) -> int:
    """Without a terminal, it reads its commands from stdin."""
    with piping.kept_alive(guest):
        if not has_terminal():
            unwind_on_signals()
            return piping.run(guest, Launch(_SHELL, with_input=True))
        say(f"Connected to {guest.sandbox_id}. Ctrl-] detaches.")
        return run(guest, Launch(_SHELL))


def attach(guest: Guest, pid: int | None) -> int:
    """To the newest terminal, unless one is named."""
    if pid is None:
        running = guest.call("process.Process/List")["processes"]
        if not (pids := [each["pid"] for each in running if each.get("tag") == _TAG]):
            raise NotFound(f"sandbox {guest.sandbox_id} has no terminal; leave out --attach")
        pid = pids[-1]
    with piping.kept_alive(guest):
        say(f"Attached to process {pid} of {guest.sandbox_id}. Ctrl-] detaches.")
        return _attend(guest, guest.attach(pid))
