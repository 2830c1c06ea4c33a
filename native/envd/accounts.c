#include "accounts.h"

#include <ctype.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

static bool parse_id(const char *text, unsigned *id) {
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    *id = value;
    return isdigit(*text) && !*end && value < UINT_MAX;
}

/* As in Docker: a number needs no entry, and root needs no /etc/passwd. */
static bool find_user(const char *name, struct account *account) {
    struct passwd entry, *found = NULL;
    char storage[8192];
    unsigned id = 0;
    getpwnam_r(name, &entry, storage, sizeof storage, &found);
    if (!found && strcmp(name, "root") != 0 && !parse_id(name, &id))
        return false;
    if (!found)
        getpwuid_r(id, &entry, storage, sizeof storage, &found);
    if (!found)
        entry = id ? (struct passwd){.pw_name = (char *)name, .pw_uid = id, .pw_dir = ""}
                   : (struct passwd){.pw_name = "root", .pw_dir = "/root"};
    snprintf(account->name, sizeof account->name, "%s", entry.pw_name);
    snprintf(account->home, sizeof account->home, "%s", *entry.pw_dir ? entry.pw_dir : "/");
    account->uid = entry.pw_uid;
    account->gid = entry.pw_gid;
    return true;
}

static bool find_group(const char *name, gid_t *gid) {
    struct group entry, *found = NULL;
    char storage[8192];
    getgrnam_r(name, &entry, storage, sizeof storage, &found);
    *gid = found ? entry.gr_gid : 0;
    return found || strcmp(name, "root") == 0 || parse_id(name, gid);
}

int take_account(int fd, struct message *request, struct account *account) {
    const char *given = take_text(request), *colon = strchrnul(given, ':');
    char name[LOGIN_NAME_MAX];
    snprintf(name, sizeof name, "%.*s", (int)(colon - given), given);
    if (request->bad || !find_user(name, account) ||
        (*colon && !find_group(colon + 1, &account->gid)))
        return send_error(fd, NO_SUCH_USER, "invalid username: '%s'", given);
    account->has_named_group = *colon;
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
