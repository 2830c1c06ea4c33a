#include "spawn.h"

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "kernel.h"
#include "setup.h"

enum { NOT_EXECUTABLE = 126, NOT_FOUND = 127, KILL_PASSES = 50 };

/* A NULL-terminated list that points into the request, with `spare` free places at its end. */
static const char **take_list(struct message *request, size_t spare) {
    size_t count = take_count(request);
    const char **list = calloc(count + spare + 1, sizeof *list);
    for (size_t i = 0; list && i < count; i++)
        list[i] = take_text(request);
    return list;
}

static void add_default(struct launch *launch, int slot, const char *prefix, const char *value) {
    const char **variable = launch->environment;
    for (; *variable; variable++)
        if (strncmp(*variable, prefix, strlen(prefix)) == 0)
            return;
    snprintf(launch->defaults[slot], sizeof launch->defaults[slot], "%s%s", prefix, value);
    *variable = launch->defaults[slot];
}

static bool is_directory(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

int take_launch(int fd, struct message *request, struct launch *launch) {
    struct account *account = &launch->account;
    if (take_account(fd, request, account) < 0 ||
        take_path(fd, request, account, launch->directory) < 0)
        return -1;
    bool directory_was_named = take_number(request);
    if (!is_directory(launch->directory)) {
        if (directory_was_named)
            return send_error(fd, EINVAL, "cwd '%s' does not exist", launch->directory);
        strcpy(launch->directory, "/"); /* Service accounts often have no home. */
    }
    launch->arguments = take_list(request, 0);
    launch->environment = take_list(request, COUNT(launch->defaults));
    if (!launch->arguments || !launch->environment)
        return send_error(fd, ENOMEM, "the guest is out of memory");
    if (request->bad || !launch->arguments[0])
        return send_error(fd, EINVAL, "arguments and variables cannot hold a NUL");
    add_default(launch, 0, "HOME=", account->home);
    add_default(launch, 1, "USER=", account->name);
    add_default(launch, 2, "LOGNAME=", account->name);
    char hostname[HOST_NAME_MAX + 1] = "";
    gethostname(hostname, sizeof hostname);
    add_default(launch, 3, "HOSTNAME=", hostname);
    launch->group_count = MOST_GROUPS;
    if (account->has_named_group ||
        getgrouplist(account->name, account->gid, launch->groups, &launch->group_count) < 0) {
        launch->groups[0] = account->gid;
        launch->group_count = 1;
    }
    return 0;
}

/* Returns 0 if the file in this directory can be executed, or else the reason why not. */
static int check_file(const struct launch *launch, const char *directory, size_t length) {
    char path[3 * PATH_MAX];
    const char *name = launch->arguments[0];
    bool is_absolute = (length ? *directory : *name) == '/';
    snprintf(path, sizeof path, "%s/%.*s/%s", is_absolute ? "" : launch->directory, (int)length,
             directory, name);
    struct stat status;
    if (stat(path, &status) < 0)
        return ENOENT;
    return S_ISREG(status.st_mode) && status.st_mode & 0111 ? 0 : EACCES;
}

int require_program(int fd, const struct launch *launch) {
    const char *name = launch->arguments[0], *places = "";
    for (const char **variable = launch->environment; *variable; variable++)
        if (strncmp(*variable, "PATH=", 5) == 0)
            places = *variable + 5;
    if (strchr(name, '/')) {
        int error = check_file(launch, "", 0);
        return error ? send_error(fd, error, "cannot execute '%s': %s", name, strerror(error)) : 0;
    }
    for (const char *end; *places; places = end + !!*end)
        if (check_file(launch, places, (end = strchrnul(places, ':')) - places) == 0)
            return 0;
    return send_error(fd, ENOENT, "no directory in PATH has '%s'", name);
}

void release_launch(struct launch *launch) {
    release_memory(&launch->arguments);
    release_memory(&launch->environment);
    for (size_t i = 0; i < COUNT(launch->streams); i++)
        release_fd(&launch->streams[i]);
}

static _Noreturn void give_up(const char *subject, int status) {
    char *cause = strerror(errno);
    struct iovec parts[] = {
        {(char *)subject, strlen(subject)}, {": ", 2}, {cause, strlen(cause)}, {"\n", 1}};
    writev(STDERR_FILENO, parts, COUNT(parts));
    _exit(status);
}

/* The C library does not know of this process, and its wrappers for changing user would wait for
   threads that are not here. */
static _Noreturn void become(const struct launch *launch) {
    const struct account *account = &launch->account;
    sigset_t none;
    sigemptyset(&none);
    setsid();
    setpriority(PRIO_PROCESS, 0, 0);
    for (int stream = 0; stream < 3; stream++)
        dup2(launch->streams[stream], stream);
    if (launch->has_terminal)
        ioctl(STDIN_FILENO, TIOCSCTTY, 0);
    if (getppid() != 1) /* Then envd has had to shield itself. */
        write_setting(AT_FDCWD, "/proc/self/oom_score_adj", "0");
    if (confine() < 0)
        give_up("cannot set the container's limits", NOT_EXECUTABLE);
    if (syscall(SYS_setgroups, launch->group_count, launch->groups) < 0 ||
        syscall(SYS_setgid, account->gid) < 0 || syscall(SYS_setuid, account->uid) < 0)
        give_up(account->name, NOT_EXECUTABLE);
    if (chdir(launch->directory) < 0)
        give_up(launch->directory, NOT_EXECUTABLE);
    sigprocmask(SIG_SETMASK, &none, NULL);
    environ = (char **)launch->environment;
    execvp(launch->arguments[0], (char *const *)launch->arguments);
    /* The SDKs ask for this path whatever the image has. */
    if (errno == ENOENT && strcmp(launch->arguments[0], "/bin/bash") == 0) {
        const char *shells[] = {"bash", "/bin/sh", "sh"};
        for (size_t i = 0; i < COUNT(shells); i++)
            execvp(launch->arguments[0] = shells[i], (char *const *)launch->arguments);
        give_up("the image has no shell", NOT_FOUND);
    }
    give_up(launch->arguments[0], errno == ENOENT ? NOT_FOUND : NOT_EXECUTABLE);
}

pid_t spawn(const struct launch *launch, const struct cgroup *cgroup) {
    struct clone_args arguments = {.exit_signal = SIGCHLD};
    if (cgroup) {
        arguments.flags = CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup_fd(cgroup);
    }
    pid_t pid = syscall(SYS_clone3, &arguments, sizeof arguments);
    if (pid == 0)
        become(launch);
    return pid < 0 && cgroup ? spawn(launch, NULL) : pid;
}

/* Returns how many members the session had outside its leader's process group. */
static int signal_other_groups(pid_t leader, int signal) {
    DIR *processes = opendir("/proc");
    int found = 0;
    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 1 && getsid(pid) == leader && getpgid(pid) != leader && kill(pid, signal) == 0)
            found++;
    }
    if (processes)
        closedir(processes);
    return found;
}

void signal_session(pid_t leader, int signal) {
    /* The group does not exist until the child has called setsid. */
    if (kill(-leader, signal) < 0) {
        kill(leader, signal);
        kill(-leader, signal);
    }
    /* A process that is being killed may fork once more. */
    for (int pass = 0; pass < KILL_PASSES; pass++) {
        if (signal_other_groups(leader, signal) == 0 || signal != SIGKILL)
            return;
        usleep(1000);
    }
}
