#include "control.h"

#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>

#include "copy.h"
#include "fuse.h"
#include "keeper.h"
#include "overlay.h"
#include "records.h"
#include "ublk.h"

enum { PROTOCOL = 1, LARGEST_REQUEST = 1 << 30, BACKGROUND_NICENESS = 10 };

enum {
    LIST = 16,
    PUT_VIEW,
    PUT_DISK,
    CHANGES,
    REMOVE,
    COPY,
    EXPOSE,
    STALLED,
    FINISH,
    READS,
    DROP,
    OVERLAY,
    RESERVE,
    COMPARE,
    FILL,
};

static int refuse(int fd, const char *action, const char *name) {
    return send_error(fd, errno, "cannot %s %s: %s", action, name, strerror(errno));
}

static int send_list(int fd, void (*put_list)(struct payload *)) {
    scoped_payload list = {0};
    put_list(&list);
    return send_payload(fd, FRAME_OK, &list);
}

static int publish(int fd, struct device *device) {
    if (publish_device(device) == 0)
        return send_ok(fd);
    erase_record(device);
    return refuse(fd, "make", device->name);
}

/* Makes a view, or gives one a new table for the same content. */
static int on_put_view(int fd, struct message *request) {
    const char *name = take_text(request);
    uint64_t size = take_number(request);
    enum device_kind kind = take_number(request) ? DEVICE_MEMORY : DEVICE_VIEW;
    scoped(release_table) struct table table = {0};
    if (take_table(request, &table) < 0)
        return refuse(fd, "open the layers of", name);
    scoped_device *view = find_device(name);
    bool is_new = !view;
    if (is_new && !(view = new_device(name, kind, size, new_serial())))
        return refuse(fd, "make", name);
    if (view->kind != kind || view->size != size)
        return send_error(fd, EEXIST, "%s exists with another kind or size", name);
    pthread_rwlock_wrlock(&view->lock);
    struct table old = view->table;
    view->table = table;
    table = old;
    record_device(view);
    pthread_rwlock_unlock(&view->lock);
    return is_new ? publish(fd, view) : send_ok(fd);
}

/* Makes a disk, or moves one onto a view that holds its old upper layer. A write since CHANGES
   would be in neither, so the revision must match. */
static int on_put_disk(int fd, struct message *request) {
    const char *name = take_text(request), *base_name = take_text(request);
    const char *path = take_text(request);
    uint64_t revision = take_number(request);
    scoped_device *base = find_device(base_name);
    if (request->bad || !base || base->kind == DEVICE_DISK)
        return send_error(fd, ENOENT, "there is no view %s", base_name);
    scoped_device *disk = find_device(name);
    bool is_new = !disk;
    if (is_new && !(disk = new_device(name, DEVICE_DISK, base->size, new_serial())))
        return refuse(fd, "make", name);
    if (disk->kind != DEVICE_DISK || disk->size != base->size)
        return send_error(fd, EEXIST, "%s exists with another kind or size", name);
    struct upper *upper = new_upper(path, disk->size);
    if (!upper)
        return refuse(fd, "open", path);

    pthread_rwlock_wrlock(&disk->lock);
    bool keep = !is_new && strcmp(upper_path(disk->upper), path) == 0;
    bool stale = !is_new && !keep && upper_revision(disk->upper) != revision;
    if (!stale) {
        struct device *old = disk->base;
        disk->base = base;
        base = old;
    }
    if (!stale && !keep) {
        struct upper *old = disk->upper;
        disk->upper = upper;
        upper = old;
        set_upper_failure(disk->upper, disk->failure);
    }
    record_device(disk);
    pthread_rwlock_unlock(&disk->lock);
    close_upper(upper);
    if (stale)
        return send_error(fd, ESTALE, "%s was written while it was being sealed", name);
    return is_new ? publish(fd, disk) : send_ok(fd);
}

