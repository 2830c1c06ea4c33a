"""An ordinary user: no sudo, no further ids, no cgroup, and not even a line in /etc/passwd.

`python account.py ROOT PATHS -- COMMAND` runs a command as that user, in a mount namespace where
the devices have their usual modes and the paths can be reached. The host's own stay as they are.
"""

import os
import stat
import sys
import tempfile
from pathlib import Path

from agentenv.host import linux, seccomp

UID = 54321
_RECURSIVE, _PRIVATE, _DETACH = 1 << 14, 1 << 18, 2


def as_user(*paths, root="/"):
    """The words to put before a command."""
    code = sys.base_prefix, sys.prefix, Path(__file__).parents[2]
    return [sys.executable, "-P", __file__, *map(str, (root, *code, *paths)), "--"]


def give(directory):
    directory.mkdir(exist_ok=True)
    os.chown(directory, UID, UID)
    return directory


def _bind(source, target):
    flags = linux.MS_BIND | _RECURSIVE
    linux.call("mount", os.fsencode(source), os.fsencode(target), None, flags, None)


def _cover(directory):
    linux.call("mount", b"none", os.fsencode(directory), b"tmpfs", 0, b"mode=755")


def _open_devices():
    with tempfile.TemporaryDirectory() as nodes:
        _cover(nodes)
        for device in map(Path, ("/dev/fuse", "/dev/net/tun")):
            if not device.stat().st_mode & stat.S_IWOTH:
                os.mknod(node := Path(nodes, device.name), stat.S_IFCHR, device.stat().st_rdev)
                node.chmod(0o666)
                _bind(node, device)
        linux.call("umount2", os.fsencode(nodes), 0)


def _reveal(paths):
    """A directory on the way that is closed to others is replaced by one with only these in it."""
    held = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, fd in held.items():
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                _cover(parent)
        if not path.exists():
            path.mkdir(parents=True)
            _bind(f"/proc/self/fd/{fd}", path)


def _move_into(root, paths):
    """Not by chroot, under which the kernel gives no user namespace."""
    _bind(root, root)
    for path in sorted({*paths, *map(Path, ("/proc", "/sys", "/dev"))}):
        (target := root / path.relative_to("/")).mkdir(parents=True, exist_ok=True)
        _bind(path, target)
    os.chdir(root)
    linux.call("syscall", seccomp.number_of("pivot_root"), b".", b".")
    linux.call("umount2", b".", _DETACH)


if __name__ == "__main__":
    end = sys.argv.index("--")
    linux.call("unshare", linux.CLONE_NEWNS)
    linux.call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    os.umask(0o022)
    _open_devices()
    root, *paths = (Path(each).resolve() for each in sys.argv[1:end])
    if root != Path("/"):
        _move_into(root, paths)
    _reveal(paths)
    os.chdir("/")
    os.setgroups([])
    os.setgid(UID)
    os.setuid(UID)
    os.umask(0o077)
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
