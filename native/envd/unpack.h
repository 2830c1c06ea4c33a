/* Puts many files in place over one connection, for images that have no tar. */
#pragma once

#include "protocol.h"

int on_unpack(int fd, struct message *request);
