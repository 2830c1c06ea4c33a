#include "copy.h"

#include <fcntl.h>
#include <string.h>

#include "pages.h"

enum { WRITE_BEHIND = 16 * 1024 * 1024 };

struct shared {
    struct copy *copy;
    struct payload extents[MOST_PARTS];
};

/* One thread's. The positions in `unplaced` count from the start of `packed`. */
struct packer {
    struct copy *copy;
    struct payload *extents, unplaced;
    char fresh[BATCH], old[BATCH], packed[BATCH];
    size_t packed_size;
};

static void move_extents(struct payload *to, struct payload *from, int64_t shift) {
    struct extent *extents = (struct extent *)from->data;
    for (size_t i = 0; i < from->size / sizeof *extents; i++) {
        extents[i].position += extents[i].source == SOURCE_ZERO ? 0 : shift;
        put_extent(to, extents[i]);
    }
    to->bad |= from->bad;
    from->size = 0;
}

static int flush(struct packer *packer) {
    struct copy *copy = packer->copy;
    uint64_t position = atomic_fetch_add(&copy->position, packer->packed_size);
    if (is_abandoned(copy->requester) ||
        write_at(copy->output, packer->packed, packer->packed_size, position) < 0)
        return -1;
    /* A sync follows, so the disk may as well begin. No guest is stopped meanwhile. */
    if (copy->in_background && position % WRITE_BEHIND + packer->packed_size >= WRITE_BEHIND)
        sync_file_range(copy->output, 0, 0, SYNC_FILE_RANGE_WRITE);
    move_extents(packer->extents, &packer->unplaced, position);
    packer->packed_size = 0;
    return 0;
}

static int copy_batch(struct packer *packer, int64_t offset, int64_t length) {
    const struct copy *copy = packer->copy;
    while (read_table(copy->table, packer->fresh, offset, length) < 0) {
        if (errno != EAGAIN || is_abandoned(copy->requester))
            return -1;
        wait_before_retry();
    }
    /* A checkpoint never waits for a fetch: it stores what it cannot compare. */
    bool has_old = copy->baseline && read_device(copy->baseline, packer->old, offset, length) == 0;
    if (copy->baseline && !has_old && errno != EAGAIN)
        return -1;
    for (int64_t at = 0, size; at < length; at += size) {
        size = LESSER(PAGE - (offset + at) % PAGE, length - at);
        const char *page = packer->fresh + at;
        if (has_old && are_equal(page, packer->old + at, size))
            continue;
        if (is_zero_page(page, size)) {
            put_extent(&packer->unplaced, (struct extent){offset + at, size, SOURCE_ZERO, 0});
            continue;
        }
        if (packer->packed_size + size > BATCH && flush(packer) < 0)
            return -1;
        put_extent(&packer->unplaced, (struct extent){offset + at, size, 0, packer->packed_size});
        memcpy(packer->packed + packer->packed_size, page, size);
        packer->packed_size += size;
    }
    return 0;
}

static int pack(struct packer *packer, const struct part *part) {
    for (size_t i = 0; i < part->count; i++) {
        struct extent extent = extent_in(part, i);
        if (extent.source == SOURCE_ZERO) {
            put_extent(&packer->unplaced, extent);
            continue;
        }
        for (int64_t at = 0; at < extent.length; at += BATCH)
            if (copy_batch(packer, extent.offset + at, LESSER(BATCH, extent.length - at)) < 0)
                return -1;
    }
    return flush(packer);
}

static int copy_part(const struct part *part) {
    struct shared *shared = part->context;
    scoped_memory struct packer *packer = calloc(1, sizeof *packer);
    if (!packer)
        return -1;
    packer->copy = shared->copy;
    packer->extents = &shared->extents[part->number];
    int result = pack(packer, part), cause = errno;
    release_payload(&packer->unplaced);
    errno = cause;
    return result;
}

int copy_table(struct copy *copy, struct payload *extents) {
    const struct table *table = copy->table;
    errno = EINVAL;
    for (size_t i = 0; i < table->extent_count; i++)
        if ((table->extents[i].offset | table->extents[i].length) % SECTOR)
            return -1;
    struct shared shared = {.copy = copy};
    int result = work_in_parts(table->extents, table->extent_count, MOST_PARTS, copy_part, &shared);
    int cause = errno;
    for (size_t i = 0; i < MOST_PARTS; i++) {
        move_extents(extents, &shared.extents[i], 0);
        release_payload(&shared.extents[i]);
    }
    errno = cause;
    return result;
}
