#include "preload.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "protocol.h"

enum { READ_QUIETLY = O_RDONLY | O_NONBLOCK | O_NOATIME | O_CLOEXEC, EVENTS = 64 };

static int send_paths(int fd, int group) {
    struct fanotify_event_metadata events[EVENTS];
    ssize_t size = read(group, events, sizeof events);
    scoped_payload paths = {0};
    for (ssize_t i = 0; i < size / (ssize_t)sizeof *events; i++) {
        scoped_fd int file = events[i].fd;
        char link[32], path[PATH_MAX] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", file);
        if (readlink(link, path, sizeof path - 1) > 0)
            put_text(&paths, path);
    }
    return send_payload(fd, FRAME_DATA, &paths);
}

/* Sends the path of all that is opened on the root disk, until the host sends anything. */
int on_record_opens(int fd) {
    scoped_fd int group = fanotify_init(FAN_CLASS_NOTIF | FAN_CLOEXEC | FAN_NONBLOCK, READ_QUIETLY);
    if (group < 0 || fanotify_mark(group, FAN_MARK_ADD | FAN_MARK_FILESYSTEM, FAN_OPEN | FAN_ONDIR,
                                   AT_FDCWD, "/") < 0)
        return send_error(fd, errno, "cannot watch the root disk: %s", strerror(errno));
    for (int result = send_ok(fd); result == 0;) {
        struct pollfd waits[] = {{group, POLLIN, 0}, {fd, POLLIN, 0}};
        poll(waits, COUNT(waits), -1);
        if (waits[0].revents) {
            result = send_paths(fd, group);
        } else if (waits[1].revents) {
            scoped_message end = {0};
            return receive_message(fd, &end, LARGEST_FRAME) < 0 ? -1 : send_ok(fd);
        }
    }
    return -1;
}

/* Returns how much it has read. Only a file or a directory on the root disk is even opened. */
static int64_t preload(const char *path, dev_t disk, int64_t room) {
    struct stat status;
    if (lstat(path, &status) < 0 || status.st_dev != disk || status.st_size > room ||
        !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)))
        return 0;
    scoped_fd int file = open(path, READ_QUIETLY | O_NOFOLLOW);
    if (S_ISDIR(status.st_mode)) {
        char entries[16 * 1024];
        while (syscall(SYS_getdents64, file, entries, sizeof entries) > 0)
            continue;
        return status.st_size;
    }
    void *content = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (content == MAP_FAILED)
        return 0;
    munmap(content, status.st_size);
    return status.st_size;
}

/* Reads whole files, in order, and skips each that the room left cannot hold. */
int on_preload(int fd, struct message *request) {
    struct stat root;
    int64_t room = take_number(request), taken = 0;
    if (stat("/", &root) < 0)
        return send_error(fd, errno, "cannot find the root disk");
    for (size_t count = take_count(request); count > 0 && taken < room; count--)
        taken += preload(take_text(request), root.st_dev, room - taken);
    return send_frame(fd, FRAME_OK, &taken, sizeof taken);
}
