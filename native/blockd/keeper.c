#include "keeper.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "wire.h"

/* A request that causes a crash is sent again, and so causes the next. */
enum { SHORT_LIFE_MS = 1000, MOST_SHORT_LIVES = 5 };

static atomic_bool *is_forbidden;

static int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / (1000 * 1000);
}

static _Noreturn void fail(const char *action) {
    perror(action);
    exit(1);
}

uint64_t run_under_keeper(void) {
    pid_t keeper = getpid();
    is_forbidden =
        mmap(NULL, sizeof *is_forbidden, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (is_forbidden == MAP_FAILED)
        fail("blockd: cannot map a page");
    prctl(PR_SET_NAME, "blockd-keeper");
    for (uint64_t generation = 0, short_lives = 0;; generation++) {
        int64_t began = milliseconds();
        pid_t child = fork();
        if (child == 0) {
            if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != keeper)
                exit(1);
            prctl(PR_SET_NAME, "blockd");
            return generation;
        }
        int status;
        if (child < 0 || waitpid(child, &status, 0) < 0)
            fail("blockd: cannot start");
        if (WIFEXITED(status))
            exit(WEXITSTATUS(status));
        short_lives = milliseconds() - began < SHORT_LIFE_MS ? short_lives + 1 : 0;
        bool goes_on = !*is_forbidden && short_lives < MOST_SHORT_LIVES;
        fprintf(stderr, "blockd: ended by signal %d, and %s\n", WTERMSIG(status),
                goes_on ? "starts again" : "cannot recover");
        if (!goes_on)
            exit(1);
    }
}

void forbid_recovery(void) {
    *is_forbidden = true;
}
