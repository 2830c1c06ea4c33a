#include "ublk.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/ioctl.h>
#include <linux/ublk_cmd.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "ring.h"
#include "threads.h"

enum { DEPTH = 32, LARGEST_IO = 512 * 1024, SECTOR_SHIFT = 9, PAGE_SHIFT = 12 };
enum { LARGEST_DISCARD = 1 << 30, POLL_US = 5 * 1000 };

struct ublk {
    struct device *disk;
    int number, channel;
    const struct ublksrv_io_desc *requests;
    struct ring ring;
    pthread_t server;
    bool is_served;
    /* One is enough: the kernel is asked for each request's data in turn. */
    char buffer[LARGEST_IO];
};

/* Marks our block devices among those of other programs and other nodes. */
static uint64_t mark;
static atomic_int evictions;

static int control(unsigned operation, int number, void *buffer, size_t size, uint64_t data) {
    struct ublksrv_ctrl_cmd command = {
        .dev_id = number, .queue_id = -1, .len = size, .addr = (uintptr_t)buffer, .data = {data}};
    scoped_fd int fd = open("/dev/ublk-control", O_RDWR | O_CLOEXEC);
    scoped(release_ring) struct ring ring = {.fd = -1};
    struct io_uring_cqe result;
    if (fd < 0 || open_ring(&ring, 1) < 0)
        return -1;
    queue_command(&ring, fd, operation, &command, sizeof command, 0);
    if (next_result(&ring, &result) < 0)
        return -1;
    errno = -result.res;
    return result.res < 0 ? -1 : 0;
}

static int perform(struct ublk *ublk, unsigned tag) {
    const struct ublksrv_io_desc *request = &ublk->requests[tag];
    uint64_t offset = request->start_sector * SECTOR, length = (uint64_t)request->nr_sectors * SECTOR;
    uint64_t data = UBLKSRV_IO_BUF_OFFSET + ((uint64_t)tag << UBLK_TAG_OFF);
    switch (ublksrv_get_op(request)) {
    case UBLK_IO_OP_READ:
        return read_device(ublk->disk, ublk->buffer, offset, length) < 0 ||
                       write_at(ublk->channel, ublk->buffer, length, data) < 0
                   ? -1
                   : (int)length;
    case UBLK_IO_OP_WRITE:
        return read_at(ublk->channel, ublk->buffer, length, data) < 0 ||
                       write_device(ublk->disk, ublk->buffer, offset, length) < 0
                   ? -1
                   : (int)length;
    case UBLK_IO_OP_DISCARD:
    case UBLK_IO_OP_WRITE_ZEROES:
        return discard_device(ublk->disk, offset, length);
    case UBLK_IO_OP_FLUSH: /* Only a barrier: layers are synced when a snapshot is made durable. */
        return 0;
    default:
        errno = EOPNOTSUPP;
        return -1;
    }
}

static void fetch(struct ublk *ublk, unsigned operation, unsigned tag, int result) {
    struct ublksrv_io_cmd command = {.tag = tag, .result = result};
    queue_command(&ublk->ring, ublk->channel, operation, &command, sizeof command, tag);
}

static void *serve(void *argument) {
    struct ublk *ublk = argument;
    struct io_uring_cqe event;
    for (unsigned tag = 0; tag < DEPTH; tag++)
        fetch(ublk, UBLK_U_IO_FETCH_REQ, tag, -1);
    for (int open_tags = DEPTH; open_tags > 0 && next_result(&ublk->ring, &event) == 0;) {
        if (event.res != UBLK_IO_RES_OK) {
            open_tags--;
            continue;
        }
        int result;
        while ((result = perform(ublk, event.user_data)) < 0 && withholds_error(ublk->disk))
            wait_before_retry();
        fetch(ublk, UBLK_U_IO_COMMIT_AND_FETCH_REQ, event.user_data, result < 0 ? -errno : result);
    }
    return NULL;
}

static size_t requests_size(void) {
    size_t page = getpagesize();
    return (DEPTH * sizeof(struct ublksrv_io_desc) + page - 1) / page * page;
}

static void *destroy(void *argument) {
    struct ublk *ublk = argument;
    control(UBLK_U_CMD_STOP_DEV, ublk->number, NULL, 0, 0);
    if (ublk->is_served)
        pthread_join(ublk->server, NULL);
    if (ublk->requests)
        munmap((void *)ublk->requests, requests_size());
    release_ring(&ublk->ring);
    release_fd(&ublk->channel);
    release_device(&ublk->disk);
    control(UBLK_U_CMD_DEL_DEV, ublk->number, NULL, 0, 0);
    free(ublk);
    evictions--;
    return NULL;
}

