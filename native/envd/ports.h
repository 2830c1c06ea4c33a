/* Joins the host to a port that only the guest's own processes can reach. */
#pragma once

#include "protocol.h"

int on_dial(int fd, struct message *request);
