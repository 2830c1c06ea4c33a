/* A file's metadata, which E2B keeps in extended attributes. */
#pragma once

#include "protocol.h"

/* One string, which holds each key and its value. */
void put_metadata(struct payload *payload, const char *path);
/* Replaces all of it with the request's list of keys and values. */
int set_metadata(const char *path, struct message *request);
