/* Moves one command's output to its followers, and enforces its deadline. */
#pragma once

#include "commands.h"

/* Runs until the command has ended, its pipes are closed and nobody follows it. That can be long
   after the connection which began it has gone, so it takes over the caller's reference. */
int supervise(struct command *command, struct connection *connection);
void raise_received(struct command *command, uint64_t frames);
