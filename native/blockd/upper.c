#include "upper.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

/* The disk's byte N lies at HEADER + N, which is where a sealed layer's index can point. */
enum { HEADER = 4096, WORDS = 512, GROUP_SECTORS = WORDS * 64 };

/* Bitmaps for 16 MiB. The file's holes cannot replace them: the file system allocates whole
   blocks, and a guest may write one sector. */
struct group {
    uint64_t data[WORDS], zeros[WORDS];
};

/* The start of the bitmaps' file. Groups follow it, and take no memory until they are touched. */
struct summary {
    uint64_t revision;
    atomic_int failure;
    bool has_group[];
};

struct upper {
    pthread_mutex_t lock;
    char *path, *bitmaps;
    int fd, directory;
    size_t group_count, mapped_size;
    struct summary *summary;
    struct group *groups;
};

/* The mapping keeps the file's lock, which tells that it is in use. */
static int map_bitmaps(struct upper *upper, bool is_new) {
    size_t first = (sizeof(struct summary) + upper->group_count) / sizeof(struct group) + 1;
    upper->mapped_size = (first + upper->group_count) * sizeof(struct group);
    int flags = O_RDWR | O_CLOEXEC | (is_new ? O_CREAT | O_EXCL : 0);
    scoped_fd int fd = openat(upper->directory, upper->bitmaps, flags, 0600);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0 || ftruncate(fd, upper->mapped_size) < 0)
        return -1;
    void *mapped = mmap(NULL, upper->mapped_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return -1;
    upper->summary = mapped;
    upper->groups = (struct group *)mapped + first;
    return 0;
}

struct upper *open_upper(const char *path, uint64_t size, int directory, const char *bitmaps,
                         bool is_new) {
    struct upper *upper = calloc(1, sizeof *upper);
    if (!upper)
        return NULL;
    pthread_mutex_init(&upper->lock, NULL);
    upper->directory = directory;
    upper->group_count = size / SECTOR / GROUP_SECTORS + 1;
    if ((upper->fd = open(path, O_RDWR | O_CLOEXEC)) >= 0 && (upper->path = strdup(path)) &&
        (upper->bitmaps = strdup(bitmaps)) && map_bitmaps(upper, is_new) == 0)
        return upper;
    int cause = errno;
    close_upper(upper);
    errno = cause;
    return NULL;
}

void close_upper(struct upper *upper) {
    if (!upper)
        return;
    if (upper->summary)
        munmap(upper->summary, upper->mapped_size);
    if (upper->bitmaps)
        unlinkat(upper->directory, upper->bitmaps, 0);
    release_fd(&upper->fd);
    free(upper->bitmaps);
    free(upper->path);
    free(upper);
}

bool is_upper_open(int directory, const char *bitmaps) {
    scoped_fd int fd = openat(directory, bitmaps, O_RDONLY | O_CLOEXEC);
    return flock(fd, LOCK_EX | LOCK_NB) < 0;
}

const char *upper_path(const struct upper *upper) {
    return upper->path;
}

const char *upper_bitmaps(const struct upper *upper) {
    return upper->bitmaps;
}

void set_upper_failure(struct upper *upper, int failure) {
    upper->summary->failure = failure;
}

int upper_failure(const struct upper *upper) {
    return upper->summary->failure;
}

/* A crash can leave this half done, but then the request that called for it is sent again. */
static void mark(struct upper *upper, uint64_t offset, uint64_t length, enum holding holding) {
    uint64_t sector = offset / SECTOR, end = (offset + length) / SECTOR;
    pthread_mutex_lock(&upper->lock);
    upper->summary->revision++;
    while (sector < end) {
        struct group *group = &upper->groups[sector / GROUP_SECTORS];
        upper->summary->has_group[sector / GROUP_SECTORS] = true;
        size_t word = sector % GROUP_SECTORS / 64, bit = sector % 64;
        size_t count = LESSER(64 - bit, end - sector);
        uint64_t mask = ~UINT64_C(0) >> (64 - count) << bit;
        (holding == HOLDS_DATA ? group->data : group->zeros)[word] |= mask;
        (holding == HOLDS_DATA ? group->zeros : group->data)[word] &= ~mask;
        sector += count;
    }
    pthread_mutex_unlock(&upper->lock);
}

/* What `sector` holds, and how far that is known to go on from one look at the bitmaps. */
static enum holding look(const struct upper *upper, uint64_t sector, uint64_t *count) {
    const struct group *group = &upper->groups[sector / GROUP_SECTORS];
    if (!upper->summary->has_group[sector / GROUP_SECTORS]) {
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

static _Atomic uint64_t reserve;

void keep_reserve(uint64_t bytes) {
    reserve = bytes;
}

static bool has_room(const struct upper *upper) {
    struct statvfs disk;
    bool is_short =
        reserve && fstatvfs(upper->fd, &disk) == 0 && disk.f_bavail * disk.f_frsize < reserve;
    errno = ENOSPC;
    return !is_short;
}

int write_upper(struct upper *upper, const void *buffer, uint64_t offset, size_t length) {
    if (!has_room(upper) || write_at(upper->fd, buffer, length, HEADER + offset) < 0)
        return -1;
    mark(upper, offset, length, HOLDS_DATA);
    return 0;
}

void discard_upper(struct upper *upper, uint64_t offset, uint64_t length) {
    mark(upper, offset, length, HOLDS_ZEROS);
    /* Only returns space: the bitmap already says zeros, so a failure changes no content. */
    fallocate(upper->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, HEADER + offset, length);
}

uint64_t upper_revision(struct upper *upper) {
    pthread_mutex_lock(&upper->lock);
    uint64_t revision = upper->summary->revision;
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
