/* Turns a process's private mapping of one view into another, by writing the pages that differ. */
#pragma once

#include "device.h"

struct overlay {
    struct device *wanted, *mapped;
    /* The process's memory. */
    int output;
    /* The part of the views to work on, and where in the process it begins. */
    int64_t offset, length, address;
    int requester;
};

int write_overlay(struct overlay *overlay);

/* Appends the ranges in which the two views do not name the same bytes. */
void put_view_differences(struct device *left, struct device *right, int64_t start, int64_t end,
                          struct payload *extents);
/* Appends the pages of `table` whose content is not that of the view `wanted`. */
int put_unequal_pages(const struct table *table, struct device *wanted, struct payload *extents);
/* Writes these ranges of `wanted`, each at its position, to a file that has zeros there. */
int fill_ranges(const struct overlay *overlay, const struct extent *ranges, size_t count);
