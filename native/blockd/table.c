#include "table.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "presence.h"

/* A layer file or a frozen process's memory, opened once however many tables name it. */
struct source {
    struct source *next;
    dev_t device;
    ino_t inode;
    int fd;
    pid_t process;
    size_t users;
    /* NULL if all of it is here. */
    struct presence *_Atomic presence;
    atomic_uint drops;
    char path[];
};

enum { BUCKETS = 4096 };

/* By their inodes. */
static struct source *sources[BUCKETS];
static pthread_mutex_t sources_lock = PTHREAD_MUTEX_INITIALIZER;

/* 0 unless the path is a process's memory. */
static pid_t process_of(const char *path) {
    int pid, length = 0;
    return sscanf(path, "/proc/%d/mem%n", &pid, &length) == 1 && length && !path[length] ? pid : 0;
}

static struct source *open_source(const char *path) {
    struct stat status;
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0)
        return NULL;
    pthread_mutex_lock(&sources_lock);
    struct source **bucket = &sources[status.st_ino % BUCKETS], *source = *bucket;
    while (source && (source->inode != status.st_ino || source->device != status.st_dev))
        source = source->next;
    if (!source && (source = calloc(1, sizeof *source + strlen(path) + 1))) {
        struct presence *presence;
        if (open_presence(path, &presence) < 0) {
            release_memory(&source);
        } else {
            *source = (struct source){*bucket, status.st_dev, status.st_ino, steal_fd(&fd),
                                      process_of(path), .presence = presence};
            strcpy(source->path, path);
            *bucket = source;
        }
    }
    if (source)
        source->users++;
    pthread_mutex_unlock(&sources_lock);
    return source;
}

static void close_source(struct source *source) {
    pthread_mutex_lock(&sources_lock);
    bool last = --source->users == 0;
    if (last) {
        struct source **link = &sources[source->inode % BUCKETS];
        while (*link != source)
            link = &(*link)->next;
        *link = source->next;
    }
    pthread_mutex_unlock(&sources_lock);
    if (last) {
        release_fd(&source->fd);
        close_presence(source->presence);
        free(source);
    }
}

int announce_drop(const char *path) {
    struct source *source = open_source(path);
    if (!source)
        return -1;
    pthread_mutex_lock(&sources_lock);
    struct presence *presence = source->presence;
    int result = presence ? 0 : open_presence(path, &presence), cause = errno;
    source->presence = presence;
    source->drops++;
    pthread_mutex_unlock(&sources_lock);
    close_source(source);
    errno = cause;
    return result;
}

static bool is_well_formed(const struct table *table) {
    int64_t end = 0;
    for (size_t i = 0; i < table->extent_count; i++) {
        const struct extent *extent = &table->extents[i];
        if (extent->offset < end || extent->length <= 0 || extent->position < 0 ||
            extent->source < SOURCE_ZERO || extent->source >= (int64_t)table->source_count ||
            __builtin_add_overflow(extent->offset, extent->length, &end))
            return false;
    }
    return true;
}

int take_table(struct message *message, struct table *table) {
    size_t count = take_count(message), size;
    if (!(table->sources = calloc(count + 1, sizeof *table->sources)))
        return -1;
    for (; table->source_count < count; table->source_count++)
        if (!(table->sources[table->source_count] = open_source(take_text(message))))
            return -1;
    const void *extents = take_bytes(message, &size);
    if (!(table->extents = malloc(size + 1)))
        return -1;
    memcpy(table->extents, extents, size);
    table->extent_count = size / sizeof(struct extent);
    errno = EINVAL;
    return message->bad || size % sizeof(struct extent) || !is_well_formed(table) ? -1 : 0;
}

void put_table(struct payload *record, const struct table *table) {
    put_number(record, table->source_count);
    for (size_t i = 0; i < table->source_count; i++)
        put_text(record, table->sources[i]->path);
    put_bytes(record, table->extents, table->extent_count * sizeof(struct extent));
    for (size_t i = 0; i < table->source_count; i++)
        put_number(record, table->sources[i]->inode);
}

int retake_table(struct message *record, struct table *table) {
    if (take_table(record, table) < 0)
        return -1;
    errno = ESRCH;
    for (size_t i = 0; i < table->source_count; i++)
        if (take_number(record) != table->sources[i]->inode && table->sources[i]->process)
            return -1;
    return 0;
}

void release_table(struct table *table) {
    for (size_t i = 0; i < table->source_count; i++)
        close_source(table->sources[i]);
    release_memory(&table->sources);
    release_memory(&table->extents);
    *table = (struct table){0};
}

