/* The FUSE transport: one directory, in which each device is a file. */
#pragma once

#include "device.h"

int mount_fuse(const char *mountpoint);
/* Has the kernel repeat what a process that crashed had not answered. Needs Linux 6.9. */
int resend_fuse_requests(void);
/* A thread's body. Run as many as there should be requests in progress, each with NULL. */
void *serve_fuse(void *spare);
/* Lets the kernel free a withdrawn device's cached pages once its last user closes it. */
void evict_from_fuse(const struct device *device);
