"""envd's requests and replies. native/envd/protocol.h is the other half."""

from enum import IntEnum, IntFlag

PORT = 49983
MAX_FRAME_BYTES = 4 << 20
NO_SUCH_USER = 1000


class Request(IntEnum):
    """The kinds of request that envd answers."""

    GREET = 16
    SET_CLOCK = 17
    START = 18
    ATTACH = 19
    LIST_COMMANDS = 20
    SEND_INPUT = 21
    CLOSE_INPUT = 22
    SEND_SIGNAL = 23
    STAT = 24
    LIST_DIRECTORY = 25
    MAKE_DIRECTORY = 26
    MOVE = 27
    REMOVE = 28
    READ_FILE = 29
    WRITE_FILE = 30
    UNPACK = 31
    FLUSH = 32
    GROW = 33
    MOUNT = 34
    DIAL = 35
    WATCH = 36
    FETCH_EVENTS = 37
    RESIZE = 38
    MEASURE = 39
    MOUNT_REMOTE = 40
    RECLAIM = 41
    LIMIT_DISK = 42
    BIND = 43
    UNBIND = 44
    RECORD_OPENS = 45
    PRELOAD = 46
    PACK = 47
    SET_UP = 48


class Frame(IntEnum):
    """The kinds of frame that follow a request, besides `wire.OK` and `wire.ERROR`."""

    DATA = 64
    STDOUT = 65
    STDERR = 66
    END = 67
    RECEIPT = 68
    TERMINAL = 69
    MEMBER = 70


class Flush(IntEnum):
    """The modes of a FLUSH request."""

    SYNC = 0
    # Ends every process, and leaves the root file system clean and still.
    KILL_AND_FREEZE = 1
    THAW = 2
    # Syncs, and zeroes the memory that was freed last.
    SYNC_AND_SCRUB = 3


class Cause(IntFlag):
    """What a command's wait status does not say of its end."""

    TIMEOUT = 1
    MEMORY = 2
    PROCESSES = 4
    FORK_BOMB = 8
    FILTER_LEFT = 16
    OUTPUT_DROPPED = 32