/* On a thread, since it waits for a VMM that may stay frozen for a long time. */
static void begin_destroying(struct ublk *ublk) {
    int cause = errno;
    evictions++;
    while (start_thread(destroy, ublk) < 0)
        usleep(POLL_US);
    errno = cause;
}

static struct ublk *new_ublk(int number) {
    struct ublk *ublk = calloc(1, sizeof *ublk);
    if (ublk) {
        ublk->number = number;
        ublk->channel = ublk->ring.fd = -1;
    }
    return ublk;
}

static int describe(const struct ublk *ublk) {
    struct ublk_params parameters = {
        .len = sizeof parameters,
        .types = UBLK_PARAM_TYPE_BASIC | UBLK_PARAM_TYPE_DISCARD,
        .basic = {.attrs = UBLK_ATTR_VOLATILE_CACHE,
                  .logical_bs_shift = SECTOR_SHIFT,
                  .physical_bs_shift = PAGE_SHIFT,
                  .io_opt_shift = PAGE_SHIFT,
                  .io_min_shift = PAGE_SHIFT,
                  .max_sectors = LARGEST_IO / SECTOR,
                  .dev_sectors = ublk->disk->size / SECTOR},
        .discard = {.discard_granularity = 1 << PAGE_SHIFT,
                    .max_discard_sectors = LARGEST_DISCARD / SECTOR,
                    .max_write_zeroes_sectors = LARGEST_DISCARD / SECTOR,
                    .max_discard_segments = 1},
    };
    return control(UBLK_U_CMD_SET_PARAMS, ublk->number, &parameters, sizeof parameters, 0);
}

static int start(struct ublk *ublk) {
    char path[32];
    snprintf(path, sizeof path, "/dev/ublkc%d", ublk->number);
    if (describe(ublk) < 0 || (ublk->channel = open(path, O_RDWR | O_CLOEXEC)) < 0 ||
        open_ring(&ublk->ring, DEPTH) < 0)
        return -1;
    void *requests = mmap(NULL, requests_size(), PROT_READ, MAP_SHARED, ublk->channel,
                          UBLKSRV_CMD_BUF_OFFSET);
    if (requests == MAP_FAILED)
        return -1;
    ublk->requests = requests;
    if ((errno = pthread_create(&ublk->server, NULL, serve, ublk)))
        return -1;
    ublk->is_served = true;
    return control(UBLK_U_CMD_START_DEV, ublk->number, NULL, 0, getpid());
}

int attach_to_ublk(struct device *disk) {
    struct ublksrv_ctrl_dev_info info = {
        .nr_hw_queues = 1,
        .queue_depth = DEPTH,
        .max_io_buf_bytes = LARGEST_IO,
        .dev_id = -1,
        .flags = UBLK_F_USER_COPY | UBLK_F_CMD_IOCTL_ENCODE,
        .ublksrv_flags = mark,
    };
    struct ublk *ublk = new_ublk(-1);
    if (!ublk || control(UBLK_U_CMD_ADD_DEV, -1, &info, sizeof info, 0) < 0) {
        release_memory(&ublk);
        return -1;
    }
    ublk->number = info.dev_id;
    hold_device(ublk->disk = disk);
    if (start(ublk) < 0) {
        begin_destroying(ublk);
        return -1;
    }
    disk->ublk = ublk;
    return 0;
}

int ublk_number(const struct device *disk) {
    const struct ublk *ublk = disk->ublk;
    return ublk ? ublk->number : -1;
}

void evict_from_ublk(struct device *disk) {
    struct ublk *ublk = atomic_exchange(&disk->ublk, NULL);
    if (ublk)
        begin_destroying(ublk);
}

void wait_for_ublk_evictions(void) {
    while (evictions > 0)
        usleep(POLL_US);
}

void prepare_ublk(const char *name) {
    for (mark = 0xcbf29ce484222325; *name; name++) /* FNV-1a */
        mark = (mark ^ (uint8_t)*name) * 0x100000001b3;
    glob_t found;
    if (glob("/dev/ublkc*", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct ublksrv_ctrl_dev_info info;
        struct ublk *stale;
        int number = atoi(found.gl_pathv[i] + strlen("/dev/ublkc"));
        if (control(UBLK_U_CMD_GET_DEV_INFO, number, &info, sizeof info, 0) == 0 &&
            info.ublksrv_flags == mark && (stale = new_ublk(number)))
            begin_destroying(stale);
    }
    globfree(&found);
}
