#include "device.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

#include "presence.h"

enum { RETRY_US = 200 * 1000, UNIT = 64 * 1024, BUCKETS = 4096, SERIAL_BITS = 40 };

/* Those that are published, by their names, and all by their serials. */
static struct device *devices[BUCKETS], *buckets[BUCKETS];
static atomic_uint_fast64_t serials;
static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t buckets_lock = PTHREAD_RWLOCK_INITIALIZER;

void begin_serials(uint64_t generation) {
    serials = (generation + 1) << SERIAL_BITS;
}

uint64_t new_serial(void) {
    return serials++;
}

static struct device **link_to_serial(uint64_t serial) {
    struct device **link = &buckets[serial % BUCKETS];
    while (*link && (*link)->serial != serial)
        link = &(*link)->next_in_bucket;
    return link;
}

struct device *new_device(const char *name, enum device_kind kind, uint64_t size, uint64_t serial) {
    struct device *device = calloc(1, sizeof *device);
    if (!device || !(device->name = strdup(name))) {
        release_memory(&device);
        return NULL;
    }
    if (kind != DEVICE_DISK && !(device->read_at = calloc(size / UNIT + 1, sizeof(uint32_t)))) {
        free(device->name);
        release_memory(&device);
        return NULL;
    }
    device->kind = kind;
    device->size = size;
    device->serial = serial;
    device->holders = 1;
    pthread_rwlock_init(&device->lock, NULL);
    pthread_rwlock_wrlock(&buckets_lock);
    *link_to_serial(serial) = device;
    pthread_rwlock_unlock(&buckets_lock);
    return device;
}

struct device *find_serial(uint64_t serial) {
    pthread_rwlock_rdlock(&buckets_lock);
    struct device *device = *link_to_serial(serial);
    /* One with no holder is on its way out. */
    size_t holders = device ? device->holders : 0;
    while (holders && !atomic_compare_exchange_weak(&device->holders, &holders, holders + 1))
        continue;
    pthread_rwlock_unlock(&buckets_lock);
    errno = ENOENT;
    return holders ? device : NULL;
}

static struct device **link_to(const char *name) {
    uint32_t hash = 0;
    for (const char *at = name; *at; at++)
        hash = hash * 31 + (unsigned char)*at;
    struct device **link = &devices[hash % BUCKETS];
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    return link;
}

struct device *find_device(const char *name) {
    pthread_mutex_lock(&devices_lock);
    struct device *device = *link_to(name);
    if (device)
        hold_device(device);
    pthread_mutex_unlock(&devices_lock);
    errno = ENOENT;
    return device;
}

int publish_device(struct device *device) {
    pthread_mutex_lock(&devices_lock);
    struct device **link = link_to(device->name);
    bool taken = *link != NULL;
    if (!taken) {
        hold_device(device);
        *link = device;
    }
    pthread_mutex_unlock(&devices_lock);
    errno = EEXIST;
    return taken ? -1 : 0;
}

void withdraw_device(struct device *device) {
    pthread_mutex_lock(&devices_lock);
    struct device **link = link_to(device->name);
    bool published = *link == device;
    if (published)
        *link = device->next;
    pthread_mutex_unlock(&devices_lock);
    device->is_patient = false;
    device->is_withdrawn = true;
    if (published)
        drop_device(device, 1);
}

void put_device_names(struct payload *payload) {
    pthread_mutex_lock(&devices_lock);
    for (size_t i = 0; i < BUCKETS; i++)
        for (struct device *device = devices[i]; device; device = device->next)
            put_text(payload, device->name);
    pthread_mutex_unlock(&devices_lock);
}

void put_stalled_devices(struct payload *payload) {
    pthread_mutex_lock(&devices_lock);
    for (size_t i = 0; i < BUCKETS; i++) {
        for (struct device *device = devices[i]; device; device = device->next) {
            if (device->is_patient && (device->failure || device->lacks_room)) {
                put_text(payload, device->name);
                put_number(payload, device->failure ? device->failure : ENOSPC);
            }
        }
    }
    pthread_mutex_unlock(&devices_lock);
}

void put_reads(const struct device *view, struct payload *payload) {
    for (uint64_t unit = 0; unit * UNIT < view->size; unit++) {
        if (view->read_at[unit]) {
            put_number(payload, unit);
            put_number(payload, view->read_at[unit]);
        }
    }
}

static void note_read(struct device *view, uint64_t offset, size_t length) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint32_t tenths = now.tv_sec * 10 + now.tv_nsec / (100 * 1000 * 1000);
    for (uint64_t unit = offset / UNIT; unit * UNIT < offset + length; unit++)
        atomic_store_explicit(&view->read_at[unit], tenths, memory_order_relaxed);
}

