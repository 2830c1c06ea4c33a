"""The steps that confine a program, taken by a thread that then starts it and ends.

Namespaces, credentials and seccomp filters all belong to a thread, and a child inherits them. So
no helper process is needed, and the server is never forked. Every function here spoils the thread
that calls it.
"""

import contextlib
import itertools
import os
import re
import stat
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from agentenv.host import linux, seccomp
from agentenv.host.linux import call

# The one directory in which the program can make things.
SCRATCH = "run"
# The program is in this group, which may open the taps of its network namespace.
TAP_GROUP = 65534

_MS_NOSUID, _MS_NOEXEC, _MS_NOSYMFOLLOW, _MS_REC, _MS_PRIVATE = 2, 8, 256, 1 << 14, 1 << 18
_MNT_DETACH = 2
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _CLONE_TREE, _FROM_FD = -100, 0x1000, 1, 4
_READ_ONLY, _NO_SETUID_OR_DEVICES = 1, 6
_PR_CAPBSET_DROP = 24
_UIDS = 1 << 24


class Access(Enum):
    READ = auto()
    WRITE = auto()


@dataclass(frozen=True)
class Shared:
    """A file, directory or device of the host's. It may lie under another process's root."""

    path: Path
    access: Access = Access.READ


@dataclass(frozen=True)
class _Taken:
    status: os.stat_result
    # None for a device, which gets a node of its own.
    mount: int | None


def _take(files: Mapping[str, Shared], stack: contextlib.ExitStack) -> dict[str, _Taken]:
    """Makes mounts that are attached nowhere yet. Each can be made only from inside the namespace
    that has the file."""

    def opened(fd: int) -> int:
        stack.callback(os.close, fd)
        return fd

    call("unshare", linux.CLONE_FS)
    home = opened(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY))
    taken = {}
    for name, shared in files.items():
        fd, mount = opened(os.open(shared.path, os.O_PATH)), None
        status = os.fstat(fd)
        if not stat.S_ISCHR(status.st_mode) and not stat.S_ISBLK(status.st_mode):
            if owner := re.match(r"/proc/\d+(?=/root/)", str(shared.path)):
                call("setns", opened(os.open(f"{owner[0]}/ns/mnt", os.O_RDONLY)), linux.CLONE_NEWNS)
            flags = _AT_EMPTY_PATH | _CLONE_TREE | os.O_CLOEXEC
            mount = opened(call("syscall", _OPEN_TREE, fd, b"", flags))
            wanted = _NO_SETUID_OR_DEVICES | (_READ_ONLY if shared.access is Access.READ else 0)
            change = struct.pack("4Q", wanted, 0, _MS_PRIVATE, 0)
            call("syscall", _MOUNT_SETATTR, mount, b"", _AT_EMPTY_PATH, change, len(change))
            if owner:
                call("setns", home, linux.CLONE_NEWNS)
        taken[name] = _Taken(status, mount)
    return taken


def _place(taken: Mapping[str, _Taken], uid: int) -> None:
    """Under the working directory."""
    os.umask(0o022)
    for name, each in sorted(taken.items()):
        path = Path(name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        if each.mount is None:
            os.mknod(path, stat.S_IFMT(each.status.st_mode) | 0o600, each.status.st_rdev)
            os.chown(path, uid, uid)
        # A directory that is already there may have brought it along.
        elif not os.path.lexists(path):
            path.mkdir() if stat.S_ISDIR(each.status.st_mode) else path.touch()
            call("syscall", _MOVE_MOUNT, each.mount, b"", _AT_FDCWD, bytes(path), _FROM_FD)


def enter_new_root(
    mountpoint: Path, files: Mapping[str, Shared], outputs: Iterable[str], first_uid: int
) -> int:
    """Afterwards only `files` and the empty `outputs` exist. Returns a uid that nobody has."""
    with contextlib.ExitStack() as stack:
        taken = _take(files, stack)
        namespaces = linux.CLONE_NEWPID | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS
        call("unshare", linux.CLONE_NEWNS | namespaces)
        # No two living namespaces have one number, whichever server made them.
        uid = first_uid + os.stat("/proc/thread-self/ns/mnt").st_ino % _UIDS
        call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
        # The server reads from here, and must not be led elsewhere by a link.
        flags = _MS_NOSUID | _MS_NOEXEC | _MS_NOSYMFOLLOW
        call("mount", b"jail", bytes(mountpoint), b"tmpfs", flags, b"mode=755,nr_inodes=200")
        os.chdir(mountpoint)
        _place(taken, uid)
    os.mkdir(SCRATCH)
    for name in outputs:
        Path(name).touch(0o600)
    for name in (SCRATCH, *outputs):
        os.chown(name, uid, uid)
    call("syscall", seccomp.number_of("pivot_root"), b".", b".")
    call("umount2", b".", _MNT_DETACH)
    return uid


def add_to_root(pid: int, files: Mapping[str, Shared]) -> None:
    """For a program that is already running."""
    with contextlib.ExitStack() as stack:
        namespace = stack.enter_context(open(f"/proc/{pid}/ns/mnt", "rb", buffering=0))
        taken = _take(files, stack)
        call("setns", namespace.fileno(), linux.CLONE_NEWNS)
        _place(taken, os.stat(SCRATCH).st_uid)


def drop_privileges(uid: int, instructions: bytes) -> None:
    with contextlib.suppress(OSError):  # Past the last capability.
        for capability in itertools.count():
            call("prctl", _PR_CAPBSET_DROP, capability)
    # The C library's own functions would change every thread.
    call("syscall", seccomp.number_of("setgroups"), 1, struct.pack("I", TAP_GROUP))
    call("syscall", seccomp.number_of("setresgid"), uid, uid, uid)
    call("syscall", seccomp.number_of("setresuid"), uid, uid, uid)
    seccomp.restrict_this_thread(instructions)
