#include "supervisor.h"

#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { MOST_FOLLOWERS = 64, RETRY_US = 10 * 1000, TERMINAL_BUFFERS = 128 * 1024 };

void raise_received(struct command *command, uint64_t frames) {
    uint64_t known = command->received;
    while (known < frames && !atomic_compare_exchange_weak(&command->received, &known, frames))
        continue;
}

static void dismiss(struct follower *follower) {
    release_connection(follower->connection);
    free(follower);
}

static bool read_receipts(struct command *command, struct follower *follower) {
    for (;;) {
        ssize_t got = recv(follower->connection->fd, follower->receipt + follower->receipt_size,
                           sizeof follower->receipt - follower->receipt_size, MSG_DONTWAIT);
        if (got <= 0)
            return got < 0 && errno == EAGAIN;
        if ((follower->receipt_size += got) == sizeof follower->receipt) {
            uint64_t frames;
            memcpy(&frames, follower->receipt + FRAME_HEADER, sizeof frames);
            raise_received(command, LESSER(frames, follower->frame));
            follower->receipt_size = 0;
        }
    }
}

static bool send_frames(struct command *command, struct follower *follower) {
    while (follower->frame < command->backlog.next) {
        const struct frame *frame = frame_to_send(&command->backlog, follower->frame);
        ssize_t put = send(follower->connection->fd, frame->bytes + follower->sent,
                           frame->size - follower->sent, MSG_DONTWAIT);
        if (put < 0)
            return errno == EAGAIN;
        if ((follower->sent += put) == frame->size) {
            follower->frame++;
            follower->sent = 0;
        }
    }
    return true;
}

/* Runs a step for each follower, and dismisses those for which it fails. */
static void serve_followers(struct command *command,
                            bool (*step)(struct command *, struct follower *)) {
    for (struct follower **link = &command->followers, *follower; (follower = *link);) {
        if (step(command, follower)) {
            link = &follower->next;
        } else {
            read_receipts(command, follower); /* Its last ones may have come with the reset. */
            *link = follower->next;
            dismiss(follower);
        }
    }
}

/* Drops what has been received and sent to all. The exit status stays, for late comers. */
static void trim(struct command *command) {
    uint64_t needed = LESSER(command->received, command->backlog.next - (command->phase == ENDED));
    for (struct follower *follower = command->followers; follower; follower = follower->next)
        needed = LESSER(needed, follower->frame);
    drop_frames_before(&command->backlog, needed);
}

static void admit(struct command *command, struct follower *follower) {
    size_t count = 0;
    for (struct follower *other = command->followers; other; other = other->next)
        count++;
    struct backlog *backlog = &command->backlog;
    uint64_t first = LESSER(command->received, backlog->next - (command->phase == ENDED));
    uint64_t opening[] = {command->pid, first > backlog->first ? first : backlog->first};
    int fd = follower->connection->fd;
    if (count == MOST_FOLLOWERS) {
        send_error(fd, EMFILE, "a command can have at most %d connections", MOST_FOLLOWERS);
        return dismiss(follower);
    }
    if (send_frame(fd, FRAME_OK, opening, sizeof opening) < 0)
        return dismiss(follower);
    follower->frame = opening[1];
    follower->next = command->followers;
    command->followers = follower;
}

/* With followers, a full backlog holds the command up. Without, its oldest output goes. */
static bool make_room(struct command *command) {
    while (!command->followers && is_backlog_full(&command->backlog)) {
        if (command->backlog.first >= command->received)
            command->causes |= CAUSE_OUTPUT_DROPPED;
        drop_frames_before(&command->backlog, command->backlog.first + 1);
    }
    return !is_backlog_full(&command->backlog);
}

static void record(struct command *command, uint8_t kind, const void *data, size_t size) {
    while (append_output(&command->backlog, kind, data, size) < 0)
        usleep(RETRY_US);
}

/* What children write after the command's end is read and thrown away, sparing them SIGPIPE. */
static bool wants_output(struct command *command, int stream) {
    return command->outputs[stream] >= 0 &&
           (command->phase == ENDED ||
            ((command->phase != EMPTYING || command->owed[stream] > 0) && make_room(command)));
}

static void read_output(struct command *command, int stream) {
    char data[LARGEST_OUTPUT];
    size_t limit = sizeof data;
    if (command->phase == EMPTYING)
        limit = LESSER(limit, (size_t)command->owed[stream]);
    ssize_t got = read(command->outputs[stream], data, limit);
    if (got > 0 && command->phase != ENDED)
        record(command, command->has_terminal ? FRAME_TERMINAL : FRAME_STDOUT + stream, data, got);
    if (command->phase == EMPTYING)
        command->owed[stream] = got > 0 ? command->owed[stream] - got : 0;
    if (got == 0 || (got < 0 && errno != EAGAIN))
        release_fd(&command->outputs[stream]);
}

