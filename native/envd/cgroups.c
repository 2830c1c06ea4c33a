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

/* A fork bomb must meet its limit before it exhausts memory, or it would never be stopped. */
enum { MEMORY_PER_TASK = 512 * 1024 };

/* Empty ones are used again: making one is slow, and a removed one lingers with its page cache. */
struct cgroup {
    struct cgroup *next;
    char name[24];
    int directory, limit_events;
    long oom_kills;
    bool acquired, killed;
};

static struct cgroup *cgroups;
static pthread_mutex_t cgroups_lock = PTHREAD_MUTEX_INITIALIZER;
static int parent = -1, watcher = -1;

long task_limit(void) {
    struct sysinfo system;
    sysinfo(&system);
    return system.totalram * system.mem_unit / MEMORY_PER_TASK;
}

int prepare_cgroups(void) {
    write_setting(AT_FDCWD, "/sys/fs/cgroup/cgroup.subtree_control", CONTROLLERS);
    mkdir("/sys/fs/cgroup/commands", 0755);
    parent = open("/sys/fs/cgroup/commands", O_DIRECTORY | O_CLOEXEC);
    write_setting(parent, "cgroup.subtree_control", CONTROLLERS);
    return watcher = must(epoll_create1(EPOLL_CLOEXEC), "watch cgroups");
}

static void stop_if_over_limit(struct cgroup *cgroup) {
    if (!cgroup->killed && read_counter(cgroup->directory, "pids.events", "max") > 0) {
        cgroup->killed = true;
        write_setting(cgroup->directory, "cgroup.kill", "1");
    }
}

void stop_fork_bombs(void) {
    struct epoll_event event;
    pthread_mutex_lock(&cgroups_lock);
    while (epoll_wait(watcher, &event, 1, 0) > 0)
        stop_if_over_limit(event.data.ptr);
    pthread_mutex_unlock(&cgroups_lock);
}

static void destroy(struct cgroup *cgroup) {
    epoll_ctl(watcher, EPOLL_CTL_DEL, cgroup->limit_events, NULL);
    release_fd(&cgroup->limit_events);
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
    snprintf(limit, sizeof limit, "%ld", task_limit());
    mkdirat(parent, cgroup->name, 0755);
    cgroup->directory = openat(parent, cgroup->name, O_DIRECTORY | O_CLOEXEC);
    cgroup->limit_events = openat(cgroup->directory, "pids.events", O_RDONLY | O_CLOEXEC);
    struct epoll_event event = {EPOLLPRI | EPOLLET, {cgroup}};
    if (write_setting(cgroup->directory, "pids.max", limit) < 0 ||
        epoll_ctl(watcher, EPOLL_CTL_ADD, cgroup->limit_events, &event) < 0) {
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
    stop_if_over_limit(cgroup);
    int causes = cgroup->killed ? CAUSE_PROCESSES : 0;
    if (read_counter(cgroup->directory, "memory.events", "oom_kill") > cgroup->oom_kills)
        causes |= CAUSE_MEMORY;
    cgroup->acquired = false;
    pthread_mutex_unlock(&cgroups_lock);
    return causes;
}
