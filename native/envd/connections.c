#include "connections.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>

#include "scope.h"

static struct connection *connections;
static pthread_mutex_t connections_lock = PTHREAD_MUTEX_INITIALIZER;

struct connection *add_connection(int fd) {
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    pthread_mutex_lock(&connections_lock);
    *connection = (struct connection){connections, fd, 1};
    connections = connection;
    pthread_mutex_unlock(&connections_lock);
    return connection;
}

void hold_connection(struct connection *connection) {
    pthread_mutex_lock(&connections_lock);
    connection->holders++;
    pthread_mutex_unlock(&connections_lock);
}

void release_connection(struct connection *connection) {
    pthread_mutex_lock(&connections_lock);
    if (--connection->holders == 0) {
        struct connection **link = &connections;
        while (*link != connection)
            link = &(*link)->older;
        *link = connection->older;
        close(connection->fd);
        free(connection);
    }
    pthread_mutex_unlock(&connections_lock);
}

void drop_older_connections(struct connection *newest) {
    pthread_mutex_lock(&connections_lock);
    /* Connecting to AF_UNSPEC aborts a TCP connection, and wakes whoever waits on it. */
    for (struct connection *stale = newest->older; stale; stale = stale->older)
        connect(stale->fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    pthread_mutex_unlock(&connections_lock);
}

bool is_dropped(int fd) {
    bool dropped = poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) > 0;
    errno = ECONNRESET;
    return dropped;
}
