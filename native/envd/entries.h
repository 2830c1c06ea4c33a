/* Describes files: one, or a directory's worth. */
#pragma once

#include <dirent.h>

#include "accounts.h"

/* Answers with the error in errno, naming the path. Returns -1. */
int send_file_error(int fd, const char *path);
int send_entry(int fd, const char *path);
/* Returns the file's own mode, or -1. */
int put_entry(struct payload *payload, const char *path);
int is_child(const struct dirent *entry);

int on_stat(int fd, struct message *request);
int on_list_directory(int fd, struct message *request);
