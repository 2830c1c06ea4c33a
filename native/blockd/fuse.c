#include "fuse.h"

#include <fcntl.h>
#include <linux/falloc.h>
#include <linux/fuse.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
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
    NOTIFY_RESEND = 7,
    CPUS_PER_CHANNEL = 2,
};

/* Each has a lock of its own for the requests under way. The keeper holds all of them open. */
static int *channels;
static size_t channel_count;
static atomic_size_t workers;
/* A reply goes where its request came from. */
static _Thread_local int channel;
static _Thread_local bool is_replaced;
/* NULL once it has been passed on. */
static _Thread_local void *request_buffer;

int mount_fuse(const char *mountpoint) {
    char options[128];
    channel_count = 1 + sysconf(_SC_NPROCESSORS_ONLN) / CPUS_PER_CHANNEL;
    if (!(channels = calloc(channel_count, sizeof *channels)))
        return -1;
    for (size_t i = 0; i < channel_count; i++)
        if ((channels[i] = open("/dev/fuse", O_RDWR | O_CLOEXEC)) < 0)
            return -1;
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=%d,group_id=%d,allow_other",
             channels[0], getuid(), getgid());
    if (mount("blockd", mountpoint, "fuse.blockd", MS_NOSUID | MS_NODEV | MS_NOATIME, options) < 0)
        return -1;
    for (size_t i = 1; i < channel_count; i++)
        if (ioctl(channels[i], (int)FUSE_DEV_IOC_CLONE, &channels[0]) < 0)
            return -1;
    return 0;
}

int resend_fuse_requests(void) {
    struct fuse_out_header notice = {sizeof notice, NOTIFY_RESEND, 0};
    return write(channels[0], &notice, sizeof notice) < 0 ? -1 : 0;
}

static int reply(const struct fuse_in_header *request, int error, const void *body, size_t size) {
    size = error ? 0 : size;
    struct fuse_out_header header = {sizeof header + size, -error, request->unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
    return writev(channel, parts, COUNT(parts)) < 0 ? -1 : 0;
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

/* A file's node ID is its device's serial. The kernel's lookup count keeps the device alive. */
static void on_lookup(const struct fuse_in_header *request, const char *name) {
    struct device *device = find_device(name);
    struct fuse_entry_out entry = {
        .nodeid = device ? device->serial : 0,
        .entry_valid = VALID_SECONDS,
        .attr_valid = VALID_SECONDS,
        .attr = attributes_of(device),
    };
    if (reply(request, device ? 0 : ENOENT, &entry, sizeof entry) < 0 ||
        (device && device->is_inherited))
        release_device(&device);
}

static void forget(uint64_t node, uint64_t lookups) {
    scoped_device *device = find_serial(node);
    if (device && !device->is_inherited)
        drop_device(device, lookups);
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
static bool try_again(const struct device *device, bool needs_buffer) {
    if (!withholds_error(device))
        return false;
    if (!is_replaced && start_thread(serve_fuse, needs_buffer ? NULL : request_buffer) == 0) {
        is_replaced = true;
        request_buffer = needs_buffer ? request_buffer : NULL;
    }
    wait_before_retry();
    return true;
}

static void on_read(const struct fuse_in_header *request, struct device *device,
                    const struct fuse_read_in *range, void *buffer) {
    uint64_t offset = LESSER(range->offset, device->size);
    size_t length = LESSER(LESSER(range->size, device->size - offset), LARGEST_IO);
    int result;
    while ((result = read_device(device, buffer, offset, length)) < 0 && try_again(device, false))
        if (device->kind == DEVICE_MEMORY && is_being_killed(request->pid))
            break;
    reply(request, result < 0 ? EIO : 0, buffer, length);
}

static void on_write(const struct fuse_in_header *request, struct device *device,
                     const struct fuse_write_in *range) {
    struct fuse_write_out answer = {.size = range->size};
    int result;
    while ((result = write_device(device, range + 1, range->offset, range->size)) < 0 &&
           try_again(device, true))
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

static void dispatch(const struct fuse_in_header *received, void *scratch) {
    const struct fuse_in_header header = *received, *request = &header;
    const void *body = received + 1;
    scoped_device *device = find_serial(request->nodeid);
    /* It was removed while in use, before or after a crash. */
    if (!device && request->nodeid > FUSE_ROOT_ID && request->opcode != FUSE_FORGET)
        return (void)reply(request, EIO, NULL, 0);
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

void *serve_fuse(void *spare) {
    channel = channels[workers++ % channel_count];
    /* Populated: a page fault in a process that is being killed fails the request for good. */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    request_buffer = spare ? spare : mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, flags, -1, 0);
    scoped_memory void *scratch = malloc(LARGEST_IO);
    while (request_buffer != MAP_FAILED && scratch) {
        if (is_replaced) {
            if (request_buffer)
                munmap(request_buffer, BUFFER_SIZE);
            return NULL;
        }
        if (read(channel, request_buffer, BUFFER_SIZE) > 0)
            dispatch(request_buffer, scratch);
        else if (errno != EINTR && errno != ENOENT && errno != EAGAIN)
            break;
    }
    perror("blockd: cannot read from /dev/fuse");
    _exit(1);
}

void evict_from_fuse(const struct device *device) {
    size_t length = strlen(device->name);
    struct fuse_notify_delete_out notice = {FUSE_ROOT_ID, device->serial, length, 0};
    struct fuse_out_header header = {sizeof header + sizeof notice + length + 1,
                                     FUSE_NOTIFY_DELETE, 0};
    struct iovec parts[] = {
        {&header, sizeof header}, {&notice, sizeof notice}, {device->name, length + 1}};
    writev(channels[0], parts, COUNT(parts)); /* ENOENT: the kernel never looked it up. */
}
