/* The host's requests about file systems as wholes. */
#pragma once

#include "protocol.h"

int on_flush(int fd, struct message *request);
int on_grow(int fd, struct message *request);
int on_mount(int fd, struct message *request);
int on_mount_remote(int fd, struct message *request);
