#include "pack.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "entries.h"
#include "protocol.h"

enum { READ_SIZE = 256 * 1024 };

struct packing {
    int fd;
    bool only_top;
    /* A member's name is what follows the first `top` bytes of its path. */
    size_t top;
    char path[PATH_MAX], target[PATH_MAX], buffer[READ_SIZE];
};

/* It sends exactly the size that the header has promised, or fails. */
static int send_content(struct packing *packing, int file, off_t size) {
    for (ssize_t got; size > 0; size -= got) {
        errno = ENODATA;
        got = read(file, packing->buffer, LESSER(size, (off_t)READ_SIZE));
        if (got <= 0 || send_frame(packing->fd, FRAME_DATA, packing->buffer, got) < 0)
            return -1;
    }
    return 0;
}

static int send_header(struct packing *packing, const struct stat *status) {
    ssize_t length = S_ISLNK(status->st_mode)
                         ? readlink(packing->path, packing->target, sizeof packing->target)
                         : 0;
    if (length < 0)
        return -1;
    scoped_payload header = {0};
    put_text(&header, packing->path + packing->top);
    put_number(&header, status->st_mode);
    put_number(&header, status->st_mtime);
    put_bytes(&header, packing->target, length);
    put_number(&header, status->st_uid);
    put_number(&header, status->st_gid);
    put_number(&header, S_ISREG(status->st_mode) ? status->st_size : 0);
    return send_payload(packing->fd, FRAME_MEMBER, &header);
}

static int pack(struct packing *packing);

static int pack_children(struct packing *packing) {
    scoped_memory struct dirent **children = NULL;
    size_t length = strlen(packing->path), room = sizeof packing->path - length;
    int count = scandir(packing->path, &children, is_child, alphasort), result = count < 0 ? -1 : 0;
    for (int i = 0; i < count; i++) {
        if (result == 0) {
            size_t size = snprintf(packing->path + length, room, "/%s", children[i]->d_name);
            errno = ENAMETOOLONG;
            /* A file that vanishes before its turn is no error. */
            if ((size >= room || pack(packing) < 0) && errno != ENOENT)
                result = -1;
        }
        release_memory(&children[i]);
    }
    return result;
}

static int pack(struct packing *packing) {
    struct stat status;
    if (lstat(packing->path, &status) < 0)
        return -1;
    if (packing->only_top)
        return send_header(packing, &status);
    if (!S_ISREG(status.st_mode)) {
        if (send_header(packing, &status) < 0)
            return -1;
        return S_ISDIR(status.st_mode) ? pack_children(packing) : 0;
    }
    scoped_fd int file = open(packing->path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0 || fstat(file, &status) < 0 || send_header(packing, &status) < 0)
        return -1;
    return S_ISREG(status.st_mode) ? send_content(packing, file, status.st_size) : 0;
}

int on_pack(int fd, struct message *request) {
    scoped_memory struct packing *packing = malloc(sizeof *packing);
    if (!packing)
        return send_error(fd, ENOMEM, "the guest is out of memory");
    packing->fd = fd;
    packing->top = snprintf(packing->path, sizeof packing->path, "%s", take_text(request));
    packing->only_top = take_number(request);
    if (request->bad || packing->top >= sizeof packing->path)
        return send_error(fd, EINVAL, "the path is too long, or holds a NUL");
    return pack(packing) < 0 ? send_file_error(fd, packing->path) : send_ok(fd);
}
