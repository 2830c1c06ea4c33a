"""Joins a guest's command to this process's standard streams."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Iterator

from agentenv.cli.options import LIFETIME_SECONDS
from agentenv.cli.terminal import warn
from agentenv.errors import AenvError
from agentenv.sdk.client import CHUNK_BYTES, ApiError, Unreachable, route
from agentenv.sdk.guest import Command, CommandSpec, Guest

_REFRESH_SECONDS = 60


def write_all(fd: int, data: bytes) -> None:
    """Write all of the data, even if another program has left the descriptor non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def read_stdin() -> Iterator[bytes]:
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
        for chunk in read_stdin():
            command.send("stdin", chunk)
        command.close_input()


def run(guest: Guest, spec: CommandSpec) -> int:
    """Run a command and return its status. Kill it on an interruption or a closed stdout."""
    with guest.start(spec) as command:
        try:
            if spec.with_input:
                threading.Thread(target=_feed, args=[command], daemon=True).start()
            for stream, data in command.output():
                write_all(2 if stream == "stderr" else 1, data)
        except AenvError:
            raise
        except BaseException:
            with contextlib.suppress(ApiError, Unreachable):
                command.kill()
            raise
    if command.detail:
        warn(f"the command ended with {command.detail}")
    return command.status or 0
