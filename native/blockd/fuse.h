/* The FUSE transport: one directory, in which each device is a file. */
#pragma once

#include "device.h"

/* Mounts in a mount namespace of this process's own, which therefore ends with it. */
int mount_fuse(const char *mountpoint);
/* A thread's body. Run as many as there should be requests in progress. */
void *serve_fuse(void *unused);
/* Lets the kernel free a withdrawn device's cached pages once its last user closes it. */
void evict_from_fuse(const struct device *device);
