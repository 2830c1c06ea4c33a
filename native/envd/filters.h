/* Decides whether a command's output is still on its way, after the command itself has exited.

   In `exec > >(tee log)`, the shell exits while its last words are still in a pipe to tee. A
   *filter* is such a process: it is in the command's session, it writes to the command's output or
   to another filter, and it reads from a pipe. A job in the background, such as `sleep 300 &`, holds
   the output too, but nothing of the command's is waiting in it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* What the looks at one command's filters have found so far. */
struct filter_watch {
    /* The pipe from envd to the command, which every child inherits. */
    ino_t own_input;
    /* All looks, the latest in a row that found idle filters, and those that found none. */
    int looks, quiet_looks, empty_looks;
    int waited_ms;
    long ticks, unread;
};

enum filter_verdict {
    NO_FILTERS,
    FILTERS_WORKING,
    /* Some are left that may never end, and they may hold output back. */
    FILTERS_ABANDONED,
};

/* `outputs` are envd's ends of the command's pipes, or -1. If `is_held_up`, a slow client keeps
   envd from reading them. */
enum filter_verdict look_at_filters(struct filter_watch *watch, pid_t session, const int outputs[2],
                                    bool is_held_up);
/* How long to wait before the next look. */
int filter_interval_ms(const struct filter_watch *watch);
