#include "accounts.h"

#include <pwd.h>
#include <stdio.h>
#include <string.h>

int take_account(int fd, struct message *request, struct account *account) {
    const char *name = take_text(request);
    struct passwd entry, *found = NULL;
    char storage[8192];
    getpwnam_r(name, &entry, storage, sizeof storage, &found);
    if (!found && strcmp(name, "root") == 0) {
        /* An image need not have /etc/passwd. */
        entry = (struct passwd){.pw_name = "root", .pw_dir = "/root"};
        found = &entry;
    }
    if (request->bad || !found)
        return send_error(fd, NO_SUCH_USER, "invalid username: '%s'", name);
    snprintf(account->name, sizeof account->name, "%s", entry.pw_name);
    snprintf(account->home, sizeof account->home, "%s", *entry.pw_dir ? entry.pw_dir : "/");
    account->uid = entry.pw_uid;
    account->gid = entry.pw_gid;
    return 0;
}

/* Removes ".", ".." and repeated slashes from an absolute path, by its text alone. */
static void normalize(char *path) {
    char *out = path;
    for (const char *in = path; *(in += strspn(in, "/"));) {
        size_t length = strcspn(in, "/");
        if (length == 2 && in[0] == '.' && in[1] == '.') {
            while (out > path && *--out != '/')
                continue;
        } else if (length != 1 || in[0] != '.') {
            *out++ = '/';
            memmove(out, in, length);
            out += length;
        }
        in += length;
    }
    if (out == path)
        *out++ = '/';
    *out = '\0';
}

int take_path(int fd, struct message *request, const struct account *account, char *path) {
    const char *given = take_text(request), *rest = given + (*given == '~');
    if (request->bad)
        return send_error(fd, EINVAL, "a path cannot hold a NUL");
    if (*given == '~' && *rest && *rest != '/')
        return send_error(fd, EINVAL, "cannot expand another user's home in '%s'", given);
    if (snprintf(path, PATH_MAX, "/%s/%s", *given == '/' ? "" : account->home, rest) >= PATH_MAX)
        return send_error(fd, ENAMETOOLONG, "the path is longer than %d bytes", PATH_MAX - 1);
    normalize(path);
    return 0;
}
