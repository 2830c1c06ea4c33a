#include "entries.h"

#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "metadata.h"

enum { LISTING_BATCH = 32 * 1024 };

/* The last owner looked up. Neighbouring files mostly share one. */
struct owner {
    uid_t uid;
    gid_t gid;
    char user[LOGIN_NAME_MAX], group[LOGIN_NAME_MAX];
};

struct listing {
    int fd;
    struct owner owner;
    struct payload entries;
    char path[PATH_MAX];
};

int send_file_error(int fd, const char *path) {
    if (errno == ENOENT)
        return send_error(fd, ENOENT, "path '%s' does not exist", path);
    return send_error(fd, errno, "'%s': %s", path, strerror(errno));
}

static void set_name(char *target, const char *name, unsigned id) {
    if (name)
        snprintf(target, LOGIN_NAME_MAX, "%s", name);
    else
        snprintf(target, LOGIN_NAME_MAX, "%u", id);
}

static void look_up_owner(struct owner *owner, const struct stat *status) {
    if (*owner->user && owner->uid == status->st_uid && owner->gid == status->st_gid)
        return;
    char storage[8192];
    struct passwd user, *found_user = NULL;
    struct group group, *found_group = NULL;
    getpwuid_r(owner->uid = status->st_uid, &user, storage, sizeof storage, &found_user);
    set_name(owner->user, found_user ? user.pw_name : NULL, owner->uid);
    getgrgid_r(owner->gid = status->st_gid, &group, storage, sizeof storage, &found_group);
    set_name(owner->group, found_group ? group.gr_name : NULL, owner->gid);
}

static int describe(struct payload *payload, const char *path, struct owner *owner) {
    struct stat own, target;
    if (lstat(path, &own) < 0)
        return -1;
    scoped_memory char *resolved = S_ISLNK(own.st_mode) ? realpath(path, NULL) : NULL;
    if (!S_ISLNK(own.st_mode))
        target = own;
    else if (stat(path, &target) < 0)
        target.st_mode = 0;
    look_up_owner(owner, &own);
    put_text(payload, path);
    put_number(payload, own.st_mode);
    put_number(payload, target.st_mode);
    put_number(payload, own.st_size);
    put_number(payload, own.st_mtim.tv_sec);
    put_number(payload, own.st_mtim.tv_nsec);
    put_text(payload, owner->user);
    put_text(payload, owner->group);
    put_text(payload, resolved ? resolved : S_ISLNK(own.st_mode) ? path : "");
    put_metadata(payload, path);
    return own.st_mode;
}

int put_entry(struct payload *payload, const char *path) {
    return describe(payload, path, &(struct owner){0});
}

int send_entry(int fd, const char *path) {
    scoped_payload entry = {0};
    if (put_entry(&entry, path) < 0)
        return send_file_error(fd, path);
    return send_payload(fd, FRAME_OK, &entry);
}

int on_stat(int fd, struct message *request) {
    struct account account;
    char path[PATH_MAX];
    if (take_account(fd, request, &account) < 0 || take_path(fd, request, &account, path) < 0)
        return -1;
    return send_entry(fd, path);
}

int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int flush(struct listing *listing) {
    int result = send_payload(listing->fd, FRAME_DATA, &listing->entries);
    listing->entries.size = 0;
    return result;
}

static int list(struct listing *listing, uint64_t depth);

/* A file that vanishes while it is being listed is no error. */
static int list_child(struct listing *listing, const char *name, uint64_t depth) {
    size_t length = strlen(listing->path), room = sizeof listing->path - length;
    if ((size_t)snprintf(listing->path + length, room, "%s%s", length > 1 ? "/" : "", name) >= room) {
        errno = ENAMETOOLONG;
        return -1;
    }
    int mode = describe(&listing->entries, listing->path, &listing->owner);
    if (listing->entries.size > LISTING_BATCH && flush(listing) < 0)
        return -1;
    if ((mode < 0 || (S_ISDIR(mode) && depth > 1 && list(listing, depth - 1) < 0)) &&
        errno != ENOENT)
        return -1;
    listing->path[length] = '\0';
    return 0;
}

static int list(struct listing *listing, uint64_t depth) {
    scoped_memory struct dirent **children = NULL;
    int count = scandir(listing->path, &children, is_child, alphasort), result = count < 0 ? -1 : 0;
    for (int i = 0; i < count; i++) {
        if (result == 0)
            result = list_child(listing, children[i]->d_name, depth);
        release_memory(&children[i]);
    }
    return result;
}

int on_list_directory(int fd, struct message *request) {
    struct account account;
    struct listing listing = {.fd = fd};
    struct stat status;
    if (take_account(fd, request, &account) < 0 ||
        take_path(fd, request, &account, listing.path) < 0)
        return -1;
    if (stat(listing.path, &status) == 0 && !S_ISDIR(status.st_mode))
        return send_error(fd, EINVAL, "path '%s' is not a directory", listing.path);
    bool failed = list(&listing, take_number(request)) < 0 || flush(&listing) < 0;
    release_payload(&listing.entries);
    return failed ? send_file_error(fd, listing.path) : send_ok(fd);
}
