/* blockd serves guests' disks and memory from stacks of layers.
   Usage: blockd MOUNTPOINT, with its listening control socket as standard input. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include "control.h"
#include "fuse.h"
#include "keeper.h"
#include "records.h"
#include "threads.h"
#include "ublk.h"

enum { FEWEST_WORKERS = 4 };

/* Every VM depends on this process. Lowering the score needs a privilege that may be absent. */
static void shield_from_oom_killer(void) {
    scoped_fd int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (fd >= 0)
        write_all(fd, "-1000", 5);
}

static int fail(const char *action) {
    perror(action);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: blockd MOUNTPOINT <LISTENING-SOCKET\n", stderr);
        return 2;
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    shield_from_oom_killer();
    /* The mounts end with this namespace, and so with the keeper. */
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        open_records(argv[1]) < 0 || mount_fuse(argv[1]) < 0)
        return fail("blockd: cannot mount FUSE");
    uint64_t generation = run_under_keeper();
    begin_serials(generation);
    if (generation > 0 && (restore_devices() < 0 || resend_fuse_requests() < 0))
        return fail("blockd: cannot recover");
    prepare_ublk(argv[1]);
    long workers = FEWEST_WORKERS + 2 * sysconf(_SC_NPROCESSORS_ONLN);
    while (workers-- > 0)
        if (start_thread(serve_fuse, NULL) < 0)
            return fail("blockd: cannot start a worker");
    for (;;) {
        int connection = accept4(STDIN_FILENO, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0 && (errno == ENOTSOCK || errno == EINVAL || errno == EBADF))
            return fail("blockd: standard input is no listening socket");
        if (connection < 0)
            usleep(10 * 1000); /* Out of descriptors or memory, for now. */
        else if (start_thread(serve_control, (void *)(intptr_t)connection) < 0)
            close(connection);
    }
}
