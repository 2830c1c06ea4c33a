/* How much of itself the guest uses, and using less. */
#pragma once

#include "wire.h"

int on_measure(int fd);
int on_reclaim(int fd, struct message *request);
