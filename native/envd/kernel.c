#include "kernel.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/reboot.h>
#include <sys/sysinfo.h>
#include <termios.h>

#include "wire.h"

int write_setting(int directory, const char *path, const char *value) {
    scoped_fd int fd = openat(directory, path, O_WRONLY | O_CLOEXEC);
    return fd < 0 ? -1 : write_all(fd, value, strlen(value));
}

long read_counter(int directory, const char *path, const char *key) {
    char text[512] = "\n", pattern[64];
    scoped_fd int fd = openat(directory, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, text + 1, sizeof text - 2) < 0)
        return -1;
    int length = snprintf(pattern, sizeof pattern, "\n%s ", key);
    const char *line = strstr(text, pattern);
    return line ? atol(line + length) : -1;
}

/* The pages that were freed last are handed out first, and zeroed. */
void scrub_free_memory(size_t most) {
    struct sysinfo system;
    sysinfo(&system);
    size_t size = LESSER(system.freeram * system.mem_unit / 2, most);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    void *pages = size ? mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
    if (pages != MAP_FAILED)
        munmap(pages, size);
}

void die(const char *action) {
    fprintf(stderr, "envd: cannot %s: %s\n", action, strerror(errno));
    tcdrain(STDERR_FILENO);
    reboot(RB_AUTOBOOT);
    _exit(1);
}

int must(int result, const char *action) {
    if (result < 0)
        die(action);
    return result;
}
