#include "commands.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "supervisor.h"

/* How long, and how many, ended commands are kept for a client that reconnects. */
enum {
    KEEP_RECEIVED_MS = 30 * 1000,
    KEEP_RECEIVED = 32,
    KEEP_UNRECEIVED = 256,
    KEEP_UNRECEIVED_BYTES = 32 * 1024 * 1024,
};

pthread_mutex_t commands_lock = PTHREAD_MUTEX_INITIALIZER;
static struct command *commands;

static void unlock(pthread_mutex_t **lock) {
    pthread_mutex_unlock(*lock);
}

#define LOCK_COMMANDS()                                                                            \
    scoped(unlock) pthread_mutex_t *held = &commands_lock;                                         \
    pthread_mutex_lock(held)

int64_t monotonic_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

struct selector {
    pid_t pid;
    const char *tag;
};

static struct selector take_selector(struct message *request) {
    uint64_t pid = take_number(request);
    return (struct selector){pid > INT_MAX ? -1 : (pid_t)pid, take_text(request)};
}

static struct command *find(struct selector selector, bool running_only) {
    for (struct command *command = commands; command; command = command->older)
        if ((*selector.tag ? strcmp(command->tag, selector.tag) == 0
                           : command->pid == selector.pid) &&
            !(running_only && command->is_over))
            return command;
    return NULL;
}

static int send_not_found(int fd, struct selector selector) {
    if (*selector.tag)
        return send_error(fd, ESRCH, "process with tag '%s' not found", selector.tag);
    return send_error(fd, ESRCH, "process with pid %d not found", selector.pid);
}

static void destroy(struct command *command) {
    drop_frames_before(&command->backlog, command->backlog.next);
    release_fd(&command->wake);
    release_fd(&command->input);
    release_fd(&command->outputs[0]);
    release_fd(&command->outputs[1]);
    release_memory(&command->tag);
    release_memory(&command->label);
    release_memory(&command);
}

static void forget_old_commands(void) {
    size_t received = 0, unreceived = 0, bytes = 0;
    int64_t now = monotonic_milliseconds();
    for (struct command **link = &commands, *command; (command = *link);) {
        bool keep = true;
        if (!command->supervised && command->received >= command->backlog.next)
            keep = ++received <= KEEP_RECEIVED && now - command->over_at < KEEP_RECEIVED_MS;
        else if (!command->supervised)
            keep = ++unreceived <= KEEP_UNRECEIVED &&
                   (bytes += command->backlog.bytes) <= KEEP_UNRECEIVED_BYTES;
        if (keep) {
            link = &command->older;
        } else {
            *link = command->older;
            destroy(command);
        }
    }
}

void reap_children(void) {
    LOCK_COMMANDS();
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        struct command *command = find((struct selector){pid, ""}, true);
        if (!command || command->exited)
            continue;
        command->exited = true;
        command->status = status;
        release_fd(&command->input);
        eventfd_write(command->wake, 1);
    }
}

void note_received(pid_t pid, uint64_t frames) {
    LOCK_COMMANDS();
    struct command *command = find((struct selector){pid, ""}, false);
    if (command)
        raise_received(command, frames);
}

/* The pipe belongs to the user, who could not open /dev/stdout otherwise. */
static int open_pipe(struct launch *launch, int stream, int *ours) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    launch->streams[stream] = ends[stream != STDIN_FILENO];
    *ours = ends[stream == STDIN_FILENO];
    fchown(*ours, launch->account.uid, launch->account.gid);
    return fcntl(*ours, F_SETFL, O_NONBLOCK);
}

