/* Reads and changes files. All of it runs as root: the user sets only the home and the owner. */
#pragma once

#include "protocol.h"

int on_make_directory(int fd, struct message *request);
int on_move(int fd, struct message *request);
int on_remove(int fd, struct message *request);
int on_read_file(int fd, struct message *request);
int on_write_file(int fd, struct message *request);
