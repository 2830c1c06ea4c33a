#include "presence.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>

enum { CHUNK = 64 * 1024, FETCH = 16, LARGEST_ANSWER = 64 * 1024 };

struct presence {
    char name[NAME_MAX + 1];
    size_t count;
    const uint8_t *map;
};

static _Thread_local struct {
    char name[NAME_MAX + 1];
    uint64_t position, length;
    bool has_failed;
} missing;

int open_presence(const char *path, struct presence **presence) {
    char map_path[PATH_MAX];
    struct stat status;
    snprintf(map_path, sizeof map_path, "%s.map", path);
    scoped_fd int fd = open(map_path, O_RDONLY | O_CLOEXEC);
    *presence = NULL;
    if (fd < 0)
        return errno == ENOENT ? 0 : -1;
    if (fstat(fd, &status) < 0 || !(*presence = calloc(1, sizeof **presence)))
        return -1;
    snprintf((*presence)->name, sizeof (*presence)->name, "%s", strrchr(path, '/') + 1);
    (*presence)->count = status.st_size;
    if (((*presence)->map = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, fd, 0)) != MAP_FAILED)
        return 0;
    release_memory(presence);
    return -1;
}

void close_presence(struct presence *presence) {
    if (presence)
        munmap((void *)presence->map, presence->count);
    free(presence);
}

int require_present(const struct presence *presence, uint64_t position, uint64_t length) {
    for (uint64_t chunk = position / CHUNK; chunk * CHUNK < position + length; chunk++) {
        if (chunk < presence->count && __atomic_load_n(&presence->map[chunk], __ATOMIC_ACQUIRE))
            continue;
        bool has_failed = missing.has_failed && missing.position == position &&
                          strcmp(missing.name, presence->name) == 0;
        strcpy(missing.name, presence->name);
        missing.position = position;
        missing.length = has_failed ? 0 : length;
        missing.has_failed = false;
        errno = has_failed ? EIO : EAGAIN;
        return -1;
    }
    return 0;
}

bool wait_for_missing(void) {
    /* In the working directory. */
    struct sockaddr_un address = {AF_UNIX, "fetcher"};
    struct timeval patience = {.tv_sec = 2};
    scoped_payload request = {0};
    scoped_message answer = {0};
    if (!missing.length)
        return false;
    put_text(&request, missing.name);
    put_number(&request, missing.position);
    put_number(&request, missing.length);
    missing.length = 0;
    scoped_fd int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        send_payload(fd, FETCH, &request) < 0 || receive_message(fd, &answer, LARGEST_ANSWER) < 0)
        return false;
    missing.has_failed = answer.kind == FRAME_ERROR;
    return true;
}
