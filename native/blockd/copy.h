/* Packs what a table covers into a file: the inner loop of draining and of compaction. */
#pragma once

#include "device.h"

struct copy {
    const struct table *table;
    /* Pages that equal this device's are left out. May be NULL. */
    struct device *baseline;
    int output;
    _Atomic uint64_t position;
    /* The copy is abandoned when this socket's peer hangs up. */
    int requester;
    bool in_background;
};

/* Appends the extents of what it wrote, and of the zero pages that it only noted. */
int copy_table(struct copy *copy, struct payload *extents);
