/* The host's requests about file systems as wholes. */
#pragma once

#include "protocol.h"

int on_flush(int fd, struct message *request);
int on_grow(int fd, struct message *request);
int on_mount(int fd, struct message *request);
int on_mount_remote(int fd, struct message *request);
int on_bind(int fd, struct message *request);
int on_unbind(int fd, struct message *request);
int on_limit_disk(int fd, struct message *request);
/* A limit that came with a snapshot was set for another guest. */
void lift_disk_limit(void);
