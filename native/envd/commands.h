/* The commands that the host started, running or lately ended, and its requests about them. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "backlog.h"
#include "connections.h"
#include "filters.h"
#include "spawn.h"

/* A connection that follows a command's output. */
struct follower {
    struct follower *next;
    struct connection *connection;
    uint64_t frame;
    size_t sent, receipt_size;
    uint8_t receipt[FRAME_HEADER + sizeof(uint64_t)];
};

struct command {
    struct command *older;
    pid_t pid;
    /* The label is the host's own description, kept for it unread. */
    char *tag, *label;
    /* If so, its input and its first output are that terminal's other end. */
    bool has_terminal;
    /* An eventfd that makes the supervisor look at the shared fields. */
    int wake;
    /* Frames before this one have reached a client. */
    _Atomic uint64_t received;

    /* Guarded by commands_lock. */
    int input, status;
    /* It is over once it has exited and its filters have had their time. */
    bool exited, is_over, supervised;
    int64_t over_at;
    struct follower *arrivals;

    /* The supervisor's alone, while there is one. */
    struct cgroup *cgroup;
    int64_t deadline;
    int causes;
    int outputs[2];
    struct filter_watch filters;
    int64_t next_look;
    /* Once it is over: how much of what is in each pipe was written before then. */
    int owed[2];
    enum { RUNNING, FILTERING, EMPTYING, ENDED } phase;
    struct follower *followers;
    struct backlog backlog;
};

extern pthread_mutex_t commands_lock;

int64_t monotonic_milliseconds(void);
/* Reaps every child, commands and orphans alike. */
void reap_children(void);
void note_received(pid_t pid, uint64_t frames);

int on_start(struct connection *connection, struct message *request);
int on_attach(struct connection *connection, struct message *request);
int on_list_commands(int fd);
int on_send_input(int fd, struct message *request);
int on_close_input(int fd, struct message *request);
int on_send_signal(int fd, struct message *request);
int on_resize(int fd, struct message *request);
