"""Debian's files have several owners, and a user without root has only one to give them.

So the packages are installed under fakeroot, which keeps a record of the owners, and the record is
then written into the file system. It is Debian's own fakeroot, loaded only by the programs inside
the tree, so it does not matter which C library the host has.
"""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentenv.errors import HostError
from agentenv.host import linux
from agentenv.templates.dependencies import tools

# From anywhere else, usrmerge would move the library.
_LIBRARY, _PRELOAD = "usr/fakeroot.so", "etc/ld.so.preload"
_DEVICES = ("dev/null", "dev/zero", "dev/random", "dev/urandom")
# The host's tar unpacks the first packages, and dpkg then leaves their directories as they are.
_OWN_DIRECTORIES = """
for package in "$1"/var/cache/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -tv --numeric-owner
done | grep ^d | grep -v ' 0/0 ' | while read -r _ owner _ _ _ path; do
    [ ! -d "$1/$path" ] || chroot "$1" chown "${owner%/*}:${owner#*/}" "$path" || exit
done
"""


@contextlib.contextmanager
def _fakeroot_daemon(unpacked: Path) -> Iterator[dict[str, str]]:
    """Run fakeroot's daemon, and yield the variables by which a program finds it."""
    arguments = tools.program("chroot"), unpacked, "/usr/bin/faked-sysv", "--foreground"
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            assert daemon.stdout
            key = daemon.stdout.readline().partition(":")[0]
            if not key:
                raise HostError(f"fakeroot did not start: status {daemon.wait()}")
            yield {"FAKEROOTKEY": key}
        finally:
            daemon.kill()


@contextlib.contextmanager
def _devices_in(root: Path) -> Iterator[None]:
    """Mount a few devices in the tree. mmdebstrap would add terminals, which need a group."""
    (root / "dev").mkdir()
    for name in _DEVICES:
        (root / name).touch()
        linux.call("mount", f"/{name}".encode(), bytes(root / name), None, linux.MS_BIND, None)
    yield
    for name in _DEVICES:
        linux.call("umount2", bytes(root / name), 0)
        (root / name).unlink()


def _corrections(root: Path, listing: Sequence[str]) -> Iterator[str]:
    for line in listing:
        uid, gid, mode, path = line.split(" ", 3)
        with contextlib.suppress(FileNotFoundError):
            real = os.lstat(f"{root}{path}").st_mode
            wanted = real & ~0o7777 | int(mode, 8)
            if (uid, gid, wanted) != ("0", "0", real):
                quoted = path.replace('"', '""')
                for field, value in (("uid", uid), ("gid", gid), ("mode", f"0{wanted:o}")):
                    yield f'set_inode_field "{quoted}" {field} {value}'


def bootstrap(
    root: Path, options: Sequence[str], source: tools.Source, progress: tools.Progress
) -> list[str]:
    """Install packages as `tools.bootstrap` does, but under fakeroot.

    Call it inside `tools.with_tree`. It returns the debugfs commands that correct owners and modes.
    """
    unpacked = root.with_name("fakeroot")
    tools.bootstrap(unpacked, ["--variant=extract", "--include=fakeroot"], source, progress)
    for name in (_LIBRARY, _PRELOAD):
        (root / name).parent.mkdir(parents=True)
    shutil.copy(next(unpacked.glob("usr/lib/*/libfakeroot/libfakeroot-sysv.so")), root / _LIBRARY)
    (root / _PRELOAD).write_text(f"/{_LIBRARY}\n")
    listing: list[str] = []
    options = [*options, "--skip=check/empty,chroot/mount", f"--extract-hook={_OWN_DIRECTORIES}"]
    with _fakeroot_daemon(unpacked) as variables, _devices_in(root):
        tools.bootstrap(root, options, source, progress, variables)
        find = ["/usr/bin/find", "/", "-xdev", "-printf", r"%U %G %m %p\n"]
        tools.run("chroot", [root, *find], listing.append, variables)
    for name in (_PRELOAD, _LIBRARY):
        (root / name).unlink()
    return list(_corrections(root, listing))