static int open_streams(struct command *command, struct launch *launch, bool with_input) {
    if (open_pipe(launch, STDOUT_FILENO, &command->outputs[0]) < 0 ||
        open_pipe(launch, STDERR_FILENO, &command->outputs[1]) < 0)
        return -1;
    if (!with_input && (launch->streams[0] = open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0)
        return 0;
    int result = open_pipe(launch, STDIN_FILENO, &command->input);
    struct stat input;
    if (fstat(command->input, &input) == 0)
        command->filters.own_input = input.st_ino;
    if (!with_input) /* The workload removed /dev/null; a closed pipe reads the same. */
        release_fd(&command->input);
    return result;
}

static struct winsize take_size(struct message *request) {
    unsigned short columns = take_number(request), rows = take_number(request);
    return (struct winsize){.ws_col = columns, .ws_row = rows};
}

static int open_terminal(struct command *command, struct launch *launch, struct winsize size) {
    int *streams = launch->streams;
    int ours = command->outputs[0] = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    if (ours < 0 || unlockpt(ours) < 0 || ioctl(ours, TIOCSWINSZ, &size) < 0 ||
        (command->input = fcntl(ours, F_DUPFD_CLOEXEC, 0)) < 0)
        return -1;
    for (int stream = 0; stream < 3; stream++)
        if ((streams[stream] = ioctl(ours, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC)) < 0)
            return -1;
    command->has_terminal = launch->has_terminal = true;
    return fchown(streams[0], launch->account.uid, -1);
}

static int add_arrival(struct command *command, struct connection *connection) {
    struct follower *follower = malloc(sizeof *follower);
    if (!follower)
        return -1;
    hold_connection(connection);
    *follower = (struct follower){.next = command->arrivals, .connection = connection};
    command->arrivals = follower;
    return 0;
}

/* Under the lock from the fork on, so that the reaper cannot miss a quick exit. */
static int launch_command(struct command *command, const struct launch *launch,
                          struct connection *connection) {
    command->cgroup = acquire_cgroup();
    LOCK_COMMANDS();
    forget_old_commands();
    if ((command->pid = spawn(launch, command->cgroup)) < 0) {
        int cause = errno;
        release_cgroup(command->cgroup);
        errno = cause;
        return -1;
    }
    add_arrival(command, connection);
    command->supervised = true;
    command->older = commands;
    commands = command;
    return 0;
}

static struct command *start(struct connection *connection, struct message *request) {
    const char *tag = take_text(request), *label = take_text(request);
    bool with_input = take_number(request);
    uint64_t timeout = take_number(request);
    scoped(release_launch) struct launch launch = {.streams = {-1, -1, -1}};
    if (take_launch(connection->fd, request, &launch) < 0)
        return NULL;
    bool with_terminal = take_number(request);
    struct winsize size = with_terminal ? take_size(request) : (struct winsize){0};
    if (take_number(request) && require_program(connection->fd, &launch) < 0)
        return NULL;
    struct command *command = calloc(1, sizeof *command);
    if (command) {
        command->input = command->outputs[0] = command->outputs[1] = -1;
        command->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        command->deadline = timeout ? monotonic_milliseconds() + timeout : 0;
        if (command->wake >= 0 && (command->tag = strdup(tag)) &&
            (command->label = strdup(label)) &&
            (with_terminal ? open_terminal(command, &launch, size)
                           : open_streams(command, &launch, with_input)) == 0 &&
            launch_command(command, &launch, connection) == 0)
            return command;
        destroy(command);
    }
    send_error(connection->fd, errno, "cannot start the command: %s", strerror(errno));
    return NULL;
}

int on_start(struct connection *connection, struct message *request) {
    struct command *command = start(connection, request);
    return command ? supervise(command, connection) : -1;
}

int on_attach(struct connection *connection, struct message *request) {
    struct selector selector = take_selector(request);
    struct command *command;
    {
        LOCK_COMMANDS();
        forget_old_commands();
        if (!(command = find(selector, false)))
            return send_not_found(connection->fd, selector);
        if (add_arrival(command, connection) < 0)
            return send_error(connection->fd, ENOMEM, "the guest is out of memory");
        if (command->supervised)
            return eventfd_write(command->wake, 1);
        command->supervised = true;
    }
    return supervise(command, connection);
}

int on_list_commands(int fd) {
    scoped_payload list = {0};
    {
        LOCK_COMMANDS();
        for (struct command *command = commands; command; command = command->older) {
            if (!command->is_over) {
                put_number(&list, command->pid);
                put_text(&list, command->label);
            }
        }
    }
    return send_payload(fd, FRAME_OK, &list);
}

/* Waits for a full pipe only as long as the host waits for the answer. */
static int feed(int input, const char *data, size_t size, int requester) {
    for (size_t done = 0; done < size;) {
        struct pollfd waits[] = {{input, POLLOUT, 0}, {requester, POLLRDHUP, 0}};
        ssize_t put = write(input, data + done, size - done);
        if (put >= 0)
            done += put;
        else if (errno != EAGAIN || poll(waits, COUNT(waits), -1) < 0 || waits[1].revents)
            return -1;
    }
    return 0;
}

int on_send_input(int fd, struct message *request) {
    struct selector selector = take_selector(request);
    size_t size;
    const char *data = take_bytes(request, &size);
    bool is_for_terminal = take_number(request);
    scoped_fd int input = -1;
    {
        LOCK_COMMANDS();
        struct command *command = find(selector, true);
        if (!command)
            return send_not_found(fd, selector);
        if (command->has_terminal != is_for_terminal)
            return send_error(fd, EPIPE, "the command has %s terminal", is_for_terminal ? "no" : "a");
        input = fcntl(command->input, F_DUPFD_CLOEXEC, 0);
    }
    if (input < 0)
        return send_error(fd, EPIPE, "stdin is closed, or the command was started without it");
    if (feed(input, data, size, fd) < 0)
        return send_error(fd, EPIPE, "cannot write to stdin: %s", strerror(errno));
    return send_ok(fd);
}

int on_close_input(int fd, struct message *request) {
    struct selector selector = take_selector(request);
    LOCK_COMMANDS();
    struct command *command = find(selector, true);
    if (!command)
        return send_not_found(fd, selector);
    if (command->has_terminal)
        return send_error(fd, EPIPE, "a terminal's input cannot be closed; send it Ctrl-D");
    release_fd(&command->input);
    return send_ok(fd);
}

int on_resize(int fd, struct message *request) {
    struct selector selector = take_selector(request);
    struct winsize size = take_size(request);
    LOCK_COMMANDS();
    struct command *command = find(selector, true);
    if (!command)
        return send_not_found(fd, selector);
    if (ioctl(command->input, TIOCSWINSZ, &size) < 0)
        return send_error(fd, EINVAL, "the command has no terminal");
    return send_ok(fd);
}

int on_send_signal(int fd, struct message *request) {
    struct selector selector = take_selector(request);
    int signal = take_number(request);
    pid_t leader;
    {
        LOCK_COMMANDS();
        struct command *command = find(selector, true);
        if (!command)
            return send_not_found(fd, selector);
        leader = command->pid;
        /* Its shell's success would hide that its output was not waited for. */
        if (command->exited && (signal == SIGKILL || signal == SIGTERM))
            command->status = signal;
    }
    if (take_number(request))
        kill(leader, signal);
    else
        signal_session(leader, signal);
    return send_ok(fd);
}
