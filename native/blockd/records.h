/* What a successor needs to serve the same devices: files in a tmpfs that ends with the keeper. */
#pragma once

#include "device.h"

/* Mounts it, in the caller's mount namespace. It stays in reach when it is mounted over. */
int open_records(const char *mountpoint);
/* A disk's upper layer, whose bitmaps are a record too. It is empty, whatever the file holds. */
struct upper *new_upper(const char *path, uint64_t size);
/* Before any I/O can rest on a change: with the lock held, or before the device is published. */
void record_device(const struct device *device);
void erase_record(struct device *device);
/* Publishes the devices of a process that has crashed. */
int restore_devices(void);
