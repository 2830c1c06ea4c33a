/* What makes a restored guest a machine of its own: the time, and its own randomness. */
#pragma once

#include "connections.h"
#include "protocol.h"

int on_greet(struct connection *connection, struct message *request);
int on_set_clock(int fd, struct message *request);
