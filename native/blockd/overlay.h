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
