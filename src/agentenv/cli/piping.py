"""Joins a guest's command to this process's standard streams."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Iterator

from agentenv.cli.client import PIECE, route
from agentenv.cli.guest import Command, Guest, Launch
from agentenv.cli.options import LIFETIME_SECONDS
from agentenv.cli.terminal import warn
from agentenv.errors import AenvError

_REFRESH_SECONDS = 60


def write_all(fd: int, data: bytes) -> None:
    """Another program may have left the descriptor non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def input_pieces() -> Iterator[bytes]:
    # Without a stdin, descriptor 0 is whatever was opened first.
    while sys.stdin:
        try:
            if not (piece := os.read(0, PIECE)):
                return
        except BlockingIOError:
            select.select([0], [], [])
        except OSError:
            return
        else:
            yield piece


@contextlib.contextmanager
def kept_alive(guest: Guest) -> Iterator[None]:
    """If this process dies, the sandbox's time runs out as usual."""
    is_over, path = threading.Event(), route("/sandboxes/{}/refreshes", guest.sandbox_id)

    def refresh() -> None:
        while not is_over.is_set():
            with contextlib.suppress(AenvError):
                guest.server.call("POST", path, {"duration": LIFETIME_SECONDS})
            is_over.wait(_REFRESH_SECONDS)

    threading.Thread(target=refresh, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _feed(command: Command) -> None:
    # A command need not read it all. Any other failure also ends the output, and is told there.
    with contextlib.suppress(AenvError):
        for piece in input_pieces():
            command.send("stdin", piece)
        command.close_input()


def run(guest: Guest, launch: Launch) -> int:
    """The command does not outlive an interruption, or the reader of its output."""
    with guest.start(launch) as command:
        try:
            if launch.with_input:
                threading.Thread(target=_feed, args=[command], daemon=True).start()
            for stream, data in command.output():
                write_all(2 if stream == "stderr" else 1, data)
        except AenvError:
            raise
        except BaseException:
            with contextlib.suppress(AenvError):
                command.kill()
            raise
    if command.remark:
        warn(f"the command ended with {command.remark}")
    return command.status or 0
