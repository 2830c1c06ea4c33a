"""The end of what a VMM prints, through a named pipe that outlives the server."""

import asyncio
import contextlib
import os
from pathlib import Path

from agentenv.runtime.vmm.hardware import CONSOLE_SIZE


class Tail:
    def __init__(self) -> None:
        self._kept, self._unseen = b"", 0

    def add(self, data: bytes) -> None:
        self._kept, self._unseen = (self._kept + data)[-CONSOLE_SIZE:], self._unseen + len(data)

    def text(self) -> str:
        return self._kept.decode(errors="replace")

    def news(self) -> str:
        unseen, self._unseen = self._unseen, 0
        return self._kept[-unseen:].decode(errors="replace") if unseen else ""


class Console:
    """A guest that floods it fills neither the host's disk nor the server's memory."""

    def __init__(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path)
        # For writing too, so that the pipe never ends, and its writer never gets SIGPIPE.
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._tail = Tail()
        asyncio.get_running_loop().add_reader(self.fd, self._read)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            self._tail.add(os.read(self.fd, CONSOLE_SIZE))

    def tail(self) -> Tail:
        self._read()
        return self._tail

    def close(self) -> None:
        if self.fd >= 0:
            asyncio.get_running_loop().remove_reader(self.fd)
            os.close(self.fd)
            self.fd = -1
