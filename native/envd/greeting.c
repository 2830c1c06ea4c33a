#include "greeting.h"

#include <fcntl.h>
#include <linux/random.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>

#include "commands.h"
#include "disks.h"

enum { SEED_SIZE = 64, BILLION = 1000 * 1000 * 1000 };

static int set_clock(uint64_t nanoseconds) {
    struct timespec now = {nanoseconds / BILLION, nanoseconds % BILLION};
    return clock_settime(CLOCK_REALTIME, &now);
}

static int reseed(const void *seed) {
    /* Opened by the first greeting, before the workload can remove or replace it. */
    static int device = -1;
    if (device < 0 && (device = open("/dev/urandom", O_RDWR | O_CLOEXEC)) < 0)
        return -1;
    struct {
        int bits, size;
        char data[SEED_SIZE];
    } entropy = {8 * SEED_SIZE, SEED_SIZE, {0}};
    memcpy(entropy.data, seed, SEED_SIZE);
    return ioctl(device, RNDADDENTROPY, &entropy) < 0 ? -1 : ioctl(device, RNDRESEEDCRNG);
}

int on_greet(struct connection *connection, struct message *request) {
    /* One at a time: a greeting that the snapshot caught half done must not outlast this one. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    size_t size;
    uint64_t now = take_number(request);
    const void *seed = take_bytes(request, &size);
    if (request->bad || size != SEED_SIZE)
        return send_error(connection->fd, EINVAL, "malformed greeting");
    pthread_mutex_lock(&lock);
    drop_older_connections(connection);
    int error = is_dropped(connection->fd) || set_clock(now) < 0 || reseed(seed) < 0 ? errno : 0;
    pthread_mutex_unlock(&lock);
    if (error)
        return send_error(connection->fd, error, "cannot set the clock and seed: %s",
                          strerror(error));
    lift_disk_limit();
    for (size_t count = take_count(request); count > 0; count--) {
        pid_t pid = take_number(request);
        note_received(pid, take_number(request));
    }
    return send_ok(connection->fd);
}

int on_set_clock(int fd, struct message *request) {
    uint64_t now = take_number(request);
    if (request->bad || is_dropped(fd) || set_clock(now) < 0)
        return send_error(fd, EINVAL, "cannot set the clock");
    return send_ok(fd);
}
