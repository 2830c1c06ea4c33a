/* envd is the first process of every guest. It boots it, then serves the host's requests, each on
   a thread: unlike a helper process, a thread of PID 1 survives `kill -9 -1` and the OOM killer. */
#include <poll.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include "boot.h"
#include "disks.h"
#include "entries.h"
#include "files.h"
#include "greeting.h"
#include "kernel.h"
#include "modules.h"
#include "network.h"
#include "pack.h"
#include "ports.h"
#include "preload.h"
#include "setup.h"
#include "supervisor.h"
#include "unpack.h"
#include "usage.h"
#include "watchers.h"

enum { STACK_SIZE = 1024 * 1024, NICENESS = -10, RETRY_US = 10 * 1000 };

static int dispatch(struct connection *connection, struct message *request) {
    int fd = connection->fd;
    if (take_number(request) != PROTOCOL)
        return send_error(fd, EPROTONOSUPPORT, "this envd speaks protocol %d", PROTOCOL);
    switch (request->kind) {
    case GREET:
        return on_greet(connection, request);
    case SET_CLOCK:
        return on_set_clock(fd, request);
    case START:
        return on_start(connection, request);
    case ATTACH:
        return on_attach(connection, request);
    case LIST_COMMANDS:
        return on_list_commands(fd);
    case SEND_INPUT:
        return on_send_input(fd, request);
    case CLOSE_INPUT:
        return on_close_input(fd, request);
    case SEND_SIGNAL:
        return on_send_signal(fd, request);
    case STAT:
        return on_stat(fd, request);
    case LIST_DIRECTORY:
        return on_list_directory(fd, request);
    case MAKE_DIRECTORY:
        return on_make_directory(fd, request);
    case MOVE:
        return on_move(fd, request);
    case REMOVE:
        return on_remove(fd, request);
    case READ_FILE:
        return on_read_file(fd, request);
    case WRITE_FILE:
        return on_write_file(fd, request);
    case UNPACK:
        return on_unpack(fd, request);
    case FLUSH:
        return on_flush(fd, request);
    case GROW:
        return on_grow(fd, request);
    case MOUNT:
        return on_mount(fd, request);
    case DIAL:
        return on_dial(fd, request);
    case WATCH:
        return on_watch(connection, request);
    case FETCH_EVENTS:
        return on_fetch_events(fd, request);
    case RESIZE:
        return on_resize(fd, request);
    case MEASURE:
        return on_measure(fd);
    case MOUNT_REMOTE:
        return on_mount_remote(fd, request);
    case RECLAIM:
        return on_reclaim(fd, request);
    case LIMIT_DISK:
        return on_limit_disk(fd, request);
    case BIND:
        return on_bind(fd, request);
    case UNBIND:
        return on_unbind(fd, request);
    case RECORD_OPENS:
        return on_record_opens(fd);
    case PRELOAD:
        return on_preload(fd, request);
    case PACK:
        return on_pack(fd, request);
    case SET_UP:
        return on_set_up(fd, request);
    default:
        return send_error(fd, ENOSYS, "this sandbox's envd is too old for request %d",
                          request->kind);
    }
}

static void *serve(void *argument) {
    struct connection *connection = argument;
    scoped_message request = {0};
    if (receive_message(connection->fd, &request, LARGEST_FRAME) < 0 ||
        dispatch(connection, &request) != CONNECTION_TAKEN)
        release_connection(connection);
    return NULL;
}

static void accept_connection(int listener, const pthread_attr_t *attributes) {
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0) {
        if (errno != EAGAIN)
            usleep(RETRY_US);
        return;
    }
    pthread_t thread;
    struct connection *connection = add_connection(fd);
    if (connection && pthread_create(&thread, attributes, serve, connection) == 0)
        return;
    send_error(fd, ENOMEM, "the guest is out of memory or threads");
    if (connection)
        release_connection(connection);
    else
        close(fd);
}

static int watch_children(void) {
    sigset_t signals;
    sigfillset(&signals);
    must(sigprocmask(SIG_BLOCK, &signals, NULL), "block signals");
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    return must(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "watch for children");
}

int main(int argc, char **argv) {
    if (getpid() != 1) /* The kernel runs "modprobe -q -- NAME". */
        return argc < 2 || load_requested_module(argv[argc - 1]) < 0;

    int children = watch_children();
    boot();
    int limits = prepare_cgroups();
    configure_workload_network();
    int listener = listen_on_control_link();
    hand_over_to_init();
    setpriority(PRIO_PROCESS, 0, NICENESS);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (;;) {
        struct pollfd waits[] = {{children, POLLIN, 0}, {limits, POLLIN, 0}, {listener, POLLIN, 0}};
        struct signalfd_siginfo ignored;
        poll(waits, COUNT(waits), -1);
        if (waits[0].revents && read(children, &ignored, sizeof ignored) > 0)
            reap_children();
        if (waits[1].revents)
            stop_fork_bombs();
        if (waits[2].revents)
            accept_connection(listener, &attributes);
    }
}
