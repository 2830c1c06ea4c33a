"""Files with holes."""

import errno
import os
from collections.abc import Iterator

from agentenv.host.linux import call

_PUNCH_HOLE = 3


def allocated_ranges(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of each run of data."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def punch(fd: int, offset: int, length: int) -> None:
    call("fallocate", fd, _PUNCH_HOLE, offset, length)
