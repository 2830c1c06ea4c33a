/* A parent that holds /dev/fuse and the control socket, so that both outlive a crash. */
#pragma once

#include <stdint.h>

/* Returns in a child, and in another whenever that one is killed. Gives how many went before. */
uint64_t run_under_keeper(void);
/* For when the records no longer tell the whole truth. The next crash is then the end. */
void forbid_recovery(void);
