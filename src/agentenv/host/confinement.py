"""The steps that confine a program, detached by a thread that then starts it and ends.

Namespaces, credentials and seccomp filters all belong to a thread, and a child inherits them. So
no helper process is needed, and the server is never forked. The functions here change the
thread that calls them for good.

Without root there is only one uid, so what owners and modes would forbid is forbidden by mounts.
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

from agentenv.host import linux, probes, seccomp
from agentenv.host.linux import call

# The one directory in which the program can make things, and how much it holds.
SCRATCH = "run"
SCRATCH_BYTES = 1 << 20

_MS_NOSUID, _MS_NOEXEC, _MS_NOSYMFOLLOW, _MS_REC, _MS_PRIVATE = 2, 8, 256, 1 << 14, 1 << 18
_MNT_DETACH = 2
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _CLONE_TREE, _FROM_FD = -100, 0x1000, 1, 4
_AT_RECURSIVE = 0x8000
_READ_ONLY, _NO_SETUID, _NO_DEVICES = 1, 2, 4
_PR_CAPBSET_DROP, _CAPABILITIES_VERSION = 24, 0x20080522
_UID_COUNT, _NOGROUP = 1 << 24, 65534


class Access(Enum):
    """What a jailed program may do with a file."""

    READ = auto()
    WRITE = auto()


@dataclass(frozen=True)
class BindMount:
    """A file, directory or device of the host's. It may lie under another process's root."""

    path: Path
    access: Access = Access.READ


@dataclass(frozen=True)
class _Detached:
    """A file that is ready to be put in a jail."""

    status: os.stat_result
    # None for a device that gets a node of its own.
    mount: int | None


def tap_group() -> int:
    """Return the group of jailed programs, which may open the taps of their network."""
    return os.getegid() if probes.is_rootless() else _NOGROUP


def _change_mount(fd: int, path: bytes, flags: int, add: int, remove: int = 0) -> None:
    change = struct.pack("4Q", add, remove, _MS_PRIVATE, 0)
    call("syscall", _MOUNT_SETATTR, fd, path, flags, change, len(change))


def _detach(files: Mapping[str, BindMount], stack: contextlib.ExitStack) -> dict[str, _Detached]:
    """Make a mount of each file that is attached nowhere yet.

    Each can be made only from inside the mount namespace that has the file.
    """

    def opened(fd: int) -> int:
        stack.callback(os.close, fd)
        return fd

    # Without root, mounts can be copied only in a namespace of one's own, and only along with those
    # under them, and no device can be made.
    is_rootless = probes.is_rootless()
    call("unshare", linux.CLONE_NEWNS if is_rootless else linux.CLONE_FS)
    whole = _AT_EMPTY_PATH | (_AT_RECURSIVE if is_rootless else 0)
    home = opened(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY))
    detached = {}
    for name, bind in files.items():
        fd = opened(os.open(bind.path, os.O_PATH))
        mount = None
        status = os.fstat(fd)
        is_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
        if is_rootless or not is_device:
            if owner := re.match(r"/proc/\d+(?=/root/)", str(bind.path)):
                call("setns", opened(os.open(f"{owner[0]}/ns/mnt", os.O_RDONLY)), linux.CLONE_NEWNS)
            mount = opened(call("syscall", _OPEN_TREE, fd, b"", whole | _CLONE_TREE | os.O_CLOEXEC))
            wanted = _NO_SETUID | (0 if is_device else _NO_DEVICES)
            wanted |= _READ_ONLY if bind.access is Access.READ else 0
            _change_mount(mount, b"", whole, wanted)
            if owner:
                call("setns", home, linux.CLONE_NEWNS)
        detached[name] = _Detached(status, mount)
    return detached


def _attach(detached: Mapping[str, _Detached], uid: int) -> None:
    """Put the files under the working directory."""
    os.umask(0o022)
    for name, source in sorted(detached.items()):
        path = Path(name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        if source.mount is None:
            os.mknod(path, stat.S_IFMT(source.status.st_mode) | 0o600, source.status.st_rdev)
            os.chown(path, uid, uid)
        # A directory that is already there may have brought it along.
        elif not os.path.lexists(path):
            if stat.S_ISDIR(source.status.st_mode):
                path.mkdir()
            else:
                path.touch()
            call("syscall", _MOVE_MOUNT, source.mount, b"", _AT_FDCWD, bytes(path), _FROM_FD)


def keep_mounts_private() -> None:
    """Keep what this thread and its children mount or unmount from reaching anybody else."""
    call("unshare", linux.CLONE_NEWNS)
    call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    os.chdir("/")


def enter_new_root(
    mountpoint: Path, files: Mapping[str, BindMount], outputs: Iterable[str], first_uid: int
) -> int:
    """Enter a root that holds only `files` and the empty `outputs`, and return a uid to run as.

    Nobody else has that uid, unless there is only one.
    """
    with contextlib.ExitStack() as stack:
        detached = _detach(files, stack)
        namespaces = linux.CLONE_NEWPID | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS
        call("unshare", linux.CLONE_NEWNS | namespaces)
        # No two living namespaces have one number, whichever server made them, so
        # no two jails have one uid.
        uid = first_uid + os.stat("/proc/thread-self/ns/mnt").st_ino % _UID_COUNT
        uid = os.geteuid() if probes.is_rootless() else uid
        call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
        # The server reads from here, and must not be led elsewhere by a link.
        flags = _MS_NOSUID | _MS_NOEXEC | _MS_NOSYMFOLLOW
        call("mount", b"jail", bytes(mountpoint), b"tmpfs", flags, b"mode=755,nr_inodes=200")
        os.chdir(mountpoint)
        _attach(detached, uid)
    os.mkdir(SCRATCH)
    for name in outputs:
        Path(name).touch(0o600)
    options = f"mode=755,nr_inodes=200,size={SCRATCH_BYTES}".encode()
    call("mount", b"scratch", SCRATCH.encode(), b"tmpfs", flags, options)
    for name in (SCRATCH, *outputs):
        if probes.is_rootless():
            call("mount", name.encode(), name.encode(), None, linux.MS_BIND, None)
        else:
            os.chown(name, uid, uid)
    call("syscall", seccomp.number_of("pivot_root"), b".", b".")
    call("umount2", b".", _MNT_DETACH)
    if probes.is_rootless():
        _change_mount(_AT_FDCWD, b"/", 0, _READ_ONLY)
    return uid


def add_to_root(pid: int, files: Mapping[str, BindMount]) -> None:
    """Give more files to a jailed program, which must not have met anything hostile yet."""
    with contextlib.ExitStack() as stack:
        namespace = stack.enter_context(open(f"/proc/{pid}/ns/mnt", "rb", buffering=0))
        detached = _detach(files, stack)
        call("setns", namespace.fileno(), linux.CLONE_NEWNS)
        if probes.is_rootless():
            _change_mount(_AT_FDCWD, b"/", 0, 0, _READ_ONLY)
            stack.callback(_change_mount, _AT_FDCWD, b"/", 0, _READ_ONLY)
        _attach(detached, os.stat(SCRATCH).st_uid)


def drop_privileges(uid: int, instructions: bytes) -> None:
    """Give up all capabilities, become `uid`, and install a compiled seccomp filter."""
    with contextlib.suppress(OSError):  # Past the last capability.
        for capability in itertools.count():
            call("prctl", _PR_CAPBSET_DROP, capability)
    if probes.is_rootless():
        call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))
    else:
        # The C library's own functions would change every thread.
        call("syscall", seccomp.number_of("setgroups"), 1, struct.pack("I", tap_group()))
        call("syscall", seccomp.number_of("setresgid"), uid, uid, uid)
        call("syscall", seccomp.number_of("setresuid"), uid, uid, uid)
    seccomp.restrict_this_thread(instructions)
