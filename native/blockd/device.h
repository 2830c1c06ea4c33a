/* What a transport serves: a view (a read-only table), or a disk (an upper layer over a view). */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "upper.h"

enum device_kind { DEVICE_VIEW, DEVICE_MEMORY, DEVICE_DISK };

struct device {
    /* Among those whose names share a bucket, and those whose serials do. */
    struct device *next, *next_in_bucket;
    char *name;
    enum device_kind kind;
    uint64_t size, serial;
    atomic_size_t holders;
    /* From a process that crashed, and so with no count of what the kernel holds of it. */
    bool is_inherited;
    /* The first I/O error that a retry cannot cure. A checkpoint fails while it is set. */
    atomic_int failure;
    /* Whether the latest write found the host's disk full. */
    atomic_bool lacks_room;
    /* For a VMM that would pass an error on to its guest: failed I/O is repeated, unanswered, until
       it succeeds or the device is withdrawn. */
    atomic_bool is_patient;
    atomic_bool is_withdrawn;
    struct ublk *_Atomic ublk;

    /* Held shared by I/O, so that once a change returns, nothing reads the old sources. */
    pthread_rwlock_t lock;
    struct table table;
    /* For a view: when each unit of it was last read, in tenths of a monotonic second, or 0. */
    _Atomic uint32_t *read_at;
    struct device *base;
    struct upper *upper;
};

/* No two processes under one keeper give out the same. */
void begin_serials(uint64_t generation);
uint64_t new_serial(void);

/* All return a held device. A new one has no name until it is published. */
struct device *new_device(const char *name, enum device_kind kind, uint64_t size, uint64_t serial);
struct device *find_device(const char *name);
struct device *find_serial(uint64_t serial);
int publish_device(struct device *device);
void withdraw_device(struct device *device);
void put_device_names(struct payload *payload);
/* The name and errno of each patient device that is holding I/O back. */
void put_stalled_devices(struct payload *payload);

/* The number and the time of each unit of a view that has been read. */
void put_reads(const struct device *view, struct payload *payload);

void hold_device(struct device *device);
void drop_device(struct device *device, size_t holds);
void release_device(struct device **device);
#define scoped_device scoped(release_device) struct device

int read_device(struct device *device, void *buffer, uint64_t offset, size_t length);
int write_device(struct device *device, const void *buffer, uint64_t offset, size_t length);
int discard_device(struct device *device, uint64_t offset, uint64_t length);
/* Whether a transport is to repeat the operation that has just failed. Keeps errno. */
bool withholds_error(const struct device *device);
void wait_before_retry(void);
