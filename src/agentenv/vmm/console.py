"""The end of what a VMM prints, through a named pipe that outlives the server."""

import asyncio
import contextlib
import os
from pathlib import Path

from agentenv.vmm.hardware import CONSOLE_SIZE


class Console:
    """A guest that floods it fills neither the host's disk nor the server's memory."""

    def __init__(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path)
        # For writing too, so that the pipe never ends, and its writer never gets SIGPIPE.
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._tail = bytearray()
        asyncio.get_running_loop().add_reader(self.fd, self._read)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            self._tail += os.read(self.fd, CONSOLE_SIZE)
            del self._tail[:-CONSOLE_SIZE]

    def text(self) -> str:
        self._read()
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        if self.fd >= 0:
            asyncio.get_running_loop().remove_reader(self.fd)
            os.close(self.fd)
            self.fd = -1
