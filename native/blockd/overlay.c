#include "overlay.h"

#include "pages.h"

/* Makes private only the pages that really differ. What cannot be compared is written. */
static int write_batch(const struct overlay *overlay, char *fresh, char *old, int64_t offset,
                       int64_t length) {
    while (read_device(overlay->wanted, fresh, offset, length) < 0) {
        if (errno != EAGAIN || is_abandoned(overlay->requester))
            return -1;
        wait_before_retry();
    }
    bool has_old = read_device(overlay->mapped, old, offset, length) == 0;
    int64_t address = overlay->address + offset - overlay->offset;
    for (int64_t start = 0, end; start < length; start = end + PAGE) {
        for (end = start; end < length; end = LESSER(end + PAGE, length))
            if (has_old && are_equal(fresh + end, old + end, LESSER(PAGE, length - end)))
                break;
        if (write_at(overlay->output, fresh + start, end - start, address + start) < 0)
            return -1;
    }
    return 0;
}

static int write_part(const struct part *part) {
    scoped_memory char *buffers = malloc(2 * BATCH);
    for (size_t i = 0; buffers && i < part->count; i++) {
        struct extent range = extent_in(part, i);
        for (int64_t at = 0; at < range.length; at += BATCH)
            if (write_batch(part->context, buffers, buffers + BATCH, range.offset + at,
                            LESSER(BATCH, range.length - at)) < 0)
                return -1;
    }
    return buffers ? 0 : -1;
}

int write_overlay(struct overlay *overlay) {
    scoped_payload ranges = {0};
    pthread_rwlock_rdlock(&overlay->wanted->lock);
    pthread_rwlock_rdlock(&overlay->mapped->lock);
    put_differences(&overlay->wanted->table, &overlay->mapped->table, overlay->offset,
                    overlay->offset + overlay->length, &ranges);
    pthread_rwlock_unlock(&overlay->mapped->lock);
    pthread_rwlock_unlock(&overlay->wanted->lock);
    errno = ENOMEM;
    if (ranges.bad)
        return -1;
    size_t count = ranges.size / sizeof(struct extent);
    return work_in_parts((struct extent *)ranges.data, count, MOST_PARTS, write_part, overlay);
}
