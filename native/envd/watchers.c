#include "watchers.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/stat.h>

#include "accounts.h"
#include "entries.h"

enum { CREATED = 1, WRITTEN, REMOVED, RENAMED, CHMODDED };
enum { LARGEST_QUEUE = LARGEST_FRAME / 2, CATCH_UP_TRIES = 200, CATCH_UP_US = 5000 };
enum { WATCHED = IN_CREATE | IN_MODIFY | IN_DELETE | IN_MOVE | IN_ATTRIB | IN_DELETE_SELF };

struct watcher {
    struct watcher *next;
    char id[64], root[PATH_MAX];
    bool is_recursive, with_entries;
    int inotify, stop;
    /* Each directory's path from the root, by watch descriptor. */
    char **directories;
    size_t capacity;
    /* A tree of the paths that a scan has announced, and that inotify may yet report as well. */
    void *announced;
    /* Guarded by watchers_lock. */
    struct payload events;
    int failure;
    bool is_reading;
};

static struct watcher *watchers;
static pthread_mutex_t watchers_lock = PTHREAD_MUTEX_INITIALIZER;

static int join(char *path, const char *directory, const char *name) {
    errno = ENAMETOOLONG;
    const char *slash = *directory && *name && strcmp(directory, "/") != 0 ? "/" : "";
    return snprintf(path, PATH_MAX, "%s%s%s", directory, slash, name) < PATH_MAX ? 0 : -1;
}

static void note(struct watcher *watcher, int type, const char *name) {
    char path[PATH_MAX];
    scoped_payload entry = {0};
    if (watcher->with_entries && type != REMOVED && type != RENAMED &&
        join(path, watcher->root, name) == 0)
        put_entry(&entry, path);
    pthread_mutex_lock(&watchers_lock);
    if (watcher->events.size > LARGEST_QUEUE) {
        watcher->failure = EOVERFLOW;
    } else {
        put_number(&watcher->events, type);
        put_text(&watcher->events, *name ? name : ".");
        put_bytes(&watcher->events, entry.data, entry.size);
    }
    pthread_mutex_unlock(&watchers_lock);
}

static int remember(struct watcher *watcher, size_t number, const char *name) {
    if (number >= watcher->capacity) {
        char **grown = realloc(watcher->directories, 2 * number * sizeof *grown);
        if (!grown)
            return -1;
        memset(grown + watcher->capacity, 0, (2 * number - watcher->capacity) * sizeof *grown);
        watcher->directories = grown;
        watcher->capacity = 2 * number;
    }
    free(watcher->directories[number]);
    return (watcher->directories[number] = strdup(name)) ? 0 : -1;
}

static int compare_paths(const void *one, const void *other) {
    return strcmp(one, other);
}

/* Whether it had been announced. */
static bool forget(struct watcher *watcher, const char *name) {
    char **found = tfind(name, &watcher->announced, compare_paths);
    if (!found)
        return false;
    scoped_memory char *kept = *found;
    tdelete(kept, &watcher->announced, compare_paths);
    return true;
}

static void forget_all(struct watcher *watcher) {
    tdestroy(watcher->announced, free);
    watcher->announced = NULL;
}

static int announce(struct watcher *watcher, const char *name) {
    forget(watcher, name);
    note(watcher, CREATED, name);
    char *kept = strdup(name);
    if (kept && tsearch(kept, &watcher->announced, compare_paths))
        return 0;
    free(kept);
    errno = ENOMEM;
    return -1;
}

/* What a new directory already holds was made before it could be watched, and is announced. */
static int add(struct watcher *watcher, const char *name, bool is_new) {
    scoped_memory char *path = malloc(PATH_MAX);
    if (!path || join(path, watcher->root, name) < 0)
        return -1;
    int number = inotify_add_watch(watcher->inotify, path, WATCHED | IN_ONLYDIR);
    if (number < 0)
        return *name && (errno == ENOENT || errno == ENOTDIR) ? 0 : -1;
    int result = remember(watcher, number, name);
    DIR *directory = watcher->is_recursive ? opendir(path) : NULL;
    for (struct dirent *child; result == 0 && directory && (child = readdir(directory));) {
        if (!is_child(child) || (result = join(path, name, child->d_name)) < 0)
            continue;
        if (is_new)
            result = announce(watcher, path);
        if (result == 0 && child->d_type == DT_DIR)
            result = add(watcher, path, is_new);
    }
    if (directory)
        closedir(directory);
    return result;
}

static int handle(struct watcher *watcher, const struct inotify_event *event) {
    char name[PATH_MAX];
    uint32_t mask = event->mask;
    errno = EOVERFLOW;
    if (mask & IN_Q_OVERFLOW)
        return -1;
    const char *directory = watcher->directories[event->wd];
    /* A subdirectory's own events are reported by its parent. */
    if (!(mask & WATCHED) || (!event->len && *directory))
        return 0;
    if (join(name, directory, event->len ? event->name : "") < 0)
        return -1;
    int type = mask & (IN_CREATE | IN_MOVED_TO) ? CREATED
               : mask & IN_MODIFY               ? WRITTEN
               : mask & IN_MOVED_FROM           ? RENAMED
               : mask & IN_ATTRIB               ? CHMODDED
                                                : REMOVED;
    if (mask & (IN_CREATE | IN_DELETE | IN_MOVE) && forget(watcher, name) && mask & IN_CREATE)
        return 0;
    note(watcher, type, name);
    bool descends = type == CREATED && mask & IN_ISDIR && watcher->is_recursive;
    return descends ? add(watcher, name, mask & IN_CREATE) : 0;
}

