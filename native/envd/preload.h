/* Learning which files commands open, and reading such files into the cache ahead of need. */
#pragma once

#include "wire.h"

int on_record_opens(int fd);
int on_preload(int fd, struct message *request);
