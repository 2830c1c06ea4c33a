/* The ublk transport: a disk as a block device of the host's, served by a thread of its own. */
#pragma once

#include "device.h"

/* Deletes the block devices that an earlier blockd of this name left behind. */
void prepare_ublk(const char *name);
/* Afterwards the disk is at /dev/ublkbN, where N is `ublk_number`. */
int attach_to_ublk(struct device *disk);
int ublk_number(const struct device *disk);
/* Returns at once. The block device goes when its last user closes it. */
void evict_from_ublk(struct device *disk);
/* Block devices outlive the process that serves them, so a clean exit waits for this. */
void wait_for_ublk_evictions(void);
