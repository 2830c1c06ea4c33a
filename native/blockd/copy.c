#include "copy.h"

#include <poll.h>
#include <string.h>

enum { PAGE = 4096, BATCH = 256 * 1024, YIELD_US = 20 * 1000, YIELD_EVERY = 1024 * 1024 };

struct buffers {
    char fresh[BATCH], old[BATCH], packed[BATCH];
    size_t packed_size;
};

struct pace {
    unsigned own_reads, others;
    int64_t copied;
};

/* musl's memcmp goes a byte at a time. These vectorize, and stop at the first line that differs. */
typedef uint64_t line __attribute__((vector_size(64), aligned(1), may_alias));

static bool are_equal(const char *left, const char *right, size_t length) {
    for (size_t at = 0; at < length; at += sizeof(line))
        if (__builtin_reduce_or(*(const line *)(left + at) ^ *(const line *)(right + at)))
            return false;
    return true;
}

static bool is_zero(const char *data, size_t length) {
    static const char zeros[PAGE];
    return are_equal(data, zeros, length);
}

static bool is_abandoned(const struct copy *copy) {
    struct pollfd requester = {copy->requester, POLLRDHUP, 0};
    bool has_gone = poll(&requester, 1, 0) > 0;
    errno = ECANCELED;
    return has_gone;
}

static int flush(struct copy *copy, struct buffers *buffers) {
    if (is_abandoned(copy))
        return -1;
    if (write_at(copy->output, buffers->packed, buffers->packed_size, copy->position) < 0)
        return -1;
    copy->position += buffers->packed_size;
    buffers->packed_size = 0;
    return 0;
}

static int copy_batch(struct copy *copy, struct buffers *buffers, int64_t offset, int64_t length,
                      struct payload *extents) {
    while (read_table(copy->table, buffers->fresh, offset, length) < 0) {
        if (errno != EAGAIN || is_abandoned(copy))
            return -1;
        wait_before_retry();
    }
    /* A checkpoint never waits for a fetch: it stores what it cannot compare. */
    bool has_old = copy->baseline && read_device(copy->baseline, buffers->old, offset, length) == 0;
    if (copy->baseline && !has_old && errno != EAGAIN)
        return -1;
    for (int64_t at = 0, size; at < length; at += size) {
        size = LESSER(PAGE - (offset + at) % PAGE, length - at);
        const char *page = buffers->fresh + at;
        if (has_old && are_equal(page, buffers->old + at, size))
            continue;
        if (is_zero(page, size)) {
            put_extent(extents, (struct extent){offset + at, size, SOURCE_ZERO, 0});
            continue;
        }
        if (buffers->packed_size + size > BATCH && flush(copy, buffers) < 0)
            return -1;
        int64_t position = copy->position + buffers->packed_size;
        put_extent(extents, (struct extent){offset + at, size, 0, position});
        memcpy(buffers->packed + buffers->packed_size, page, size);
        buffers->packed_size += size;
    }
    return 0;
}

/* A guest that has just resumed waits for each page that it reads from the same source, and nobody
   waits for a drain. It slows down meanwhile, but never stands still. */
static void yield_to_readers(const struct copy *copy, struct pace *pace, int64_t source,
                             int64_t length) {
    pace->own_reads++;
    if (!copy->in_background || (pace->copied += length) < YIELD_EVERY)
        return;
    unsigned others = count_reads(copy->table, source) - pace->own_reads;
    if (others != pace->others && copy->table->source_count == 1)
        usleep(YIELD_US);
    *pace = (struct pace){.own_reads = pace->own_reads, .others = others};
}

int copy_table(struct copy *copy, struct payload *extents) {
    scoped_memory struct buffers *buffers = calloc(1, sizeof *buffers);
    struct pace pace = {0};
    if (!buffers)
        return -1;
    for (size_t i = 0; i < copy->table->extent_count; i++) {
        struct extent extent = copy->table->extents[i];
        if ((extent.offset | extent.length) % SECTOR) {
            errno = EINVAL;
            return -1;
        }
        if (extent.source == SOURCE_ZERO) {
            put_extent(extents, extent);
            continue;
        }
        for (int64_t at = 0; at < extent.length; at += BATCH) {
            int64_t length = LESSER(BATCH, extent.length - at);
            if (copy_batch(copy, buffers, extent.offset + at, length, extents) < 0)
                return -1;
            yield_to_readers(copy, &pace, extent.source, length);
        }
    }
    return flush(copy, buffers);
}
