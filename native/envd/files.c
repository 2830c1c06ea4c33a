#include "files.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "entries.h"
#include "metadata.h"

enum { READ_SIZE = 256 * 1024 };

struct target {
    struct account account;
    char path[PATH_MAX];
};

static int take_target(int fd, struct message *request, struct target *target) {
    if (take_account(fd, request, &target->account) < 0)
        return -1;
    return take_path(fd, request, &target->account, target->path);
}

static int make_directory(const char *path, const struct account *account) {
    return mkdir(path, 0755) < 0 ? -1 : chown(path, account->uid, account->gid);
}

int make_parents(char *path, const struct account *account) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool failed = make_directory(path, account) < 0 && errno != EEXIST;
        *slash = '/';
        if (failed)
            return -1;
    }
    return 0;
}

int on_make_directory(int fd, struct message *request) {
    struct target target;
    struct stat status;
    if (take_target(fd, request, &target) < 0)
        return -1;
    if (stat(target.path, &status) == 0 && !S_ISDIR(status.st_mode))
        return send_error(fd, EINVAL, "path '%s' exists and is not a directory", target.path);
    if (make_parents(target.path, &target.account) < 0 ||
        make_directory(target.path, &target.account) < 0)
        return send_file_error(fd, target.path);
    return send_entry(fd, target.path);
}

int on_move(int fd, struct message *request) {
    struct target source;
    char destination[PATH_MAX];
    if (take_target(fd, request, &source) < 0 ||
        take_path(fd, request, &source.account, destination) < 0)
        return -1;
    if (lstat(source.path, &(struct stat){0}) < 0)
        return send_file_error(fd, source.path);
    if (make_parents(destination, &source.account) < 0 || rename(source.path, destination) < 0)
        return send_error(fd, errno == EEXIST ? ENOTEMPTY : errno, "cannot move '%s' to '%s': %s",
                          source.path, destination, strerror(errno));
    return send_entry(fd, destination);
}

/* By descriptor, so that it follows no link and is not bound by PATH_MAX. */
static int remove_tree(int parent, const char *name, int depth_left) {
    if (unlinkat(parent, name, 0) == 0 || errno == ENOENT)
        return 0;
    if (errno != EISDIR)
        return -1;
    if (depth_left == 0) {
        errno = ELOOP;
        return -1;
    }
    scoped_fd int fd = openat(parent, name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (!directory)
        return -1;
    int self = steal_fd(&fd), error = 0;
    for (struct dirent *entry; !error && (entry = readdir(directory));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
            remove_tree(self, entry->d_name, depth_left - 1) < 0)
            error = errno;
    closedir(directory);
    return (errno = error) ? -1 : unlinkat(parent, name, AT_REMOVEDIR);
}

int on_remove(int fd, struct message *request) {
    struct target target;
    if (take_target(fd, request, &target) < 0)
        return -1;
    if (strcmp(target.path, "/") == 0)
        return send_error(fd, EINVAL, "refusing to remove '/'");
    if (remove_tree(AT_FDCWD, target.path, PATH_MAX / 2) < 0)
        return send_file_error(fd, target.path);
    return send_ok(fd);
}

/* Refuses pipes and devices, whose content may never come or never end. */
static int open_regular(int fd, const char *path, int flags) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        return send_error(fd, EINVAL, "path '%s' is %s", path,
                          S_ISDIR(status.st_mode) ? "a directory" : "not a regular file");
    int file = open(path, flags | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0644);
    return file < 0 ? send_file_error(fd, path) : file;
}

int on_read_file(int fd, struct message *request) {
    struct target target;
    if (take_target(fd, request, &target) < 0)
        return -1;
    scoped_fd int file = open_regular(fd, target.path, O_RDONLY);
    if (file < 0)
        return -1;
    scoped_memory char *buffer = malloc(READ_SIZE);
    uint64_t offset = take_number(request), left = take_number(request);
    ssize_t got = -1;
    if (offset && lseek(file, offset, SEEK_SET) < 0)
        return send_file_error(fd, target.path);
    for (; buffer && (got = read(file, buffer, LESSER(left, READ_SIZE))) > 0; left -= got)
        if (send_frame(fd, FRAME_DATA, buffer, got) < 0)
            return -1;
    return got < 0 ? send_file_error(fd, target.path) : send_ok(fd);
}

/* Closing with unread data would reset the connection, and the error could be lost with it. */
int abandon_upload(int fd, const char *path) {
    char sink[16 * 1024];
    send_file_error(fd, path);
    while (recv(fd, sink, sizeof sink, 0) > 0)
        continue;
    return -1;
}

int on_write_file(int fd, struct message *request) {
    struct target target;
    if (take_target(fd, request, &target) < 0)
        return -1;
    if (make_parents(target.path, &target.account) < 0)
        return send_file_error(fd, target.path);
    scoped_fd int file = open_regular(fd, target.path, O_WRONLY | O_CREAT | O_TRUNC);
    if (file < 0)
        return -1;
    /* Files under /proc and /sys take content but no owner. */
    if (fchown(file, target.account.uid, target.account.gid) < 0 && errno != EPERM)
        return send_file_error(fd, target.path);
    if (set_metadata(target.path, request) < 0)
        return send_error(fd, EINVAL, "cannot set the metadata of '%s': %s", target.path,
                          strerror(errno));
    send_ok(fd);
    scoped_message piece = {0};
    for (;;) {
        if (receive_message(fd, &piece, LARGEST_FRAME) < 0)
            return abandon_upload(fd, target.path);
        if (piece.kind != FRAME_DATA)
            return send_entry(fd, target.path);
        if (write_all(file, piece.data, piece.size) < 0)
            return abandon_upload(fd, target.path);
    }
}
