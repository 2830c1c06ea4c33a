#include "ports.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

enum { BUFFER_SIZE = 256 * 1024, CONNECT_SECONDS = 10 };

/* One direction. */
struct flow {
    int from, to;
    size_t size, sent;
    bool has_ended;
    char data[BUFFER_SIZE];
};

static int connect_to(const void *address, socklen_t size) {
    scoped_fd int fd = socket(*(const sa_family_t *)address, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct timeval patience = {CONNECT_SECONDS, 0};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return connect(fd, address, size) < 0 ? -1 : steal_fd(&fd);
}

static int advance(struct flow *flow) {
    if (flow->sent == flow->size && !flow->has_ended) {
        ssize_t got = recv(flow->from, flow->data, sizeof flow->data, MSG_DONTWAIT);
        if (got < 0)
            return errno == EAGAIN ? 0 : -1;
        flow->size = got;
        flow->sent = 0;
        if ((flow->has_ended = got == 0))
            shutdown(flow->to, SHUT_WR);
    }
    if (flow->sent == flow->size)
        return 0;
    ssize_t put = send(flow->to, flow->data + flow->sent, flow->size - flow->sent, MSG_DONTWAIT);
    flow->sent += put > 0 ? put : 0;
    return put < 0 && errno != EAGAIN ? -1 : 0;
}

static int relay(struct flow flows[2]) {
    while (!flows[0].has_ended || !flows[1].has_ended) {
        struct pollfd waits[2];
        for (int i = 0; i < 2; i++)
            waits[i] = flows[i].sent < flows[i].size
                           ? (struct pollfd){flows[i].to, POLLOUT, 0}
                           : (struct pollfd){flows[i].has_ended ? -1 : flows[i].from, POLLIN, 0};
        poll(waits, COUNT(waits), -1);
        for (int i = 0; i < 2; i++)
            if (waits[i].revents && advance(&flows[i]) < 0)
                return -1;
    }
    return 0;
}

int on_dial(int fd, struct message *request) {
    uint16_t port = htons(take_number(request));
    struct sockaddr_in four = {AF_INET, port, {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr_in6 six = {AF_INET6, port, 0, IN6ADDR_LOOPBACK_INIT, 0};
    scoped_fd int local = connect_to(&four, sizeof four);
    if (local < 0 && (local = connect_to(&six, sizeof six)) < 0)
        return send_error(fd, ECONNREFUSED, "nothing listens on port %d", ntohs(port));
    scoped_memory struct flow *flows = calloc(2, sizeof *flows);
    if (!flows)
        return send_error(fd, ENOMEM, "the guest is out of memory");
    flows[0].from = flows[1].to = fd;
    flows[0].to = flows[1].from = local;
    if (send_ok(fd) == 0 && relay(flows) == 0)
        return 0;
    /* A reset is passed on, so that a broken stream does not look complete. */
    for (int i = 0; i < 2; i++)
        setsockopt(flows[i].to, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    return -1;
}
