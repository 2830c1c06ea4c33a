/* Layers whose files fill as they are read. Beside such a file lies a map, with a byte for each
   chunk that has arrived, and the server fetches the others when it is asked to. */
#pragma once

#include "wire.h"

struct presence;

/* Gives NULL for a file that has no map. */
int open_presence(const char *path, struct presence **presence);
void close_presence(struct presence *presence);
/* Never waits. Fails with EAGAIN if a chunk is missing, and with EIO if the fetch that this thread
   has just waited for has failed. */
int require_present(const struct presence *presence, uint64_t position, uint64_t length);
/* Asks for what this thread last missed, and waits a short while. False if there is no such thing,
   or no server. */
bool wait_for_missing(void);
