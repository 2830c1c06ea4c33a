/* As much of io_uring as ublk needs: commands to a device, and their results. */
#pragma once

#include <linux/io_uring.h>
#include <stddef.h>
#include <stdint.h>

struct ring {
    int fd;
    struct io_uring_params layout;
    char *queues, *entries;
    unsigned unsubmitted;
};

int open_ring(struct ring *ring, unsigned depth);
void release_ring(struct ring *ring);
/* The caller keeps no more than the ring's depth under way. */
void queue_command(struct ring *ring, int fd, unsigned operation, const void *body, size_t size,
                   uint64_t tag);
/* Submits what is queued, and waits for one result. */
int next_result(struct ring *ring, struct io_uring_cqe *result);
