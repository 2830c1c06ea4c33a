/* Descriptors and memory that are released when their variable leaves scope. */
#pragma once

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* errno survives the release, so that `return -1` still carries its cause. */
static inline void release_fd(int *fd) {
    int cause = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = cause;
}

static inline void release_memory(void *variable) {
    int cause = errno;
    free(*(void **)variable);
    errno = cause;
}

static inline int steal_fd(int *fd) {
    int stolen = *fd;
    *fd = -1;
    return stolen;
}

#define scoped(release) __attribute__((cleanup(release)))
#define scoped_fd scoped(release_fd)
#define scoped_memory scoped(release_memory)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
