#include "overlay.h"

#include "pages.h"

static int read_wanted(const struct overlay *overlay, char *buffer, int64_t offset, int64_t length) {
    while (read_device(overlay->wanted, buffer, offset, length) < 0) {
        if (errno != EAGAIN || is_abandoned(overlay->requester))
            return -1;
        wait_before_retry();
    }
    return 0;
}

/* Makes private only the pages that really differ. What cannot be compared is written. */
static int write_batch(const struct overlay *overlay, char *fresh, char *old, int64_t offset,
                       int64_t length) {
    if (read_wanted(overlay, fresh, offset, length) < 0)
        return -1;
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

void put_view_differences(struct device *left, struct device *right, int64_t start, int64_t end,
                          struct payload *extents) {
    if (left == right)
        return;
    pthread_rwlock_rdlock(&left->lock);
    pthread_rwlock_rdlock(&right->lock);
    put_differences(&left->table, &right->table, start, end, extents);
    pthread_rwlock_unlock(&right->lock);
    pthread_rwlock_unlock(&left->lock);
}

int write_overlay(struct overlay *overlay) {
    scoped_payload ranges = {0};
    put_view_differences(overlay->wanted, overlay->mapped, overlay->offset,
                         overlay->offset + overlay->length, &ranges);
    errno = ENOMEM;
    if (ranges.bad)
        return -1;
    size_t count = ranges.size / sizeof(struct extent);
    return work_in_parts((struct extent *)ranges.data, count, MOST_PARTS, write_part, overlay);
}

/* What has yet to be fetched counts as unequal. */
int put_unequal_pages(const struct table *table, struct device *wanted, struct payload *extents) {
    scoped_memory char *present = malloc(2 * BATCH);
    for (size_t i = 0; present && i < table->extent_count; i++) {
        struct extent range = table->extents[i];
        for (int64_t done = 0; done < range.length; done += BATCH) {
            int64_t offset = range.offset + done, length = LESSER(BATCH, range.length - done);
            if (read_table(table, present, offset, length) < 0)
                return -1;
            bool is_known = read_device(wanted, present + BATCH, offset, length) == 0;
            for (int64_t at = 0; at < length; at += PAGE)
                if (!is_known || !are_equal(present + at, present + BATCH + at, PAGE))
                    put_extent(extents, (struct extent){offset + at, PAGE, 0, offset + at});
        }
    }
    return present ? 0 : -1;
}

static int fill_batch(const struct overlay *overlay, char *buffer, struct extent range) {
    if (read_wanted(overlay, buffer, range.offset, range.length) < 0)
        return -1;
    for (int64_t start = 0, end; start < range.length; start = end + PAGE) {
        for (end = start; end < range.length && !is_zero_page(buffer + end, PAGE);)
            end = LESSER(end + PAGE, range.length);
        if (write_at(overlay->output, buffer + start, end - start, range.position + start) < 0)
            return -1;
    }
    return 0;
}

int fill_ranges(const struct overlay *overlay, const struct extent *ranges, size_t count) {
    scoped_memory char *buffer = malloc(BATCH);
    for (size_t i = 0; buffer && i < count; i++) {
        for (int64_t at = 0; at < ranges[i].length; at += BATCH) {
            struct extent batch = {ranges[i].offset + at, LESSER(BATCH, ranges[i].length - at), 0,
                                   ranges[i].position + at};
            if (fill_batch(overlay, buffer, batch) < 0)
                return -1;
        }
    }
    return buffer ? 0 : -1;
}
