#include "filters.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "scope.h"

enum {
    MOST_PROCESSES = 256,
    MOST_PIPES = 8,
    MOST_DESCRIPTORS = 64,
    /* How long in all to wait for filters that show no sign of getting anywhere. */
    PATIENCE_MS = 10 * 1000,
    LONGEST_INTERVAL_MS = 50,
    /* A forked shell has set up its streams once it has had this much of the CPU, and of time. */
    SETTLING_TICKS = 10,
    SETTLING_LOOKS = 8,
    NEARLY_FULL_PIPE = 60 * 1024,
    /* The kernel's flag of a process that has not called exec since it was forked. */
    FORKED_WITHOUT_EXEC = 0x40,
};

struct pipe_end {
    dev_t device;
    ino_t inode;
    int fd;
    bool writes, may_be_input;
};

struct process {
    pid_t pid;
    long ticks;
    bool is_runnable, is_forked_shell, is_filter;
    size_t end_count;
    struct pipe_end ends[MOST_PIPES];
};

/* What one look has found. `paths` are the pipes that lead to the command's output. */
struct survey {
    size_t process_count, path_count, filter_count;
    struct process processes[MOST_PROCESSES];
    struct pipe_end paths[MOST_PROCESSES];
    long ticks, unread;
    bool is_runnable, has_closed_input;
};

static bool is_same_pipe(const struct pipe_end *one, const struct pipe_end *other) {
    return one->device == other->device && one->inode == other->inode;
}

