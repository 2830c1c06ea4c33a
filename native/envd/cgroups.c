#include "cgroups.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include "kernel.h"
#include "protocol.h"

#define CONTROLLERS "+memory +pids"

/* Past the limit on tasks, a new thread or process is only refused. But a fork bomb would never
   end by itself, so a command that runs out of tasks or memory with very many processes is killed. */
enum { MEMORY_PER_TASK = 128 * 1024, MEMORY_PER_PROCESS = 2 * 1024 * 1024 };

static const char *const event_files[] = {"pids.events", "memory.events"};

/* Empty ones are used again: making one is slow, and a removed one lingers with its page cache. */
struct cgroup {
    struct cgroup *next;
    char name[24];
    int directory, events[COUNT(event_files)];
    /* The counts when it was acquired. */
    long oom_kills, refusals;
    bool acquired, killed;
};

static struct cgroup *cgroups;
static pthread_mutex_t cgroups_lock = PTHREAD_MUTEX_INITIALIZER;
static int parent = -1, watcher = -1;

static long memory_divided_by(long bytes) {
    struct sysinfo system;
    sysinfo(&system);
    return system.totalram * system.mem_unit / bytes;
}

long limit_behind(int causes) {
    return memory_divided_by(causes & CAUSE_FORK_BOMB ? MEMORY_PER_PROCESS : MEMORY_PER_TASK);
}

int prepare_cgroups(void) {
    write_setting(AT_FDCWD, "/sys/fs/cgroup/cgroup.subtree_control", CONTROLLERS);
    mkdir("/sys/fs/cgroup/commands", 0755);
    parent = open("/sys/fs/cgroup/commands", O_DIRECTORY | O_CLOEXEC);
    write_setting(parent, "cgroup.subtree_control", CONTROLLERS);
    return watcher = must(epoll_create1(EPOLL_CLOEXEC), "watch cgroups");
}

static long count_processes(const struct cgroup *cgroup) {
    char text[4096];
    long lines = 0;
    scoped_fd int file = openat(cgroup->directory, "cgroup.procs", O_RDONLY | O_CLOEXEC);
    for (ssize_t got; (got = read(file, text, sizeof text)) > 0;)
        while (got-- > 0)
            lines += text[got] == '\n';
    return lines;
}

/* Returns the CAUSE_ flags for what it has run out of since it was acquired. */
static int shortages(const struct cgroup *cgroup) {
    int causes = 0;
    if (read_counter(cgroup->directory, "pids.events", "max") > cgroup->refusals)
        causes |= CAUSE_PROCESSES;
    if (read_counter(cgroup->directory, "memory.events", "oom_kill") > cgroup->oom_kills)
        causes |= CAUSE_MEMORY;
    return causes;
}

static void stop_if_bomb(struct cgroup *cgroup) {
    if (!cgroup->killed && shortages(cgroup) &&
        count_processes(cgroup) > limit_behind(CAUSE_FORK_BOMB)) {
        cgroup->killed = true;
        write_setting(cgroup->directory, "cgroup.kill", "1");
    }
}

void stop_fork_bombs(void) {
    struct epoll_event event;
    pthread_mutex_lock(&cgroups_lock);
    while (epoll_wait(watcher, &event, 1, 0) > 0)
        stop_if_bomb(event.data.ptr);
    pthread_mutex_unlock(&cgroups_lock);
}

static void destroy(struct cgroup *cgroup) {
    for (size_t i = 0; i < COUNT(event_files); i++) {
        epoll_ctl(watcher, EPOLL_CTL_DEL, cgroup->events[i], NULL);
        release_fd(&cgroup->events[i]);
    }
    release_fd(&cgroup->directory);
    unlinkat(parent, cgroup->name, AT_REMOVEDIR);
    free(cgroup);
}

static struct cgroup *create(void) {
    static unsigned long serial;
    char limit[24];
    struct cgroup *cgroup = calloc(1, sizeof *cgroup);
    if (!cgroup)
        return NULL;
    snprintf(cgroup->name, sizeof cgroup->name, "%lu", ++serial);
    snprintf(limit, sizeof limit, "%ld", limit_behind(CAUSE_PROCESSES));
    mkdirat(parent, cgroup->name, 0755);
    cgroup->directory = openat(parent, cgroup->name, O_DIRECTORY | O_CLOEXEC);
    struct epoll_event event = {EPOLLPRI | EPOLLET, {cgroup}};
    bool failed = write_setting(cgroup->directory, "pids.max", limit) < 0;
    for (size_t i = 0; i < COUNT(event_files); i++) {
        cgroup->events[i] = openat(cgroup->directory, event_files[i], O_RDONLY | O_CLOEXEC);
        failed |= epoll_ctl(watcher, EPOLL_CTL_ADD, cgroup->events[i], &event) < 0;
    }
    if (failed) {
        destroy(cgroup);
        return NULL;
    }
    cgroup->next = cgroups;
    return cgroups = cgroup;
}

static struct cgroup *find_empty(void) {
    for (struct cgroup **link = &cgroups, *cgroup; (cgroup = *link);) {
        long populated =
            cgroup->acquired ? 1 : read_counter(cgroup->directory, "cgroup.events", "populated");
        if (populated > 0) {
            link = &cgroup->next;
        } else if (populated < 0 || cgroup->killed) {
            *link = cgroup->next;
            destroy(cgroup);
        } else {
            return cgroup;
        }
    }
    return NULL;
}

struct cgroup *acquire_cgroup(void) {
    pthread_mutex_lock(&cgroups_lock);
    struct cgroup *cgroup = find_empty();
    if (cgroup || (cgroup = create())) {
        cgroup->acquired = true;
        cgroup->oom_kills = read_counter(cgroup->directory, "memory.events", "oom_kill");
        cgroup->refusals = read_counter(cgroup->directory, "pids.events", "max");
    }
    pthread_mutex_unlock(&cgroups_lock);
    return cgroup;
}

int cgroup_fd(const struct cgroup *cgroup) {
    return cgroup->directory;
}

int release_cgroup(struct cgroup *cgroup) {
    if (!cgroup)
        return 0;
    pthread_mutex_lock(&cgroups_lock);
    int causes = shortages(cgroup);
    if (causes)
        stop_if_bomb(cgroup);
    if (cgroup->killed)
        causes = CAUSE_FORK_BOMB;
    cgroup->acquired = false;
    pthread_mutex_unlock(&cgroups_lock);
    return causes;
}
