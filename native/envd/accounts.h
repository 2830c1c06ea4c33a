/* The image's users, and paths as they see them. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "protocol.h"

struct account {
    char name[LOGIN_NAME_MAX], home[PATH_MAX];
    uid_t uid;
    gid_t gid;
    /* As in Docker, "user:group" gives that group and no other. */
    bool has_named_group;
};

/* Each of these answers the request with an error when it fails. */

/* Takes "user" or "user:group", each a name or a number. */
int take_account(int fd, struct message *request, struct account *account);
/* Takes a path and makes it absolute: "~" and relative paths start from the account's home. */
int take_path(int fd, struct message *request, const struct account *account, char *path);
