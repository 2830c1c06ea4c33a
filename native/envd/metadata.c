#include "metadata.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>

#define PREFIX "user.e2b."

/* ext4 keeps all of a file's attributes in one block. */
enum { LARGEST = 8192 };

static bool is_ours(const char *name) {
    return strncmp(name, PREFIX, strlen(PREFIX)) == 0;
}

static ssize_t list_names(const char *path, char names[LARGEST]) {
    ssize_t size = listxattr(path, names, LARGEST);
    return size < 0 ? 0 : size;
}

void put_metadata(struct payload *payload, const char *path) {
    char names[LARGEST], value[LARGEST];
    scoped_payload pairs = {0};
    ssize_t size = list_names(path, names), length;
    for (char *name = names; name < names + size; name += strlen(name) + 1) {
        if (is_ours(name) && (length = getxattr(path, name, value, sizeof value)) >= 0) {
            put_text(&pairs, name + strlen(PREFIX));
            put_bytes(&pairs, value, length);
        }
    }
    put_bytes(payload, pairs.data, pairs.size);
}

int set_metadata(const char *path, struct message *request) {
    char names[LARGEST];
    ssize_t size = list_names(path, names);
    for (char *name = names; name < names + size; name += strlen(name) + 1)
        if (is_ours(name) && removexattr(path, name) < 0)
            return -1;
    for (size_t count = take_count(request); count > 0; count--) {
        snprintf(names, sizeof names, PREFIX "%s", take_text(request));
        const char *value = take_text(request);
        if (setxattr(path, names, value, strlen(value), 0) < 0)
            return -1;
    }
    return 0;
}
