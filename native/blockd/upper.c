#include "upper.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>

/* The disk's byte N lies at HEADER + N, which is where a sealed layer's index can point. */
enum { HEADER = 4096, WORDS = 512, GROUP_SECTORS = WORDS * 64 };

/* Bitmaps for 16 MiB, allocated on first use. The file's holes cannot replace them: the file
   system allocates whole blocks, and a guest may write one sector. */
struct group {
    uint64_t data[WORDS], zeros[WORDS];
};

struct upper {
    pthread_mutex_t lock;
    char *path;
    int fd;
    uint64_t revision;
    size_t group_count;
    struct group *groups[];
};

struct upper *open_upper(const char *path, uint64_t size) {
    size_t count = size / SECTOR / GROUP_SECTORS + 1;
    scoped_fd int fd = open(path, O_RDWR | O_CLOEXEC);
    struct upper *upper = fd < 0 ? NULL : calloc(1, sizeof *upper + count * sizeof(void *));
    if (!upper || !(upper->path = strdup(path))) {
        release_memory(&upper);
        return NULL;
    }
    pthread_mutex_init(&upper->lock, NULL);
    upper->fd = steal_fd(&fd);
    upper->group_count = count;
    return upper;
}

void close_upper(struct upper *upper) {
    if (!upper)
        return;
    for (size_t i = 0; i < upper->group_count; i++)
        free(upper->groups[i]);
    release_fd(&upper->fd);
    free(upper->path);
    free(upper);
}

const char *upper_path(const struct upper *upper) {
    return upper->path;
}

static int mark(struct upper *upper, uint64_t offset, uint64_t length, enum holding holding) {
    uint64_t sector = offset / SECTOR, end = (offset + length) / SECTOR;
    pthread_mutex_lock(&upper->lock);
    upper->revision++;
    while (sector < end) {
        struct group **group = &upper->groups[sector / GROUP_SECTORS];
        if (!*group && !(*group = calloc(1, sizeof **group)))
            break;
        size_t word = sector % GROUP_SECTORS / 64, bit = sector % 64;
        size_t count = LESSER(64 - bit, end - sector);
        uint64_t mask = ~UINT64_C(0) >> (64 - count) << bit;
        (holding == HOLDS_DATA ? (*group)->data : (*group)->zeros)[word] |= mask;
        (holding == HOLDS_DATA ? (*group)->zeros : (*group)->data)[word] &= ~mask;
        sector += count;
    }
    pthread_mutex_unlock(&upper->lock);
    return sector < end ? -1 : 0;
}

/* What `sector` holds, and how far that is known to go on from one look at the bitmaps. */
static enum holding look(const struct upper *upper, uint64_t sector, uint64_t *count) {
    const struct group *group = upper->groups[sector / GROUP_SECTORS];
    if (!group) {
        *count = GROUP_SECTORS - sector % GROUP_SECTORS;
        return HOLDS_NOTHING;
    }
    size_t word = sector % GROUP_SECTORS / 64, bit = sector % 64;
    uint64_t data = group->data[word] >> bit, zeros = group->zeros[word] >> bit;
    uint64_t unlike = data & 1 ? ~data : zeros & 1 ? ~zeros : data | zeros;
    *count = unlike ? (uint64_t)__builtin_ctzll(unlike) : 64 - bit;
    return data & 1 ? HOLDS_DATA : zeros & 1 ? HOLDS_ZEROS : HOLDS_NOTHING;
}

enum holding upper_run(struct upper *upper, uint64_t offset, size_t *length) {
    uint64_t sector = offset / SECTOR, count;
    pthread_mutex_lock(&upper->lock);
    enum holding holding = look(upper, sector, &count);
    do
        sector += count;
    while (sector * SECTOR < offset + *length && look(upper, sector, &count) == holding);
    pthread_mutex_unlock(&upper->lock);
    *length = LESSER(*length, sector * SECTOR - offset);
    return holding;
}

int read_upper(struct upper *upper, void *buffer, uint64_t offset, size_t length) {
    return read_at(upper->fd, buffer, length, HEADER + offset);
}

int write_upper(struct upper *upper, const void *buffer, uint64_t offset, size_t length) {
    if (write_at(upper->fd, buffer, length, HEADER + offset) < 0)
        return -1;
    return mark(upper, offset, length, HOLDS_DATA);
}

int discard_upper(struct upper *upper, uint64_t offset, uint64_t length) {
    if (mark(upper, offset, length, HOLDS_ZEROS) < 0)
        return -1;
    /* Only returns space: the bitmap already says zeros, so a failure changes no content. */
    fallocate(upper->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, HEADER + offset, length);
    return 0;
}

uint64_t upper_revision(struct upper *upper) {
    pthread_mutex_lock(&upper->lock);
    uint64_t revision = upper->revision;
    pthread_mutex_unlock(&upper->lock);
    return revision;
}

void put_upper_extents(struct upper *upper, struct payload *extents) {
    pthread_mutex_lock(&upper->lock);
    for (uint64_t sector = 0, count; sector < upper->group_count * GROUP_SECTORS; sector += count) {
        enum holding holding = look(upper, sector, &count);
        int64_t offset = sector * SECTOR, length = count * SECTOR;
        if (holding == HOLDS_DATA)
            put_extent(extents, (struct extent){offset, length, 0, HEADER + offset});
        else if (holding == HOLDS_ZEROS)
            put_extent(extents, (struct extent){offset, length, SOURCE_ZERO, 0});
    }
    pthread_mutex_unlock(&upper->lock);
}