static int send_events(int fd, uint8_t kind, struct watcher *watcher) {
    scoped_payload events = watcher->events;
    int failure = watcher->failure;
    watcher->events = (struct payload){0};
    pthread_mutex_unlock(&watchers_lock);
    if (failure)
        return send_error(fd, failure, "the watcher has missed events: %s", strerror(failure));
    return send_payload(fd, kind, &events);
}

static bool has_unread_events(const struct watcher *watcher) {
    return poll(&(struct pollfd){watcher->inotify, POLLIN, 0}, 1, 0) > 0;
}

/* Until the watcher is removed, or its follower goes. */
static void watch(struct watcher *watcher, int follower) {
    _Alignas(struct inotify_event) char buffer[16 * 1024];
    struct pollfd waits[] = {
        {watcher->inotify, POLLIN, 0}, {watcher->stop, POLLIN, 0}, {follower, POLLRDHUP, 0}};
    while (poll(waits, COUNT(waits), -1) > 0 && !waits[1].revents && !waits[2].revents) {
        int failure = 0;
        pthread_mutex_lock(&watchers_lock);
        watcher->is_reading = true;
        pthread_mutex_unlock(&watchers_lock);
        ssize_t got = read(watcher->inotify, buffer, sizeof buffer);
        for (char *at = buffer; at < buffer + got;) {
            const struct inotify_event *event = (const void *)at;
            failure = handle(watcher, event) < 0 ? errno : failure;
            at += sizeof *event + event->len;
        }
        /* The kernel queues an entry's event before a scan can see the entry. */
        if (!has_unread_events(watcher))
            forget_all(watcher);
        pthread_mutex_lock(&watchers_lock);
        watcher->is_reading = false;
        watcher->failure = failure ? failure : watcher->failure;
        if (follower < 0)
            pthread_mutex_unlock(&watchers_lock);
        else if (send_events(follower, FRAME_DATA, watcher) < 0)
            return;
    }
}

static struct watcher **link_to(const char *id) {
    struct watcher **link = &watchers;
    while (*link && strcmp((*link)->id, id) != 0)
        link = &(*link)->next;
    return link;
}

static void release_watcher(struct watcher *watcher) {
    /* Whoever removed it may still be signalling it. */
    pthread_mutex_lock(&watchers_lock);
    if (*link_to(watcher->id) == watcher)
        *link_to(watcher->id) = watcher->next;
    pthread_mutex_unlock(&watchers_lock);
    for (size_t i = 0; i < watcher->capacity; i++)
        free(watcher->directories[i]);
    release_memory(&watcher->directories);
    forget_all(watcher);
    release_payload(&watcher->events);
    release_fd(&watcher->inotify);
    release_fd(&watcher->stop);
}

int on_watch(struct connection *connection, struct message *request) {
    int fd = connection->fd;
    struct account account;
    scoped(release_watcher) struct watcher watcher = {.inotify = inotify_init1(IN_CLOEXEC),
                                                      .stop = eventfd(0, EFD_CLOEXEC)};
    if (watcher.inotify < 0 || watcher.stop < 0)
        return send_error(fd, EMFILE, "the guest has too many watchers");
    if (take_account(fd, request, &account) < 0 ||
        take_path(fd, request, &account, watcher.root) < 0)
        return -1;
    watcher.is_recursive = take_number(request);
    watcher.with_entries = take_number(request);
    snprintf(watcher.id, sizeof watcher.id, "%s", take_text(request));
    if (add(&watcher, "", false) < 0)
        return send_file_error(fd, watcher.root);
    if (!*watcher.id) {
        send_ok(fd);
        watch(&watcher, fd);
        return 0;
    }
    pthread_mutex_lock(&watchers_lock);
    watcher.next = watchers;
    watchers = &watcher;
    pthread_mutex_unlock(&watchers_lock);
    send_ok(fd);
    release_connection(connection);
    watch(&watcher, -1);
    return CONNECTION_TAKEN;
}

static bool is_behind(const struct watcher *watcher) {
    return watcher->is_reading || has_unread_events(watcher);
}

int on_fetch_events(int fd, struct message *request) {
    const char *id = take_text(request);
    bool removes = take_number(request);
    pthread_mutex_lock(&watchers_lock);
    /* What happened before the request is in its answer, unless changes never let up. */
    for (int left = CATCH_UP_TRIES; left && *link_to(id) && is_behind(*link_to(id)); left--) {
        pthread_mutex_unlock(&watchers_lock);
        usleep(CATCH_UP_US);
        pthread_mutex_lock(&watchers_lock);
    }
    struct watcher **link = link_to(id), *watcher = *link;
    if (watcher && !removes)
        return send_events(fd, FRAME_OK, watcher);
    if (watcher) {
        *link = watcher->next;
        eventfd_write(watcher->stop, 1);
    }
    pthread_mutex_unlock(&watchers_lock);
    return watcher ? send_ok(fd) : send_error(fd, ENOENT, "watcher with id %s not found", id);
}
