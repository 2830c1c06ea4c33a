#include "ring.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "scope.h"

enum { ENTRY_SIZE = 128 };

static size_t queues_size(const struct io_uring_params *layout) {
    size_t submissions = layout->sq_off.array + layout->sq_entries * sizeof(unsigned);
    size_t results = layout->cq_off.cqes + layout->cq_entries * sizeof(struct io_uring_cqe);
    return submissions > results ? submissions : results;
}

static char *map(int fd, size_t size, off_t offset) {
    void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    return address == MAP_FAILED ? NULL : address;
}

static unsigned *field(const struct ring *ring, unsigned offset) {
    return (unsigned *)(ring->queues + offset);
}

int open_ring(struct ring *ring, unsigned depth) {
    *ring = (struct ring){.layout.flags = IORING_SETUP_SQE128};
    if ((ring->fd = syscall(SYS_io_uring_setup, depth, &ring->layout)) < 0)
        return -1;
    ring->queues = map(ring->fd, queues_size(&ring->layout), IORING_OFF_SQ_RING);
    ring->entries = map(ring->fd, ring->layout.sq_entries * ENTRY_SIZE, IORING_OFF_SQES);
    return ring->queues && ring->entries ? 0 : -1;
}

void release_ring(struct ring *ring) {
    if (ring->queues)
        munmap(ring->queues, queues_size(&ring->layout));
    if (ring->entries)
        munmap(ring->entries, ring->layout.sq_entries * ENTRY_SIZE);
    release_fd(&ring->fd);
}

void queue_command(struct ring *ring, int fd, unsigned operation, const void *body, size_t size,
                   uint64_t tag) {
    unsigned *tail = field(ring, ring->layout.sq_off.tail);
    unsigned index = *tail & (ring->layout.sq_entries - 1);
    char *bytes = memset(ring->entries + index * ENTRY_SIZE, 0, ENTRY_SIZE);
    struct io_uring_sqe *entry = (void *)bytes;
    entry->opcode = IORING_OP_URING_CMD;
    entry->fd = fd;
    entry->cmd_op = operation;
    entry->user_data = tag;
    memcpy(bytes + offsetof(struct io_uring_sqe, cmd), body, size);
    field(ring, ring->layout.sq_off.array)[index] = index;
    __atomic_store_n(tail, *tail + 1, __ATOMIC_RELEASE);
    ring->unsubmitted++;
}

int next_result(struct ring *ring, struct io_uring_cqe *result) {
    unsigned *head = field(ring, ring->layout.cq_off.head);
    unsigned *tail = field(ring, ring->layout.cq_off.tail);
    while (ring->unsubmitted || *head == __atomic_load_n(tail, __ATOMIC_ACQUIRE)) {
        int taken = syscall(SYS_io_uring_enter, ring->fd, ring->unsubmitted, 1,
                            IORING_ENTER_GETEVENTS, NULL, 0);
        if (taken >= 0)
            ring->unsubmitted -= taken;
        else if (errno != EINTR && errno != EAGAIN)
            return -1;
    }
    const struct io_uring_cqe *results = (void *)field(ring, ring->layout.cq_off.cqes);
    *result = results[*head & (ring->layout.cq_entries - 1)];
    __atomic_store_n(head, *head + 1, __ATOMIC_RELEASE);
    return 0;
}
