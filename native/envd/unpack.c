#include "unpack.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "files.h"

struct member {
    char path[PATH_MAX];
    mode_t mode;
    struct timespec times[2];
    int file;
    /* Whether its header has an owner. If not, it gets the request's. */
    bool has_owner;
    uid_t uid;
    gid_t gid;
};

static int make(struct member *member, const char *target) {
    struct stat status;
    if (S_ISDIR(member->mode) && stat(member->path, &status) == 0 && S_ISDIR(status.st_mode)) {
        if (!member->has_owner || lstat(member->path, &status) < 0 || S_ISLNK(status.st_mode))
            member->mode = 0; /* It keeps its owner and mode. */
        return 0;
    }
    if (unlink(member->path) < 0 && errno != ENOENT)
        return -1;
    if (S_ISDIR(member->mode))
        return mkdir(member->path, 0700);
    if (S_ISFIFO(member->mode))
        return mkfifo(member->path, 0600);
    if (S_ISLNK(member->mode))
        return symlink(target, member->path);
    if (*target)
        return link(target, member->path);
    return member->file = open(member->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

static int begin(struct member *member, struct message *header, const struct account *owner) {
    snprintf(member->path, sizeof member->path, "%s", take_text(header));
    member->mode = take_number(header);
    member->times[0] = member->times[1] = (struct timespec){take_number(header), 0};
    const char *target = take_text(header);
    member->has_owner = take_count(header);
    member->uid = member->has_owner ? take_number(header) : owner->uid;
    member->gid = member->has_owner ? take_number(header) : owner->gid;
    return make_parents(member->path, owner) < 0 ? -1 : make(member, target);
}

/* The mode comes after the owner and the content, either of which would clear a setuid bit. */
static int finish(struct member *member) {
    release_fd(&member->file);
    if (!member->mode)
        return 0;
    if (lchown(member->path, member->uid, member->gid) < 0 ||
        (!S_ISLNK(member->mode) && chmod(member->path, member->mode & 07777) < 0))
        return -1;
    return utimensat(AT_FDCWD, member->path, member->times, AT_SYMLINK_NOFOLLOW);
}

int on_unpack(int fd, struct message *request) {
    struct account owner;
    struct member member = {.file = -1};
    scoped_message piece = {0};
    if (take_account(fd, request, &owner) < 0)
        return -1;
    send_ok(fd);
    while (receive_message(fd, &piece, LARGEST_FRAME) == 0) {
        if (piece.kind == FRAME_DATA ? write_all(member.file, piece.data, piece.size) < 0
                                     : finish(&member) < 0)
            break;
        if (piece.kind == FRAME_OK)
            return send_ok(fd);
        if (piece.kind == FRAME_MEMBER && begin(&member, &piece, &owner) < 0)
            break;
    }
    release_fd(&member.file);
    return abandon_upload(fd, member.path);
}
