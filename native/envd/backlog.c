#include "backlog.h"

#include <string.h>

/* Room for both pipes' last reads, and for the exit status. */
enum { SPARE_FRAMES = 4 };

bool is_backlog_full(const struct backlog *backlog) {
    return backlog->bytes >= BACKLOG_BYTES ||
           backlog->next - backlog->first >= BACKLOG_FRAMES - SPARE_FRAMES;
}

int append_output(struct backlog *backlog, uint8_t kind, const void *data, size_t size) {
    struct frame *frame = &backlog->frames[(backlog->next - 1) % BACKLOG_FRAMES];
    bool joins = backlog->next > backlog->unsent && backlog->next > backlog->first &&
                 frame->bytes[FRAME_HEADER - 1] == kind && frame->size + size <= LARGEST_OUTPUT;
    if (!joins)
        frame = &backlog->frames[backlog->next % BACKLOG_FRAMES];
    size_t start = joins ? frame->size : FRAME_HEADER;
    uint8_t *bytes = realloc(frame->bytes, start + size);
    if (!bytes)
        return -1;
    memcpy(bytes + start, data, size);
    write_frame_header(bytes, kind, start + size - FRAME_HEADER);
    backlog->bytes += start + size - frame->size;
    backlog->next += !joins;
    *frame = (struct frame){bytes, start + size};
    return 0;
}

const struct frame *frame_to_send(struct backlog *backlog, uint64_t number) {
    if (backlog->unsent <= number)
        backlog->unsent = number + 1;
    return &backlog->frames[number % BACKLOG_FRAMES];
}

void drop_frames_before(struct backlog *backlog, uint64_t number) {
    for (; backlog->first < LESSER(number, backlog->next); backlog->first++) {
        struct frame *frame = &backlog->frames[backlog->first % BACKLOG_FRAMES];
        backlog->bytes -= frame->size;
        free(frame->bytes);
        *frame = (struct frame){0};
    }
}
