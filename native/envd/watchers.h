/* Watches directories. Events go to the connection that asked, or wait until they are fetched. */
#pragma once

#include "connections.h"
#include "protocol.h"

int on_watch(struct connection *connection, struct message *request);
int on_fetch_events(int fd, struct message *request);
