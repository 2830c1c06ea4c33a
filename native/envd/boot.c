#include "boot.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "kernel.h"
#include "modules.h"
#include "network.h"
#include "wire.h"

#define HOSTNAME "sandbox"
#define RUN_DRAFT "/dev/.run"
#define PROFILE "/etc/profile.d/00-aenv.sh"

enum { HARMLESS = MS_NOSUID | MS_NODEV | MS_NOEXEC, DISK_POLLS = 2000, DISK_POLL_US = 10 * 1000 };

static const struct {
    const char *type, *target;
    unsigned long flags;
    const char *options;
} file_systems[] = {
    {"devtmpfs", "/dev", MS_NOSUID, "mode=755"},
    {"proc", "/proc", HARMLESS, NULL},
    {"sysfs", "/sys", HARMLESS, NULL},
    {"cgroup2", "/sys/fs/cgroup", HARMLESS, NULL},
    {"devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
    {"tmpfs", "/dev/shm", MS_NOSUID | MS_NODEV, "mode=1777"},
    {"mqueue", "/dev/mqueue", HARMLESS, NULL},
};

static const char *const links[][2] = {
    {"/proc/self/fd", "/dev/fd"},
    {"/proc/self/fd/0", "/dev/stdin"},
    {"/proc/self/fd/1", "/dev/stdout"},
    {"/proc/self/fd/2", "/dev/stderr"},
};

static const char *const settings[][2] = {
    /* Run by any other process than the first, this program is modprobe. */
    {"/proc/sys/kernel/modprobe", "/proc/1/exe"},
    /* Clients name commands by pid, also after they end. */
    {"/proc/sys/kernel/pid_max", "4194304"},
    /* Each command has a limit of its own, and the kernel's would also refuse envd a thread. */
    {"/proc/sys/kernel/threads-max", "4194304"},
    /* Docker sets these two in every container. */
    {"/proc/sys/net/ipv4/ping_group_range", "0 2147483647"},
    {"/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"},
};

static int mount_at(const char *source, const char *target, const char *type, unsigned long flags,
                    const char *options) {
    mkdir(target, 0755);
    return mount(source, target, type, flags, options);
}

static void enter_root_disk(void) {
    must(mount_at("devtmpfs", "/dev", "devtmpfs", 0, NULL), "mount /dev");
    for (int polls = 0; access("/dev/vdb", F_OK) < 0 && polls < DISK_POLLS; polls++)
        usleep(DISK_POLL_US);
    /* Unwritten blocks read as zeros, so there is no inode table to clear. */
    must(mount_at("/dev/vda", "/disk", "ext4", 0, "discard,noinit_itable"), "mount the root disk");
    must(umount2("/dev", MNT_DETACH), "unmount the first /dev");
    must(chdir("/disk"), "enter the root disk");
    must(mount(".", "/", NULL, MS_MOVE, NULL), "move the root disk");
    must(chroot("."), "change root");
}

static void mount_file_systems(void) {
    for (size_t i = 0; i < COUNT(file_systems); i++)
        must(mount_at(file_systems[i].type, file_systems[i].target, file_systems[i].type,
                      file_systems[i].flags, file_systems[i].options),
             "mount a kernel file system");
    for (size_t i = 0; i < COUNT(links); i++)
        must(symlink(links[i][0], links[i][1]), "link a standard stream");
    chmod("/dev/fuse", 0666);
    if (mkdir("/tmp", 0777) == 0)
        chmod("/tmp", 01777);
    mkdir("/lib", 0755);
    mkdir("/lib/modules", 0755);
    /* An image whose /lib is no directory runs without modules. */
    mount_at("/dev/vdb", modules_directory(), "ext4", MS_RDONLY, NULL);
}

static size_t copied_prefix;

static int copy_to_draft(const char *path, const struct stat *status, int, struct FTW *) {
    char copy[PATH_MAX], target[PATH_MAX] = "";
    snprintf(copy, sizeof copy, RUN_DRAFT "%s", path + copied_prefix);
    if (S_ISDIR(status->st_mode)) {
        mkdir(copy, 0700);
    } else if (S_ISLNK(status->st_mode) && readlink(path, target, sizeof target - 1) > 0) {
        symlink(target, copy);
    } else if (mknod(copy, status->st_mode, status->st_rdev) == 0 && S_ISREG(status->st_mode)) {
        scoped_fd int from = open(path, O_RDONLY | O_CLOEXEC);
        scoped_fd int to = open(copy, O_WRONLY | O_CLOEXEC);
        while (sendfile(to, from, NULL, INT_MAX) > 0)
            continue;
    }
    lchown(copy, status->st_uid, status->st_gid);
    if (!S_ISLNK(status->st_mode))
        chmod(copy, status->st_mode & 07777);
    return 0;
}

/* Covers a directory with a copy of it in memory, so that no later boot finds this one's pid files
   and locks. A link, such as the usual /var/run, is left alone. */
static void keep_in_memory(const char *directory) {
    struct stat status;
    if (lstat(directory, &status) < 0 || !S_ISDIR(status.st_mode))
        return;
    must(mount_at("tmpfs", RUN_DRAFT, "tmpfs", 0, NULL), "mount a tmpfs");
    copied_prefix = strlen(directory);
    nftw(directory, copy_to_draft, 16, FTW_PHYS);
    must(mount(RUN_DRAFT, directory, NULL, MS_MOVE, NULL), "move a tmpfs");
    rmdir(RUN_DRAFT);
}

static void replace_file(const char *path, const char *content) {
    unlink(path);
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    if (fd >= 0)
        write_all(fd, content, strlen(content));
}

/* An image's own files describe the machine that built it. What users write later stays. */
static void name_the_machine(void) {
    must(sethostname(HOSTNAME, strlen(HOSTNAME)), "set the hostname");
    mkdir("/etc", 0755);
    if (setxattr("/etc", "trusted.aenv.booted", "", 0, XATTR_CREATE) < 0 && errno == EEXIST)
        return;
    replace_file("/etc/hostname", HOSTNAME "\n");
    replace_file("/etc/hosts", "127.0.0.1\tlocalhost\n127.0.1.1\t" HOSTNAME "\n"
                               "::1\tlocalhost ip6-localhost ip6-loopback\n");
    replace_file("/etc/resolv.conf", "nameserver " WORKLOAD_GATEWAY "\n");
    symlink("/proc/mounts", "/etc/mtab");
}

/* Commands run in login shells, where /etc/profile may replace the PATH that they were given. */
static void keep_path_in_login_shells(void) {
    if (access(PROFILE, F_OK) < 0)
        replace_file(PROFILE, "PATH=${AENV_PATH:-$PATH}\nunset AENV_PATH\n");
}

void boot(void) {
    umask(022);
    load_boot_modules();
    enter_root_disk();
    mount_file_systems();
    for (size_t i = 0; i < COUNT(settings); i++)
        write_setting(AT_FDCWD, settings[i][0], settings[i][1]);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){65536, 1048576});
    setrlimit(RLIMIT_NPROC, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    /* What a build's steps put there belongs to the image. */
    if (!getenv("AENV_BUILD")) {
        mkdir("/run", 0755);
        keep_in_memory("/run");
        keep_in_memory("/var/run");
    }
    name_the_machine();
    keep_path_in_login_shells();
    sync();
}

void hand_over_to_init(void) {
    char *init = getenv("AENV_INIT"), self[32];
    if (!init)
        return;
    must(access(init, X_OK), "find the init that AENV_INIT names");
    if (must(fork(), "fork") > 0) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        must(execl(init, init, NULL), "start the image's init");
    }
    snprintf(self, sizeof self, "/proc/%d/exe", getpid());
    write_setting(AT_FDCWD, "/proc/sys/kernel/modprobe", self);
    write_setting(AT_FDCWD, "/proc/self/oom_score_adj", "-1000");
}
