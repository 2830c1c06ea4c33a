/* A command's output that no client has received yet, as numbered frames ready to send. */
#pragma once

#include "protocol.h"

enum { BACKLOG_BYTES = 1024 * 1024, BACKLOG_FRAMES = 1024, LARGEST_OUTPUT = 64 * 1024 };

struct frame {
    uint8_t *bytes;
    size_t size;
};

struct backlog {
    struct frame frames[BACKLOG_FRAMES];
    /* Frames `first` up to `next` are held. Those from `unsent` on can still grow. */
    uint64_t first, unsent, next;
    size_t bytes;
};

bool is_backlog_full(const struct backlog *backlog);
int append_output(struct backlog *backlog, uint8_t kind, const void *data, size_t size);
/* A frame that is about to be sent, and so will not grow again. */
const struct frame *frame_to_send(struct backlog *backlog, uint64_t number);
void drop_frames_before(struct backlog *backlog, uint64_t number);