static void begin_emptying(struct command *command) {
    pthread_mutex_lock(&commands_lock);
    command->is_over = true;
    command->over_at = monotonic_milliseconds();
    pthread_mutex_unlock(&commands_lock);
    command->phase = EMPTYING;
    command->deadline = 0;
    command->causes |= release_cgroup(command->cgroup);
    for (int stream = 0; stream < 2; stream++)
        if (ioctl(command->outputs[stream], FIONREAD, &command->owed[stream]) < 0)
            command->owed[stream] = 0;
    /* A terminal does not count all that it holds, so it is read until it is empty. */
    if (command->has_terminal && command->outputs[0] >= 0)
        command->owed[0] = TERMINAL_BUFFERS;
}

static void end_if_filtered(struct command *command) {
    if (command->phase != FILTERING || monotonic_milliseconds() < command->next_look)
        return;
    enum filter_verdict verdict = NO_FILTERS;
    if (!command->has_terminal && !(command->causes & CAUSE_TIMEOUT))
        verdict = look_at_filters(&command->filters, command->pid, command->outputs,
                                  !make_room(command));
    command->next_look = monotonic_milliseconds() + filter_interval_ms(&command->filters);
    if (verdict == FILTERS_ABANDONED)
        command->causes |= CAUSE_FILTER_LEFT;
    if (verdict != FILTERS_WORKING)
        begin_emptying(command);
}

static void end_if_empty(struct command *command) {
    while (command->has_terminal && command->phase == EMPTYING && wants_output(command, 0))
        read_output(command, 0);
    if (command->phase != EMPTYING || command->owed[0] > 0 || command->owed[1] > 0)
        return;
    uint64_t end[] = {command->status, command->causes, limit_behind(command->causes)};
    record(command, FRAME_END, end, sizeof end);
    command->phase = ENDED;
}

/* Takes in what other threads have left. False when nothing remains to be done. */
static bool catch_up(struct command *command) {
    bool idle = command->phase == ENDED && !command->followers && command->outputs[0] < 0 &&
                command->outputs[1] < 0;
    pthread_mutex_lock(&commands_lock);
    struct follower *arrivals = command->arrivals;
    command->arrivals = NULL;
    bool exited = command->exited, stays = command->supervised = !idle || arrivals;
    pthread_mutex_unlock(&commands_lock);
    if (!stays)
        return false;
    if (exited && command->phase == RUNNING)
        command->phase = FILTERING;
    if (arrivals) /* A client that reconnects sent its last receipt before it came back. */
        serve_followers(command, read_receipts);
    for (struct follower *next; arrivals; arrivals = next) {
        next = arrivals->next;
        admit(command, arrivals);
    }
    return true;
}

/* Returns the milliseconds that are left, or -1. */
static int enforce_deadline(struct command *command) {
    if (!command->deadline)
        return -1;
    int64_t left = command->deadline - monotonic_milliseconds();
    if (left > 0)
        return LESSER(left, INT_MAX);
    command->deadline = 0;
    command->causes |= CAUSE_TIMEOUT;
    signal_session(command->pid, SIGKILL);
    if (command->phase == FILTERING)
        command->status = SIGKILL;
    return -1;
}

/* Returns how long poll may wait. */
static int time_to_wait(struct command *command) {
    int until_deadline = enforce_deadline(command);
    if (command->phase != FILTERING)
        return until_deadline;
    int64_t until_look = command->next_look - monotonic_milliseconds();
    return until_look > 0 ? until_look : 0;
}

static void wait_for_work(struct command *command) {
    struct pollfd waits[3 + MOST_FOLLOWERS];
    size_t count = 0;
    for (int stream = 0; stream < 2; stream++)
        waits[count++] = (struct pollfd){
            wants_output(command, stream) ? command->outputs[stream] : -1, POLLIN, 0};
    waits[count++] = (struct pollfd){command->wake, POLLIN, 0};
    for (struct follower *follower = command->followers; follower; follower = follower->next)
        waits[count++] = (struct pollfd){
            follower->connection->fd,
            POLLIN | (follower->frame < command->backlog.next ? POLLOUT : 0), 0};
    if (poll(waits, count, time_to_wait(command)) < 0)
        usleep(RETRY_US);
    for (int stream = 0; stream < 2; stream++)
        if (waits[stream].revents)
            read_output(command, stream);
    if (waits[2].revents)
        eventfd_read(command->wake, &(eventfd_t){0});
    while (count > 3)
        if (waits[--count].revents & ~POLLOUT)
            return serve_followers(command, read_receipts);
}

int supervise(struct command *command, struct connection *connection) {
    release_connection(connection);
    while (catch_up(command)) {
        end_if_filtered(command);
        end_if_empty(command);
        serve_followers(command, send_frames);
        trim(command);
        if (command->phase != ENDED || command->followers || command->outputs[0] >= 0 ||
            command->outputs[1] >= 0)
            wait_for_work(command);
    }
    return CONNECTION_TAKEN;
}