/* Reads the process's line of the kernel's. False if it has gone. */
static bool read_status(int directory, pid_t session, struct process *process, bool *is_job) {
    char text[1024] = "", state;
    unsigned long flags, user, kernel, ignored;
    pid_t group;
    scoped_fd int file = openat(directory, "stat", O_RDONLY | O_CLOEXEC);
    const char *rest = read(file, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    /* Fields 3, 5, 9, 14, 15 and 33 of proc_pid_stat(5). */
    if (!rest || sscanf(rest,
                        ") %c %*s %d %*s %*s %*s %lu %*s %*s %*s %*s %lu %lu %*s %*s %*s %*s %*s"
                        " %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu",
                        &state, &group, &flags, &user, &kernel, &ignored) != 6)
        return false;
    process->ticks = user + kernel;
    process->is_runnable = state == 'R' || state == 'D';
    process->is_forked_shell = flags & FORKED_WITHOUT_EXEC;
    /* A shell gives a job in the background a group of its own, or has it ignore these two. */
    unsigned long keyboard = 1UL << (SIGINT - 1) | 1UL << (SIGQUIT - 1);
    *is_job = group != session || (ignored & keyboard) == keyboard;
    return true;
}

static void add_end(struct process *process, int descriptors, const char *name, bool is_job) {
    struct stat target, link;
    char path[2];
    if (fstatat(descriptors, name, &target, 0) < 0 ||
        !(S_ISFIFO(target.st_mode) || S_ISSOCK(target.st_mode)) ||
        fstatat(descriptors, name, &link, AT_SYMLINK_NOFOLLOW) < 0 ||
        readlinkat(descriptors, name, path, 1) != 1)
        return;
    int fd = atoi(name);
    /* The link's mode says how the file was opened. */
    bool writes = S_ISFIFO(target.st_mode) && link.st_mode & S_IWUSR, is_named = *path == '/';
    /* The pipe into a job, as in `yes | server &`, is the job's own. One with a name is not. */
    bool may_be_input = !writes && (is_named || (fd == STDIN_FILENO && !is_job));
    if (writes || may_be_input)
        process->ends[process->end_count++] =
            (struct pipe_end){target.st_dev, target.st_ino, fd, writes, may_be_input};
}

static bool describe(int proc, const char *name, pid_t session, struct process *process) {
    bool is_job;
    *process = (struct process){.pid = atoi(name)};
    if (process->pid <= 1 || getsid(process->pid) != session)
        return false;
    scoped_fd int directory = openat(proc, name, O_DIRECTORY | O_CLOEXEC);
    scoped_fd int fd = openat(directory, "fd", O_DIRECTORY | O_CLOEXEC);
    DIR *listing = read_status(directory, session, process, &is_job) ? fdopendir(fd) : NULL;
    if (!listing)
        return false;
    int descriptors = steal_fd(&fd), left = MOST_DESCRIPTORS;
    for (struct dirent *entry;
         left-- > 0 && process->end_count < MOST_PIPES && (entry = readdir(listing));)
        add_end(process, descriptors, entry->d_name, is_job);
    closedir(listing);
    return process->end_count > 0;
}

static void list_session(struct survey *survey, pid_t session) {
    DIR *proc = opendir("/proc");
    for (struct dirent *entry;
         proc && survey->process_count < MOST_PROCESSES && (entry = readdir(proc));)
        if (describe(dirfd(proc), entry->d_name, session, &survey->processes[survey->process_count]))
            survey->process_count++;
    if (proc)
        closedir(proc);
}

static bool is_path(const struct survey *survey, const struct pipe_end *end) {
    for (size_t i = 0; i < survey->path_count; i++)
        if (is_same_pipe(&survey->paths[i], end))
            return true;
    return false;
}

static bool writes_to_path(const struct survey *survey, const struct process *process) {
    for (size_t i = 0; i < process->end_count; i++)
        if (process->ends[i].writes && is_path(survey, &process->ends[i]))
            return true;
    return false;
}

static bool is_closed(int fd) {
    struct pollfd wait = {fd, POLLRDHUP, 0};
    return poll(&wait, 1, 0) > 0;
}

/* Adds a filter's input to the paths, and notes what waits in it. Opening a pipe again would count
   as another reader, so this borrows the filter's own descriptor. */
static void add_input(struct survey *survey, pid_t pid, const struct pipe_end *end) {
    if (is_path(survey, end) || survey->path_count == COUNT(survey->paths))
        return;
    survey->paths[survey->path_count++] = *end;
    scoped_fd int process = syscall(SYS_pidfd_open, pid, 0);
    scoped_fd int input = syscall(SYS_pidfd_getfd, process, end->fd, 0);
    int unread;
    if (ioctl(input, FIONREAD, &unread) == 0) {
        survey->unread += unread;
        survey->has_closed_input |= is_closed(input);
    }
}

/* Works upstream from the command's output, until no further filter turns up. */
static void find_filters(struct survey *survey, ino_t own_input) {
    for (size_t known = SIZE_MAX; known != survey->filter_count;) {
        known = survey->filter_count;
        for (size_t i = 0; i < survey->process_count; i++) {
            struct process *process = &survey->processes[i];
            if (process->is_filter || !writes_to_path(survey, process))
                continue;
            for (size_t j = 0; j < process->end_count; j++) {
                if (process->ends[j].may_be_input && process->ends[j].inode != own_input) {
                    process->is_filter = true;
                    add_input(survey, process->pid, &process->ends[j]);
                }
            }
            if (process->is_filter) {
                survey->filter_count++;
                survey->ticks += process->ticks;
                survey->is_runnable |= process->is_runnable;
            }
        }
    }
}

/* A shell that has only just been forked does not show yet whether it is to be a filter. */
static bool has_unsettled_shell(const struct survey *survey, int looks) {
    for (size_t i = 0; i < survey->process_count; i++) {
        const struct process *process = &survey->processes[i];
        bool is_young = process->ticks < SETTLING_TICKS || looks < SETTLING_LOOKS;
        if (process->is_forked_shell && process->is_runnable && is_young && !process->is_filter &&
            writes_to_path(survey, process))
            return true;
    }
    return false;
}

int filter_interval_ms(const struct filter_watch *watch) {
    return LESSER(1 + watch->looks, LONGEST_INTERVAL_MS);
}

static enum filter_verdict be_patient(struct filter_watch *watch) {
    watch->waited_ms += filter_interval_ms(watch);
    return watch->waited_ms < PATIENCE_MS ? FILTERS_WORKING : FILTERS_ABANDONED;
}

static enum filter_verdict judge(struct filter_watch *watch, const struct survey *survey,
                                 bool has_output) {
    bool is_working =
        survey->is_runnable || survey->unread > 0 || survey->ticks != watch->ticks || has_output;
    /* Input that nobody takes or adds to is waiting for a filter that has yet to begin. */
    bool is_still = survey->unread > 0 && survey->unread == watch->unread &&
                    survey->unread < NEARLY_FULL_PIPE;
    watch->ticks = survey->ticks;
    watch->unread = survey->unread;
    watch->quiet_looks = is_working ? 0 : watch->quiet_looks + 1;
    /* A filter ends with its input, though it may first sleep. */
    if (survey->has_closed_input)
        return is_working ? FILTERS_WORKING : be_patient(watch);
    /* A job in the background keeps the input open, so the filter can only catch up. */
    if (watch->quiet_looks > 1)
        return FILTERS_ABANDONED;
    return is_still ? FILTERS_WORKING : be_patient(watch);
}

enum filter_verdict look_at_filters(struct filter_watch *watch, pid_t session, const int outputs[2],
                                    bool is_held_up) {
    scoped_memory struct survey *survey = NULL;
    bool has_output = false;
    for (int stream = 0; stream < 2; stream++) {
        struct stat status;
        int unread = 0;
        if (fstat(outputs[stream], &status) < 0 || is_closed(outputs[stream]))
            continue;
        if (!survey && !(survey = calloc(1, sizeof *survey)))
            return FILTERS_ABANDONED;
        survey->paths[survey->path_count++] =
            (struct pipe_end){.device = status.st_dev, .inode = status.st_ino};
        has_output |= ioctl(outputs[stream], FIONREAD, &unread) == 0 && unread > 0;
    }
    if (!survey)
        return NO_FILTERS;
    list_session(survey, session);
    find_filters(survey, watch->own_input);
    watch->looks++;
    if (has_unsettled_shell(survey, watch->looks))
        return be_patient(watch);
    watch->empty_looks = survey->filter_count > 0 ? 0 : watch->empty_looks + 1;
    if (survey->filter_count > 0)
        return is_held_up ? FILTERS_WORKING : judge(watch, survey, has_output);
    /* The list is not of one instant: a filter may have forked and ended while it was read. */
    return watch->empty_looks > 1 ? NO_FILTERS : FILTERS_WORKING;
}
