#include "fuse.h"

#include <fcntl.h>
#include <linux/falloc.h>
#include <linux/fuse.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "threads.h"

enum {
    PROTOCOL_MINOR = 38,
    LARGEST_IO = 1024 * 1024,
    BUFFER_SIZE = LARGEST_IO + 4096,
    /* Nothing about a device changes while it exists, and its removal is announced. */
    VALID_SECONDS = 365 * 24 * 3600,
    /* The default, 12, lets a few sandboxes' read-ahead throttle all the others'. */
    BACKGROUND_REQUESTS = 1024,
};

static int channel = -1;
static _Thread_local bool is_replaced;

int mount_fuse(const char *mountpoint) {
    char options[128];
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        (channel = open("/dev/fuse", O_RDWR | O_CLOEXEC)) < 0)
        return -1;
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=%d,group_id=%d,allow_other",
             channel, getuid(), getgid());
    return mount("blockd", mountpoint, "fuse.blockd", MS_NOSUID | MS_NODEV | MS_NOATIME, options);
}

static int reply(const struct fuse_in_header *request, int error, const void *body, size_t size) {
    size = error ? 0 : size;
    struct fuse_out_header header = {sizeof header + size, -error, request->unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
    return writev(channel, parts, COUNT(parts)) < 0 ? -1 : 0;
}

/* A file's node ID is its device's address, which the kernel's lookup count keeps alive. */
static struct device *device_of(uint64_t node) {
    return node == FUSE_ROOT_ID ? NULL : (struct device *)(uintptr_t)node;
}

static struct fuse_attr attributes_of(const struct device *device) {
    struct fuse_attr attributes = {.nlink = 1, .uid = getuid(), .gid = getgid(), .blksize = 4096};
    attributes.ino = device ? device->serial : FUSE_ROOT_ID;
    attributes.mode = device ? S_IFREG | 0600 : S_IFDIR | 0700;
    attributes.size = device ? device->size : 0;
    attributes.blocks = attributes.size / SECTOR;
    return attributes;
}

static void on_init(const struct fuse_in_header *request, const struct fuse_init_in *offer) {
    struct fuse_init_out answer = {
        .major = FUSE_KERNEL_VERSION,
        .minor = PROTOCOL_MINOR,
        .max_readahead = offer->max_readahead,
        .flags = offer->flags & (FUSE_ASYNC_READ | FUSE_BIG_WRITES | FUSE_ASYNC_DIO |
                                 FUSE_PARALLEL_DIROPS | FUSE_MAX_PAGES),
        .max_background = BACKGROUND_REQUESTS,
        .congestion_threshold = BACKGROUND_REQUESTS,
        .max_write = LARGEST_IO,
        .max_pages = LARGEST_IO / getpagesize(),
    };
    reply(request, 0, &answer, sizeof answer);
}

static void on_lookup(const struct fuse_in_header *request, const char *name) {
    struct device *device = find_device(name);
    struct fuse_entry_out entry = {
        .nodeid = (uintptr_t)device,
        .generation = device ? device->serial : 0,
        .entry_valid = VALID_SECONDS,
        .attr_valid = VALID_SECONDS,
        .attr = attributes_of(device),
    };
    if (reply(request, device ? 0 : ENOENT, &entry, sizeof entry) < 0)
        release_device(&device);
}

static void forget(uint64_t node, uint64_t lookups) {
    if (device_of(node))
        drop_device(device_of(node), lookups);
}

static void on_batch_forget(const struct fuse_batch_forget_in *batch) {
    const struct fuse_forget_one *entries = (const void *)(batch + 1);
    for (uint32_t i = 0; i < batch->count; i++)
        forget(entries[i].nodeid, entries[i].nlookup);
}

static void on_getattr(const struct fuse_in_header *request, const struct device *device) {
    struct fuse_attr_out answer = {.attr_valid = VALID_SECONDS, .attr = attributes_of(device)};
    reply(request, 0, &answer, sizeof answer);
}

/* Memory stays cached, since that cache is what sibling VMs share. Disks bypass the cache, so that
   a base layer is held once, in its own file's. */
static void on_open(const struct fuse_in_header *request, const struct device *device) {
    struct fuse_open_out answer = {.open_flags = FOPEN_NOFLUSH};
    answer.open_flags |= device->kind == DEVICE_MEMORY
                             ? FOPEN_KEEP_CACHE
                             : FOPEN_DIRECT_IO | FOPEN_PARALLEL_DIRECT_WRITES;
    reply(request, 0, &answer, sizeof answer);
}

/* A process cannot die while a read of its own is unanswered, and memory is never withdrawn from
   under its other users. They read again what has failed. */
static bool is_being_killed(uint32_t pid) {
    char text[4096] = "";
    snprintf(text, sizeof text, "/proc/%u/status", pid);
    scoped_fd int fd = open(text, O_RDONLY | O_CLOEXEC);
    const char *pending = read(fd, text, sizeof text - 1) > 0 ? strstr(text, "ShdPnd:") : NULL;
    return pending && strtoull(pending + strlen("ShdPnd:"), NULL, 16) >> (SIGKILL - 1) & 1;
}

/* A worker that waits is replaced, so that one stalled disk holds up no other. */
static bool try_again(const struct device *device) {
    if (!withholds_error(device))
        return false;
    is_replaced = is_replaced || start_thread(serve_fuse, NULL) == 0;
    wait_before_retry();
    return true;
}

static void on_read(const struct fuse_in_header *request, struct device *device,
                    const struct fuse_read_in *range, void *buffer) {
    uint64_t offset = LESSER(range->offset, device->size);
    size_t length = LESSER(LESSER(range->size, device->size - offset), LARGEST_IO);
    int result;
    while ((result = read_device(device, buffer, offset, length)) < 0 && try_again(device))
        if (device->kind == DEVICE_MEMORY && is_being_killed(request->pid))
            break;
    reply(request, result < 0 ? EIO : 0, buffer, length);
}

static void on_write(const struct fuse_in_header *request, struct device *device,
                     const struct fuse_write_in *range) {
    struct fuse_write_out answer = {.size = range->size};
    int result;
    while ((result = write_device(device, range + 1, range->offset, range->size)) < 0 &&
           try_again(device))
        continue;
    reply(request, result < 0 ? errno : 0, &answer, sizeof answer);
}

static void on_fallocate(const struct fuse_in_header *request, struct device *device,
                         const struct fuse_fallocate_in *range) {
    int error = EINVAL;
    if (range->mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
        error = discard_device(device, range->offset, range->length) < 0 ? errno : 0;
    else if (device->kind == DEVICE_DISK)
        error = 0; /* Reserving space changes no content. */
    reply(request, error, NULL, 0);
}

static void dispatch(const struct fuse_in_header *request, void *scratch) {
    const void *body = request + 1;
    struct device *device = device_of(request->nodeid);
    switch (request->opcode) {
    case FUSE_INIT:
        return on_init(request, body);
    case FUSE_LOOKUP:
        return on_lookup(request, body);
    case FUSE_FORGET:
        return forget(request->nodeid, ((const struct fuse_forget_in *)body)->nlookup);
    case FUSE_BATCH_FORGET:
        return on_batch_forget(body);
    case FUSE_GETATTR:
        return on_getattr(request, device);
    case FUSE_OPEN:
        return on_open(request, device);
    case FUSE_READ:
        return on_read(request, device, body, scratch);
    case FUSE_WRITE:
        return on_write(request, device, body);
    case FUSE_FALLOCATE:
        return on_fallocate(request, device, body);
    case FUSE_STATFS:
        reply(request, 0, &(struct fuse_statfs_out){.st = {.bsize = 4096, .namelen = 255}},
              sizeof(struct fuse_statfs_out));
        return;
    case FUSE_FSYNC: /* Only a barrier: layers are synced when a snapshot is made durable. */
    case FUSE_FLUSH:
    case FUSE_RELEASE:
        reply(request, 0, NULL, 0);
        return;
    case FUSE_INTERRUPT:
        return;
    default:
        reply(request, ENOSYS, NULL, 0);
    }
}

void *serve_fuse(void *unused) {
    (void)unused;
    scoped_memory void *request = malloc(BUFFER_SIZE);
    scoped_memory void *scratch = malloc(LARGEST_IO);
    while (request && scratch) {
        if (is_replaced)
            return NULL;
        if (read(channel, request, BUFFER_SIZE) > 0)
            dispatch(request, scratch);
        else if (errno != EINTR && errno != ENOENT && errno != EAGAIN)
            break;
    }
    perror("blockd: cannot read from /dev/fuse");
    _exit(1);
}

void evict_from_fuse(const struct device *device) {
    size_t length = strlen(device->name);
    struct fuse_notify_delete_out notice = {FUSE_ROOT_ID, (uintptr_t)device, length, 0};
    struct fuse_out_header header = {sizeof header + sizeof notice + length + 1,
                                     FUSE_NOTIFY_DELETE, 0};
    struct iovec parts[] = {
        {&header, sizeof header}, {&notice, sizeof notice}, {device->name, length + 1}};
    writev(channel, parts, COUNT(parts)); /* ENOENT: the kernel never looked it up. */
}
