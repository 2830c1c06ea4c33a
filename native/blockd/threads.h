#pragma once

#include <errno.h>
#include <pthread.h>

/* A thread that nobody waits for. */
static inline int start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, body, argument)))
        return -1;
    return pthread_detach(thread);
}
