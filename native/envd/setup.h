/* Makes a guest what a container's flags ask for: its mounts, settings and limits. */
#pragma once

#include "wire.h"

int on_set_up(int fd, struct message *request);
/* Applies the limits to the calling process, which is about to become a command. */
int confine(void);