void hold_device(struct device *device) {
    device->holders++;
}

void drop_device(struct device *device, size_t holds) {
    if (atomic_fetch_sub(&device->holders, holds) != holds)
        return;
    pthread_rwlock_wrlock(&buckets_lock);
    *link_to_serial(device->serial) = device->next_in_bucket;
    pthread_rwlock_unlock(&buckets_lock);
    release_table(&device->table);
    release_device(&device->base);
    close_upper(device->upper);
    free(device->read_at);
    free(device->name);
    free(device);
}

void release_device(struct device **device) {
    int cause = errno;
    if (*device)
        drop_device(*device, 1);
    *device = NULL;
    errno = cause;
}

/* Ends an operation that holds the lock. A full host disk is no failure, and nor is data that has
   yet to be fetched: both are tried again. */
static int finish(struct device *device, int result, const char *operation) {
    int cause = errno, none = 0;
    bool is_first = result < 0 && cause != ENOSPC && cause != EDQUOT && cause != EAGAIN &&
                    atomic_compare_exchange_strong(&device->failure, &none, cause);
    if (is_first && device->upper)
        set_upper_failure(device->upper, cause);
    pthread_rwlock_unlock(&device->lock);
    if (is_first)
        fprintf(stderr, "blockd: %s of %s failed: %s\n", operation, device->name, strerror(cause));
    errno = cause == EDQUOT ? ENOSPC : cause;
    return result;
}

static int read_disk(struct device *disk, char *buffer, uint64_t offset, size_t length) {
    for (size_t done = 0, run; done < length; done += run) {
        run = length - done;
        enum holding holding = upper_run(disk->upper, offset + done, &run);
        if (holding == HOLDS_ZEROS)
            memset(buffer + done, 0, run);
        else if (holding == HOLDS_DATA ? read_upper(disk->upper, buffer + done, offset + done, run)
                                       : read_device(disk->base, buffer + done, offset + done, run))
            return -1;
    }
    return 0;
}

static bool is_inside(const struct device *device, uint64_t offset, uint64_t length) {
    errno = EINVAL;
    return offset <= device->size && length <= device->size - offset;
}

static bool is_writable(const struct device *device, uint64_t offset, uint64_t length) {
    errno = EROFS;
    return device->kind == DEVICE_DISK && is_inside(device, offset, length);
}

int read_device(struct device *device, void *buffer, uint64_t offset, size_t length) {
    if (!is_inside(device, offset, length))
        return -1;
    if (device->read_at)
        note_read(device, offset, length);
    pthread_rwlock_rdlock(&device->lock);
    int result = device->kind == DEVICE_DISK ? read_disk(device, buffer, offset, length)
                                             : read_table(&device->table, buffer, offset, length);
    return finish(device, result, "a read");
}

/* FUSE cuts a long write at the pages of its buffer, which can be inside a sector. */
static int write_unaligned(struct device *disk, const void *buffer, uint64_t offset, size_t length) {
    size_t lead = offset % SECTOR, whole = (lead + length + SECTOR - 1) / SECTOR * SECTOR;
    scoped_memory char *sectors = malloc(whole);
    if (!sectors || read_disk(disk, sectors, offset - lead, whole) < 0)
        return -1;
    memcpy(sectors + lead, buffer, length);
    return write_upper(disk->upper, sectors, offset - lead, whole);
}

int write_device(struct device *device, const void *buffer, uint64_t offset, size_t length) {
    if (!is_writable(device, offset, length))
        return -1;
    bool aligned = (offset | length) % SECTOR == 0;
    (aligned ? pthread_rwlock_rdlock : pthread_rwlock_wrlock)(&device->lock);
    int result = aligned ? write_upper(device->upper, buffer, offset, length)
                         : write_unaligned(device, buffer, offset, length);
    finish(device, result, "a write");
    device->lacks_room = result < 0 && errno == ENOSPC;
    return result;
}

int discard_device(struct device *device, uint64_t offset, uint64_t length) {
    if (!is_writable(device, offset, length) || (offset | length) % SECTOR)
        return -1;
    pthread_rwlock_rdlock(&device->lock);
    discard_upper(device->upper, offset, length);
    pthread_rwlock_unlock(&device->lock);
    return 0;
}

bool withholds_error(const struct device *device) {
    if (errno == EAGAIN)
        return !device->is_withdrawn;
    return device->is_patient && (device->failure || errno == ENOSPC);
}

void wait_before_retry(void) {
    if (!wait_for_missing())
        usleep(RETRY_US);
}
