/* Sends a tree of files to the host, with their owners and modes. */
#pragma once

#include "wire.h"

int on_pack(int fd, struct message *request);
