/* envd's requests, for libFuzzer. Each input is all that the host says on one connection.
   envd carries them out, so this must run only where test_fuzzers.py confines it. */
#define main envd_main
#include "main.c"
#undef main

/* It would reach the host's disks. */
void sync(void) {}

static void *reap(void *unused) {
    for (;; usleep(200))
        reap_children();
    return unused;
}

int LLVMFuzzerInitialize(void) {
    if (getuid() == 0 || access("/confined", F_OK) < 0)
        abort();
    signal(SIGPIPE, SIG_IGN);
    return pthread_create(&(pthread_t){0}, NULL, reap, NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int ends[2];
    char answer[4096];
    pthread_t thread;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        abort();
    write_all(ends[0], data, size);
    shutdown(ends[0], SHUT_WR);
    if (pthread_create(&thread, NULL, serve, add_connection(ends[1])) != 0)
        abort();
    pthread_detach(thread);
    for (int left = 64; left > 0 && read(ends[0], answer, sizeof answer) > 0; left--)
        continue;
    close(ends[0]);
    return 0;
}
