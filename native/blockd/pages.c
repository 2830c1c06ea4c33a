#include "pages.h"

#include <poll.h>
#include <pthread.h>

/* Less is not worth a thread. */
enum { LEAST_PART = 1024 * 1024 };

/* musl's memcmp goes a byte at a time. These vectorize, and stop at the first line that differs. */
typedef uint64_t line __attribute__((vector_size(64), aligned(1), may_alias));

bool are_equal(const char *left, const char *right, size_t length) {
    for (size_t at = 0; at < length; at += sizeof(line))
        if (__builtin_reduce_or(*(const line *)(left + at) ^ *(const line *)(right + at)))
            return false;
    return true;
}

bool is_zero_page(const char *data, size_t length) {
    static const char zeros[PAGE];
    return are_equal(data, zeros, length);
}

bool is_abandoned(int requester) {
    bool has_gone = poll(&(struct pollfd){requester, POLLRDHUP, 0}, 1, 0) > 0;
    errno = ECANCELED;
    return has_gone;
}

struct job {
    struct part part;
    int (*work)(const struct part *);
    pthread_t thread;
    bool has_thread;
    int error;
};

static void *run_job(void *argument) {
    struct job *job = argument;
    job->error = job->work(&job->part) < 0 ? errno : 0;
    return NULL;
}

static int64_t weight_of(struct extent extent) {
    return extent.source == SOURCE_ZERO ? 0 : extent.length;
}

struct extent extent_in(const struct part *part, size_t index) {
    struct extent extent = part->extents[index];
    int64_t end = LESSER(extent.offset + extent.length, part->end);
    int64_t skipped = part->start > extent.offset ? part->start - extent.offset : 0;
    return (struct extent){extent.offset + skipped, end - extent.offset - skipped, extent.source,
                           extent.position + skipped};
}

int work_in_parts(const struct extent *extents, size_t count, size_t most,
                  int (*work)(const struct part *), void *context) {
    int64_t total = 0, passed = 0, start = 0;
    for (size_t i = 0; i < count; i++)
        total += weight_of(extents[i]);
    size_t parts = LESSER(LESSER(most, MOST_PARTS), (size_t)sysconf(_SC_NPROCESSORS_ONLN));
    parts = LESSER(parts, (size_t)(total / LEAST_PART) + 1);

    struct job jobs[MOST_PARTS];
    for (size_t number = 0, first = 0, last = 0; number < parts; number++, first = last) {
        int64_t goal = total / parts * (number + 1), end = INT64_MAX;
        size_t length = count - first;
        if (number + 1 < parts) {
            while (passed + weight_of(extents[last]) <= goal)
                passed += weight_of(extents[last++]);
            end = extents[last].offset + (goal - passed) / PAGE * PAGE;
            length = last + 1 - first;
        }
        struct job *job = &jobs[number];
        *job = (struct job){{extents + first, length, number, start, end, context}, .work = work};
        job->has_thread = number + 1 < parts && !pthread_create(&job->thread, NULL, run_job, job);
        if (!job->has_thread)
            run_job(job);
        start = end;
    }
    int error = 0;
    for (size_t number = 0; number < parts; number++) {
        if (jobs[number].has_thread)
            pthread_join(jobs[number].thread, NULL);
        error = error ? error : jobs[number].error;
    }
    errno = error;
    return error ? -1 : 0;
}
