/* A flat table of extents: where each byte of an immutable device lies. */
#pragma once

#include "wire.h"

enum { SECTOR = 512, SOURCE_ZERO = -1 };

/* Sizes are bytes. Whatever no extent covers reads as zeros. */
struct extent {
    int64_t offset, length, source, position;
};

struct table {
    struct source **sources;
    size_t source_count;
    struct extent *extents;
    size_t extent_count;
};

/* Reads a list of paths and a list of extents, and opens the paths. */
int take_table(struct message *message, struct table *table);
/* The same for a record. A source that has become another process's memory gives ESRCH. */
void put_table(struct payload *record, const struct table *table);
int retake_table(struct message *record, struct table *table);
void release_table(struct table *table);
/* For a file whose map has just lost chunks. Afterwards those can be emptied. */
int announce_drop(const char *path);
int read_table(const struct table *table, void *buffer, uint64_t offset, size_t length);

/* Appends the ranges between two offsets where the tables do not name the same bytes. */
void put_differences(const struct table *left, const struct table *right, int64_t start, int64_t end,
                     struct payload *extents);

/* Appends to an array of extents, joining neighbours. */
void put_extent(struct payload *extents, struct extent extent);

int read_at(int fd, void *buffer, size_t length, uint64_t position);
int write_at(int fd, const void *buffer, size_t length, uint64_t position);
