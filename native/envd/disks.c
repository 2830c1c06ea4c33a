#include "disks.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "files.h"
#include "kernel.h"
#include "modules.h"

#define FIFREEZE _IOWR('X', 119, int)
#define FITHAW _IOWR('X', 120, int)
#define EXT4_IOC_RESIZE_FS _IOW('f', 16, uint64_t)
#define HELD_BACK "/sys/fs/ext4/vda/reserved_clusters"
#define STAGE "/dev/.drive"

enum { SYNC, KILL_AND_FREEZE, THAW, SYNC_AND_SCRUB };
enum { MOST_SCRUBBED = 96 * 1024 * 1024 };

int on_flush(int fd, struct message *request) {
    uint64_t mode = take_number(request);
    scoped_fd int root = open("/", O_RDONLY | O_CLOEXEC);
    if (mode == KILL_AND_FREEZE)
        kill(-1, SIGKILL);
    if (mode != THAW)
        sync();
    if (mode == SYNC_AND_SCRUB)
        scrub_free_memory(MOST_SCRUBBED);
    else if (mode != SYNC && ioctl(root, mode == THAW ? FITHAW : FIFREEZE, 0) < 0)
        return send_error(fd, errno, "cannot freeze or thaw the disk: %s", strerror(errno));
    return send_ok(fd);
}

static int grow(const char *path, uint64_t size) {
    struct statfs status;
    scoped_fd int top = open(path, O_RDONLY | O_CLOEXEC);
    if (top < 0 || fstatfs(top, &status) < 0)
        return -1;
    return ioctl(top, EXT4_IOC_RESIZE_FS, &(uint64_t){size / status.f_bsize});
}

int on_grow(int fd, struct message *request) {
    if (grow("/", take_number(request)) < 0)
        return send_error(fd, errno, "cannot grow the root file system: %s", strerror(errno));
    return send_ok(fd);
}

/* A drive is a range of the one disk, past the root file system. Returns its open device. */
static int open_drive(uint64_t offset, uint64_t size, char device[32]) {
    if (access("/dev/loop-control", F_OK) < 0)
        load_requested_module("loop");
    scoped_fd int control = open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    scoped_fd int disk = open("/dev/vda", O_RDWR | O_CLOEXEC);
    snprintf(device, 32, "/dev/loop%d", ioctl(control, LOOP_CTL_GET_FREE));
    scoped_fd int loop = open(device, O_RDWR | O_CLOEXEC);
    struct loop_config range = {
        .fd = disk,
        .info = {.lo_offset = offset, .lo_sizelimit = size, .lo_flags = LO_FLAGS_DIRECT_IO}};
    return loop < 0 || ioctl(loop, LOOP_CONFIGURE, &range) < 0 ? -1 : steal_fd(&loop);
}

int on_mount(int fd, struct message *request) {
    uint64_t offset = take_number(request), size = take_number(request);
    bool read_only = take_number(request);
    const char *part = take_text(request), *where = take_text(request);
    char device[32], source[PATH_MAX], target[PATH_MAX];
    snprintf(source, sizeof source, STAGE "/%s", part);
    snprintf(target, sizeof target, "%s/", where);
    mkdir(STAGE, 0700);
    scoped_fd int loop = open_drive(offset, size, device);
    if (loop < 0 || mount(device, STAGE, "ext4", 0, "discard,noinit_itable") < 0 ||
        grow(STAGE, size) < 0 ||
        (read_only && mount(NULL, STAGE, NULL, MS_REMOUNT | MS_RDONLY, NULL) < 0) ||
        make_parents(target, &(struct account){0}) < 0 ||
        mount(source, target, NULL, MS_BIND, NULL) < 0)
        return send_error(fd, errno, "cannot mount '/%s' of a drive at '%s': %s", part, where,
                          strerror(errno));
    umount2(STAGE, MNT_DETACH);
    rmdir(STAGE);
    return send_ok(fd);
}

/* In place of one that came with the snapshot. */
int on_mount_remote(int fd, struct message *request) {
    const char *source = take_text(request), *where = take_text(request);
    char target[PATH_MAX];
    snprintf(target, sizeof target, "%s/", where);
    umount2(where, MNT_DETACH);
    if (make_parents(target, &(struct account){0}) < 0 ||
        mount(source, where, "nfs", 0, take_text(request)) < 0)
        return send_error(fd, errno, "cannot mount it at '%s': %s", where, strerror(errno));
    return send_ok(fd);
}

/* The host has made the target. With no source, it gets an empty tmpfs. */
int on_bind(int fd, struct message *request) {
    const char *source = take_text(request), *target = take_text(request);
    bool read_only = take_number(request);
    if ((*source ? mount(source, target, NULL, MS_BIND, NULL)
                 : mount("tmpfs", target, "tmpfs", 0, NULL)) < 0 ||
        (read_only && mount(NULL, target, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL) < 0))
        return send_error(fd, errno, "cannot mount at '%s': %s", target, strerror(errno));
    return send_ok(fd);
}

/* Also removes the listed paths, which were made for the mount, unless they have been filled. */
int on_unbind(int fd, struct message *request) {
    const char *target = take_text(request);
    if (umount2(target, MNT_DETACH) < 0)
        return send_error(fd, errno, "cannot unmount '%s': %s", target, strerror(errno));
    for (size_t count = take_count(request); count > 0; count--)
        remove(take_text(request));
    return send_ok(fd);
}

static pthread_mutex_t limit_lock = PTHREAD_MUTEX_INITIALIZER;
/* The blocks that ext4 holds back by itself, or -1 while there is no limit. */
static long usually_held_back = -1;

static int hold_back(long blocks) {
    char text[24];
    snprintf(text, sizeof text, "%ld", blocks);
    return write_setting(AT_FDCWD, HELD_BACK, text);
}

void lift_disk_limit(void) {
    pthread_mutex_lock(&limit_lock);
    if (usually_held_back >= 0 && hold_back(usually_held_back) == 0)
        usually_held_back = -1;
    pthread_mutex_unlock(&limit_lock);
}

/* The file system then refuses a write itself, with ENOSPC. Refused by the device, the write would
   fail long after its program had been told of success. What is yet to be written counts too. */
static int leave_room(int64_t bytes) {
    char text[24] = "";
    struct statfs disk;
    scoped_fd int setting = open(HELD_BACK, O_RDONLY | O_CLOEXEC);
    if (read(setting, text, sizeof text - 1) < 0 || statfs("/", &disk) < 0)
        return -1;
    if (usually_held_back < 0)
        usually_held_back = atol(text);
    bytes -= 1024 * (read_counter(AT_FDCWD, "/proc/meminfo", "Dirty:") +
                     read_counter(AT_FDCWD, "/proc/meminfo", "Writeback:"));
    long surplus = disk.f_bfree - (bytes > 0 ? bytes : 0) / disk.f_bsize;
    return hold_back(surplus > usually_held_back ? surplus : usually_held_back);
}

int on_limit_disk(int fd, struct message *request) {
    int64_t bytes = take_number(request);
    if (bytes < 0) {
        lift_disk_limit();
        return send_ok(fd);
    }
    pthread_mutex_lock(&limit_lock);
    int error = leave_room(bytes) < 0 ? errno : 0;
    pthread_mutex_unlock(&limit_lock);
    return error ? send_error(fd, error, "cannot limit the disk: %s", strerror(error)) : send_ok(fd);
}
