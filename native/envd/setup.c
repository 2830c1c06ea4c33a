#include "setup.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "files.h"

/* What every later command gets. envd itself keeps all its powers. */
static struct {
    struct rlimit limits[RLIM_NLIMITS];
    bool has_limit[RLIM_NLIMITS];
    uint64_t dropped_capabilities;
    bool has_no_new_privileges;
} confinement;

int confine(void) {
    for (int resource = 0; resource < RLIM_NLIMITS; resource++)
        if (confinement.has_limit[resource] &&
            syscall(SYS_prlimit64, 0, resource, &confinement.limits[resource], NULL) < 0)
            return -1;
    for (int capability = 0; capability < 64; capability++)
        if (confinement.dropped_capabilities >> capability & 1 &&
            prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) < 0 && errno != EINVAL)
            return -1;
    return confinement.has_no_new_privileges ? prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) : 0;
}

static int make_directories(const char *path) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s/", path);
    return make_parents(copy, &(struct account){0});
}

static int write_file(const char *path, const char *text) {
    scoped_fd int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    return file < 0 ? -1 : write_all(file, text, strlen(text));
}

static int refuse(int fd, const char *action, const char *path) {
    return send_error(fd, EINVAL, "cannot %s '%s': %s", action, path, strerror(errno));
}

int on_set_up(int fd, struct message *request) {
    if (take_number(request))
        kill(-1, SIGKILL);
    for (size_t count = take_count(request); count > 0; count--) {
        const char *path = take_text(request);
        if (make_directories(path) < 0)
            return refuse(fd, "make the directory", path);
    }
    for (size_t count = take_count(request); count > 0; count--) {
        const char *path = take_text(request), *text = take_text(request);
        if (write_file(path, text) < 0)
            return refuse(fd, "write", path);
    }
    for (size_t count = take_count(request); count > 0; count--) {
        const char *source = take_text(request), *target = take_text(request);
        const char *type = take_text(request), *options = take_text(request);
        if (make_directories(target) < 0 ||
            mount(source, target, type, take_number(request), options) < 0)
            return refuse(fd, "mount", target);
    }
    for (size_t count = take_count(request); count > 0; count--) {
        uint64_t resource = take_number(request), soft = take_number(request);
        if (resource >= RLIM_NLIMITS)
            return send_error(fd, EINVAL, "there is no such limit");
        confinement.limits[resource] = (struct rlimit){soft, take_number(request)};
        confinement.has_limit[resource] = true;
    }
    confinement.dropped_capabilities |= take_number(request);
    confinement.has_no_new_privileges |= take_number(request);
    return send_ok(fd);
}
