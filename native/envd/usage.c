#include "usage.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/statfs.h>

#include "kernel.h"
#include "protocol.h"

int on_measure(int fd) {
    struct statfs disk = {0};
    char text[256] = "";
    long ticks[8] = {0}, all = 0;
    scoped_fd int file = open("/proc/stat", O_RDONLY | O_CLOEXEC);
    if (statfs("/", &disk) < 0 || read(file, text, sizeof text - 1) < 0)
        return send_error(fd, errno, "cannot read /proc/stat");
    sscanf(text, "cpu %ld %ld %ld %ld %ld %ld %ld %ld", ticks, ticks + 1, ticks + 2, ticks + 3,
           ticks + 4, ticks + 5, ticks + 6, ticks + 7);
    for (size_t i = 0; i < COUNT(ticks); i++)
        all += ticks[i];
    int64_t numbers[] = {
        all - ticks[3] - ticks[4],
        all,
        read_counter(AT_FDCWD, "/proc/meminfo", "MemTotal:") * 1024,
        read_counter(AT_FDCWD, "/proc/meminfo", "MemAvailable:") * 1024,
        read_counter(AT_FDCWD, "/proc/meminfo", "Cached:") * 1024,
        disk.f_blocks * disk.f_bsize,
        disk.f_bavail * disk.f_bsize,
    };
    return send_frame(fd, FRAME_OK, numbers, sizeof numbers);
}

/* Frees the least used of the file cache, which the balloon then gives to the host. The kernel
   fails the write if it frees less, and that is no matter. */
int on_reclaim(int fd, struct message *request) {
    char amount[24];
    long kept = take_number(request);
    size_t scrubbed = take_number(request);
    long cached = 1024 * (read_counter(AT_FDCWD, "/proc/meminfo", "Active(file):") +
                          read_counter(AT_FDCWD, "/proc/meminfo", "Inactive(file):"));
    snprintf(amount, sizeof amount, "%ld", cached - kept);
    if (cached > kept)
        write_setting(AT_FDCWD, "/sys/fs/cgroup/memory.reclaim", amount);
    scrub_free_memory(scrubbed);
    return send_ok(fd);
}
