/* Reads and changes files. All of it runs as root: the user sets only the home and the owner. */
#pragma once

#include "accounts.h"

/* Makes each directory that a slash follows in `path`. */
int make_parents(char *path, const struct account *account);
/* Answers with the error in errno, and takes in what the host is still sending. Returns -1. */
int abandon_upload(int fd, const char *path);

int on_make_directory(int fd, struct message *request);
int on_move(int fd, struct message *request);
int on_remove(int fd, struct message *request);
int on_read_file(int fd, struct message *request);
int on_write_file(int fd, struct message *request);
