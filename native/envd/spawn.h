/* Starts a process as the leader of a new session, and signals such a session. */
#pragma once

#include "accounts.h"
#include "cgroups.h"

enum { MOST_GROUPS = 256 };

struct launch {
    struct account account;
    gid_t groups[MOST_GROUPS];
    int group_count;
    char directory[PATH_MAX];
    const char **arguments, **environment;
    /* HOME, USER, LOGNAME and HOSTNAME, for when the request does not set them. */
    char defaults[4][PATH_MAX + 16];
    /* The child's standard streams. */
    int streams[3];
    bool has_terminal;
};

/* Reads a user, a directory, arguments and variables. Answers with an error when it fails. */
int take_launch(int fd, struct message *request, struct launch *launch);
/* Answers with an error if the program is missing, or is not one. */
int require_program(int fd, const struct launch *launch);
void release_launch(struct launch *launch);
pid_t spawn(const struct launch *launch, const struct cgroup *cgroup);
void signal_session(pid_t leader, int signal);
