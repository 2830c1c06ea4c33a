/* Open connections from the host, remembered so that a restore can drop them. */
#pragma once

#include <stdbool.h>

struct connection {
    struct connection *older;
    int fd;
    /* One reference for the thread that serves it, and one while it follows a command. */
    int holders;
};

/* What a handler returns if it has released its connection itself. */
enum { CONNECTION_TAKEN = 1 };

struct connection *add_connection(int fd);
void hold_connection(struct connection *connection);
void release_connection(struct connection *connection);
/* Those accepted before `newest` came with the snapshot, and have no peer any more. */
void drop_older_connections(struct connection *newest);
bool is_dropped(int fd);
