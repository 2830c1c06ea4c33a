#include "records.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

#include "keeper.h"

/* A file's name is one of these, and a serial. */
enum { VIEW = 'v', DISK = 'd', BITMAPS = 'b', DRAFT = 'x' };

struct name {
    char text[24];
};

static int directory = -1;

static struct name name_of(char letter, uint64_t serial) {
    struct name name;
    snprintf(name.text, sizeof name.text, "%c%" PRIx64, letter, serial);
    return name;
}

static struct name record_of(const struct device *device) {
    return name_of(device->kind == DEVICE_DISK ? DISK : VIEW, device->serial);
}

int open_records(const char *mountpoint) {
    if (mount("records", mountpoint, "tmpfs", MS_NOSUID | MS_NODEV, "mode=700") < 0)
        return -1;
    return directory = open(mountpoint, O_DIRECTORY | O_CLOEXEC);
}

struct upper *new_upper(const char *path, uint64_t size) {
    return open_upper(path, size, directory, name_of(BITMAPS, new_serial()).text, true);
}

void record_device(const struct device *device) {
    if (device->is_withdrawn)
        return;
    scoped_payload record = {0};
    put_text(&record, device->name);
    put_number(&record, device->size);
    if (device->kind == DEVICE_DISK) {
        put_number(&record, device->base->serial);
        put_number(&record, device->is_patient);
        put_text(&record, upper_path(device->upper));
        put_text(&record, upper_bitmaps(device->upper));
    } else {
        put_table(&record, &device->table);
    }
    struct name draft = name_of(DRAFT, device->serial);
    scoped_fd int fd = openat(directory, draft.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || record.bad || send_frame(fd, device->kind, record.data, record.size) < 0 ||
        renameat(directory, draft.text, directory, record_of(device).text) < 0)
        forbid_recovery();
}

void erase_record(struct device *device) {
    int cause = errno;
    pthread_rwlock_rdlock(&device->lock);
    unlinkat(directory, record_of(device).text, 0);
    pthread_rwlock_unlock(&device->lock);
    errno = cause;
}

static int restore_disk(struct device *disk, struct message *record) {
    disk->base = find_serial(take_number(record));
    disk->is_patient = take_number(record);
    const char *path = take_text(record), *bitmaps = take_text(record);
    if (!disk->base || !(disk->upper = open_upper(path, disk->size, directory, bitmaps, false)))
        return -1;
    disk->failure = upper_failure(disk->upper);
    return 0;
}

static int restore_device(const char *file) {
    scoped_message record = {0};
    scoped_fd int fd = openat(directory, file, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || receive_message(fd, &record, UINT32_MAX) < 0)
        return -1;
    const char *name = take_text(&record);
    uint64_t size = take_number(&record), serial = strtoull(file + 1, NULL, 16);
    scoped_device *device = new_device(name, record.kind, size, serial);
    if (!device)
        return -1;
    device->is_inherited = true;
    if (device->kind == DEVICE_DISK)
        return restore_disk(device, &record) < 0 ? -1 : publish_device(device);
    if (retake_table(&record, &device->table) == 0)
        return publish_device(device);
    /* A source has gone, so its snapshot is lost in any case. */
    return errno == ENOENT || errno == ESRCH ? unlinkat(directory, file, 0) : -1;
}

static int drop_if_unused(const char *file) {
    return is_upper_open(directory, file) ? 0 : unlinkat(directory, file, 0);
}

static int drop(const char *file) {
    return unlinkat(directory, file, 0);
}

static int for_each(char letter, int (*handle)(const char *file)) {
    DIR *listing = fdopendir(openat(directory, ".", O_DIRECTORY | O_CLOEXEC));
    if (!listing)
        return -1;
    int result = 0;
    for (struct dirent *entry; result == 0 && (entry = readdir(listing));)
        if (entry->d_name[0] == letter)
            result = handle(entry->d_name);
    int cause = errno;
    closedir(listing);
    errno = cause;
    return result;
}

int restore_devices(void) {
    if (for_each(VIEW, restore_device) < 0 || for_each(DISK, restore_device) < 0)
        return -1;
    return for_each(BITMAPS, drop_if_unused) < 0 ? -1 : for_each(DRAFT, drop);
}
