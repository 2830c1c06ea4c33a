/* A disk's writable layer: one sparse file, and a bitmap of what it holds. */
#pragma once

#include "table.h"

enum holding { HOLDS_NOTHING, HOLDS_DATA, HOLDS_ZEROS };

struct upper;

/* The bitmaps are a file in `directory`, which outlives a crash and is deleted on closing. */
struct upper *open_upper(const char *path, uint64_t size, int directory, const char *bitmaps,
                         bool is_new);
void close_upper(struct upper *upper);
bool is_upper_open(int directory, const char *bitmaps);
const char *upper_path(const struct upper *upper);
const char *upper_bitmaps(const struct upper *upper);
/* An errno, which is kept with the bitmaps. */
void set_upper_failure(struct upper *upper, int failure);
int upper_failure(const struct upper *upper);

/* What the layer holds at `offset`; shortens `length` to where that changes. */
enum holding upper_run(struct upper *upper, uint64_t offset, size_t *length);
int read_upper(struct upper *upper, void *buffer, uint64_t offset, size_t length);
/* From now on, a write fails with ENOSPC while the host's disk has less than this free. */
void keep_reserve(uint64_t bytes);
int write_upper(struct upper *upper, const void *buffer, uint64_t offset, size_t length);
void discard_upper(struct upper *upper, uint64_t offset, uint64_t length);

/* How many writes and discards there have been. */
uint64_t upper_revision(struct upper *upper);
void put_upper_extents(struct upper *upper, struct payload *extents);