/* Both choices are for good. The answer is the disk's ublk number, or -1 for FUSE. */
static int on_expose(int fd, struct message *request) {
    const char *name = take_text(request);
    bool wants_ublk = take_number(request), is_patient = take_number(request);
    scoped_device *disk = find_device(name);
    if (!disk || disk->kind != DEVICE_DISK)
        return send_error(fd, ENOENT, "there is no disk %s", name);
    if (wants_ublk)
        forbid_recovery();
    if (wants_ublk && !disk->ublk && attach_to_ublk(disk) < 0)
        return send_error(fd, errno, "cannot make a ublk device: %s%s", strerror(errno),
                          errno == EACCES ? "; raise ublk_drv's ublks_max" : "");
    if (is_patient) {
        pthread_rwlock_wrlock(&disk->lock);
        disk->is_patient = true;
        record_device(disk);
        pthread_rwlock_unlock(&disk->lock);
    }
    int64_t number = ublk_number(disk);
    return send_frame(fd, FRAME_OK, &number, sizeof number);
}

static int on_changes(int fd, struct message *request) {
    const char *name = take_text(request);
    scoped_device *disk = find_device(name);
    if (!disk || disk->kind != DEVICE_DISK)
        return send_error(fd, ENOENT, "there is no disk %s", name);
    if (disk->failure)
        return send_error(fd, EIO, "I/O on %s has failed: %s", name, strerror(disk->failure));
    scoped_payload extents = {0};
    scoped_payload answer = {0};
    pthread_rwlock_wrlock(&disk->lock);
    put_number(&answer, upper_revision(disk->upper));
    put_upper_extents(disk->upper, &extents);
    pthread_rwlock_unlock(&disk->lock);
    put_bytes(&answer, extents.data, extents.size);
    answer.bad |= extents.bad;
    return send_payload(fd, FRAME_OK, &answer);
}

static int on_reads(int fd, struct message *request) {
    scoped_device *view = find_device(take_text(request));
    scoped_payload reads = {0};
    if (view && view->read_at)
        put_reads(view, &reads);
    return send_payload(fd, FRAME_OK, &reads);
}

static int on_drop(int fd, struct message *request) {
    const char *path = take_text(request);
    return announce_drop(path) < 0 ? refuse(fd, "open", path) : send_ok(fd);
}

static int on_remove(int fd, struct message *request) {
    scoped_device *device = find_device(take_text(request));
    if (device) {
        withdraw_device(device);
        evict_from_fuse(device);
        evict_from_ublk(device);
        /* Last, so that after a crash the request finds it again, and the kernel is told. */
        erase_record(device);
    }
    return send_ok(fd);
}

static int on_copy(int fd, struct message *request) {
    const char *path = take_text(request), *baseline_name = take_text(request);
    uint64_t position = take_number(request);
    bool in_background = take_number(request);
    if (in_background)
        setpriority(PRIO_PROCESS, gettid(), BACKGROUND_NICENESS);
    scoped(release_table) struct table table = {0};
    if (take_table(request, &table) < 0)
        return refuse(fd, "open the sources of", path);
    scoped_device *baseline = find_device(baseline_name);
    if (*baseline_name && !baseline)
        return send_error(fd, ENOENT, "there is no view %s", baseline_name);
    scoped_fd int output = open(path, O_WRONLY | O_CLOEXEC);
    scoped_payload extents = {0};
    struct copy copy = {&table, baseline, output, position, fd, in_background};
    /* An attempt that crashed may have written more. */
    if (output < 0 || ftruncate(output, position) < 0 || copy_table(&copy, &extents) < 0)
        return refuse(fd, "write", path);
    return send_payload(fd, FRAME_OK, &extents);
}