int read_at(int fd, void *buffer, size_t length, uint64_t position) {
    for (size_t done = 0; done < length;) {
        ssize_t got = pread(fd, (char *)buffer + done, length - done, position + done);
        if (got == 0) /* A cut file or a dead process must never pass for zeros. */
            errno = EIO;
        if (got > 0)
            done += got;
        else if (errno != EINTR)
            return -1;
    }
    return 0;
}

int write_at(int fd, const void *buffer, size_t length, uint64_t position) {
    for (size_t done = 0; done < length;) {
        ssize_t put = pwrite(fd, (const char *)buffer + done, length - done, position + done);
        if (put == 0) /* The memory of a process that has ended takes nothing. */
            errno = ESRCH;
        if (put > 0)
            done += put;
        else if (errno != EINTR)
            return -1;
    }
    return 0;
}

/* process_vm_readv copies once where /proc/PID/mem copies twice, but it goes by pid. So the open
   file is read afterwards: if the process is still there, the pid was not someone else's. */
static int read_source(struct source *source, char *buffer, size_t length, uint64_t position) {
    struct iovec here = {buffer, length}, there = {(void *)(uintptr_t)position, length};
    if (source->process && process_vm_readv(source->process, &here, 1, &there, 1, 0) == (long)length)
        length = 1;
    /* A chunk that was in the map may have become a hole before it was read. */
    for (unsigned drops = source->drops, now;; drops = now) {
        if ((source->presence && require_present(source->presence, position, length) < 0) ||
            read_at(source->fd, buffer, length, position) < 0)
            return -1;
        if ((now = source->drops) == drops)
            return 0;
    }
}

static size_t first_ending_after(const struct table *table, int64_t offset) {
    size_t low = 0, high = table->extent_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (table->extents[middle].offset + table->extents[middle].length <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int read_table(const struct table *table, void *buffer, uint64_t offset, size_t length) {
    char *out = buffer;
    int64_t at = offset, end = offset + length;
    for (size_t i = first_ending_after(table, at); i < table->extent_count && at < end; i++) {
        const struct extent *extent = &table->extents[i];
        if (extent->offset >= end)
            break;
        if (extent->source == SOURCE_ZERO)
            continue;
        if (extent->offset > at) {
            memset(out + (at - offset), 0, extent->offset - at);
            at = extent->offset;
        }
        int64_t stop = LESSER(end, extent->offset + extent->length);
        if (read_source(table->sources[extent->source], out + (at - offset), stop - at,
                        extent->position + (at - extent->offset)) < 0)
            return -1;
        at = stop;
    }
    memset(out + (at - offset), 0, end - at);
    return 0;
}

/* Where a byte lies, and the offset up to which its neighbours follow it. Zeros lie nowhere. */
struct place {
    const struct source *source;
    int64_t position, end;
};

static struct place place_of(const struct table *table, size_t *next, int64_t offset) {
    const struct extent *extents = table->extents;
    while (*next < table->extent_count && extents[*next].offset + extents[*next].length <= offset)
        ++*next;
    if (*next == table->extent_count)
        return (struct place){.end = INT64_MAX};
    struct extent extent = extents[*next];
    if (extent.offset > offset)
        return (struct place){.end = extent.offset};
    if (extent.source == SOURCE_ZERO)
        return (struct place){.end = extent.offset + extent.length};
    return (struct place){table->sources[extent.source], extent.position + offset - extent.offset,
                          extent.offset + extent.length};
}

void put_differences(const struct table *left, const struct table *right, int64_t start, int64_t end,
                     struct payload *extents) {
    size_t next_left = 0, next_right = 0;
    for (int64_t at = start, stop; at < end; at = stop) {
        struct place one = place_of(left, &next_left, at), other = place_of(right, &next_right, at);
        stop = LESSER(LESSER(one.end, other.end), end);
        if (one.source != other.source || one.position != other.position)
            put_extent(extents, (struct extent){at, stop - at, 0, at});
    }
}

void put_extent(struct payload *extents, struct extent extent) {
    if (extents->size > 0) {
        struct extent *last = (struct extent *)(extents->data + extents->size) - 1;
        if (last->offset + last->length == extent.offset && last->source == extent.source &&
            (extent.source == SOURCE_ZERO || last->position + last->length == extent.position)) {
            last->length += extent.length;
            return;
        }
    }
    put_raw(extents, &extent, sizeof extent);
}
