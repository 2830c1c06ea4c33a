/* Comparing pages, and sharing long work out among threads. */
#pragma once

#include "table.h"

enum { PAGE = 4096, BATCH = 256 * 1024, MOST_PARTS = 8 };

bool are_equal(const char *left, const char *right, size_t length);
bool is_zero_page(const char *data, size_t length);

/* Whether this socket's peer has hung up. Sets errno for that case. */
bool is_abandoned(int requester);

/* A run of a list of extents. `number` is below MOST_PARTS, and rises with the offsets. */
struct part {
    const struct extent *extents;
    size_t count, number;
    /* Only what lies between these two offsets belongs to it. */
    int64_t start, end;
    void *context;
};

/* Divides the extents by their bytes among up to `most` threads, and waits for them all. */
int work_in_parts(const struct extent *extents, size_t count, size_t most,
                  int (*work)(const struct part *), void *context);
struct extent extent_in(const struct part *part, size_t index);
