#include "modules.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <linux/module.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#include "kernel.h"
#include "scope.h"

static int load_file(const char *path) {
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    int flags = strstr(path, ".ko.") ? MODULE_INIT_COMPRESSED_FILE : 0;
    return fd < 0 || (syscall(SYS_finit_module, fd, "", flags) < 0 && errno != EEXIST) ? -1 : 0;
}

void load_boot_modules(void) {
    glob_t found;
    if (glob("/modules/*", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        must(load_file(found.gl_pathv[i]), "load a module of the initramfs");
        unlink(found.gl_pathv[i]);
    }
    globfree(&found);
}

const char *modules_directory(void) {
    static char path[128];
    struct utsname system;
    uname(&system);
    snprintf(path, sizeof path, "/lib/modules/%s", system.release);
    return path;
}

static void release_file(FILE **file) {
    if (*file)
        fclose(*file);
}

/* In a module's name, a dash and an underscore are the same. */
static bool is_file_of(const char *path, const char *name) {
    const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
    for (; *name; name++, file++)
        if (*name != *file && !(strchr("-_", *name) && *file && strchr("-_", *file)))
            return false;
    return strncmp(file, ".ko", 3) == 0;
}

/* modules.dep lists each module's needs with the most basic last. */
static int load_named(const char *name) {
    scoped(release_file) FILE *list = fopen("modules.dep", "re");
    char line[4096];
    while (list && fgets(line, sizeof line, list)) {
        char *paths[64];
        size_t count = 0;
        for (char *path = strtok(line, ": \n"); path && count < COUNT(paths);
             path = strtok(NULL, " \n"))
            paths[count++] = path;
        if (count == 0 || !is_file_of(paths[0], name))
            continue;
        while (count > 0)
            if (load_file(paths[--count]) < 0)
                return -1;
        return 0;
    }
    return -1;
}

static int load_by_name_or_alias(const char *request) {
    if (load_named(request) == 0)
        return 0;
    scoped(release_file) FILE *aliases = fopen("modules.alias", "re");
    char line[1024], pattern[512], name[128];
    int result = -1;
    while (aliases && fgets(line, sizeof line, aliases))
        if (sscanf(line, "alias %511s %127s", pattern, name) == 2 &&
            fnmatch(pattern, request, 0) == 0 && load_named(name) == 0)
            result = 0;
    return result;
}

int load_requested_module(const char *request) {
    int result = chdir(modules_directory()) < 0 ? -1 : load_by_name_or_alias(request);
    return chdir("/") < 0 ? -1 : result;
}