static int on_overlay(int fd, struct message *request) {
    scoped_device *wanted = find_device(take_text(request));
    scoped_device *mapped = find_device(take_text(request));
    const char *path = take_text(request);
    if (!wanted || !mapped || wanted->kind != DEVICE_MEMORY || mapped->kind != DEVICE_MEMORY)
        return send_error(fd, ENOENT, "an overlay needs two views of memory");
    scoped_fd int output = open(path, O_WRONLY | O_CLOEXEC);
    for (size_t count = take_count(request); count > 0; count--) {
        int64_t offset = take_number(request), address = take_number(request);
        struct overlay overlay = {wanted, mapped, output, offset, take_number(request), address, fd};
        if (output < 0 || write_overlay(&overlay) < 0)
            return refuse(fd, "write a guest's memory from", wanted->name);
    }
    return request->bad ? send_error(fd, EINVAL, "malformed overlay") : send_ok(fd);
}

/* The answer has two lists: where the views differ, and which of the table's pages are unwanted. */
static int on_compare(int fd, struct message *request) {
    scoped_device *wanted = find_device(take_text(request));
    scoped_device *mapped = find_device(take_text(request));
    if (!wanted || !mapped || wanted->kind != DEVICE_MEMORY || mapped->kind != DEVICE_MEMORY)
        return send_error(fd, ENOENT, "a comparison needs two views of memory");
    scoped(release_table) struct table table = {0};
    scoped_payload differences = {0};
    scoped_payload unequal = {0};
    scoped_payload answer = {0};
    if (take_table(request, &table) < 0 || put_unequal_pages(&table, wanted, &unequal) < 0)
        return refuse(fd, "compare a guest's memory with", wanted->name);
    put_view_differences(wanted, mapped, 0, wanted->size, &differences);
    put_bytes(&answer, differences.data, differences.size);
    put_bytes(&answer, unequal.data, unequal.size);
    answer.bad |= differences.bad || unequal.bad;
    return send_payload(fd, FRAME_OK, &answer);
}

/* Each extent's position is its address in the process. */
static int on_fill(int fd, struct message *request) {
    scoped_device *wanted = find_device(take_text(request));
    if (!wanted || wanted->kind != DEVICE_MEMORY)
        return send_error(fd, ENOENT, "there is no such view of memory");
    scoped(release_table) struct table table = {0};
    scoped_fd int output = open(take_text(request), O_WRONLY | O_CLOEXEC);
    struct overlay overlay = {.wanted = wanted, .output = output, .requester = fd};
    if (output < 0 || take_table(request, &table) < 0 ||
        fill_ranges(&overlay, table.extents, table.extent_count) < 0)
        return refuse(fd, "write a guest's memory from", wanted->name);
    return send_ok(fd);
}

static int dispatch(int fd, struct message *request) {
    if (take_number(request) != PROTOCOL)
        return send_error(fd, EPROTONOSUPPORT, "this blockd speaks protocol %d", PROTOCOL);
    switch (request->kind) {
    case LIST:
        return send_list(fd, put_device_names);
    case PUT_VIEW:
        return on_put_view(fd, request);
    case PUT_DISK:
        return on_put_disk(fd, request);
    case CHANGES:
        return on_changes(fd, request);
    case REMOVE:
        return on_remove(fd, request);
    case COPY:
        return on_copy(fd, request);
    case EXPOSE:
        return on_expose(fd, request);
    case STALLED:
        return send_list(fd, put_stalled_devices);
    case READS:
        return on_reads(fd, request);
    case DROP:
        return on_drop(fd, request);
    case OVERLAY:
        return on_overlay(fd, request);
    case COMPARE:
        return on_compare(fd, request);
    case FILL:
        return on_fill(fd, request);
    case RESERVE:
        keep_reserve(take_number(request));
        return send_ok(fd);
    case FINISH:
        wait_for_ublk_evictions();
        return send_ok(fd);
    default:
        return send_error(fd, ENOSYS, "unknown request %d", request->kind);
    }
}

void *serve_control(void *connection) {
    scoped_fd int fd = (int)(intptr_t)connection;
    scoped_message request = {0};
    if (receive_message(fd, &request, LARGEST_REQUEST) == 0)
        dispatch(fd, &request);
    return NULL;
}
