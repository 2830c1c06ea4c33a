/* envd's requests and replies. docs/formats.md describes them. */
#pragma once

#include "wire.h"

enum { PROTOCOL = 1, CONTROL_PORT = 49983, LARGEST_FRAME = 4 * 1024 * 1024 };

enum {
    /* The first frame of a connection. */
    GREET = 16,
    SET_CLOCK,
    START,
    ATTACH,
    LIST_COMMANDS,
    SEND_INPUT,
    CLOSE_INPUT,
    SEND_SIGNAL,
    STAT,
    LIST_DIRECTORY,
    MAKE_DIRECTORY,
    MOVE,
    REMOVE,
    READ_FILE,
    WRITE_FILE,
    UNPACK,
    FLUSH,
    GROW,
    MOUNT,
    DIAL,
    WATCH,
    FETCH_EVENTS,
    RESIZE,
    MEASURE,
    MOUNT_REMOTE,
    RECLAIM,
    LIMIT_DISK,
    BIND,
    UNBIND,
    RECORD_OPENS,
    PRELOAD,
    PACK,
    SET_UP,

    /* What follows it. */
    FRAME_DATA = 64,
    FRAME_STDOUT,
    FRAME_STDERR,
    FRAME_END,
    FRAME_RECEIPT,
    FRAME_TERMINAL,
    FRAME_MEMBER,
};

/* Error codes beyond errno's. */
enum { NO_SUCH_USER = 1000 };

/* What a command's wait status does not say of its end. */
enum {
    CAUSE_TIMEOUT = 1,
    CAUSE_MEMORY = 2,
    CAUSE_PROCESSES = 4,
    CAUSE_FORK_BOMB = 8,
    CAUSE_FILTER_LEFT = 16,
    CAUSE_OUTPUT_DROPPED = 32,
};
