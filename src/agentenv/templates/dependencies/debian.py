"""The disk of the `base` template."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentenv.errors import HostError
from agentenv.host import linux
from agentenv.templates.dependencies import tools

USER = "user"
# Raise it when a change here should reach homes that already have the disk.
REVISION = 1

PACKAGES = (
    "bash ca-certificates curl git gzip iproute2 netbase procps python-is-python3 python3"
    " python3-pip python3-venv sudo tar"
)
_LEFT_OUT = ("/usr/share/man/*", "/usr/share/locale/*", "/usr/share/doc/*")
# envd writes the three files that name the machine; mmdebstrap would leave the host's.
_CUSTOMIZE = f"""
set -e
chroot "$1" useradd --create-home --shell /bin/bash --groups sudo {USER}
echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' > "$1/etc/sudoers.d/{USER}"
chmod 440 "$1/etc/sudoers.d/{USER}"
rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED
rm -f "$1/etc/hosts" "$1/etc/hostname" "$1/etc/resolv.conf"
"""
# From anywhere else, usrmerge would move fakeroot's library.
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


def build_base_disk(
    target: Path, size_mib: int, source: tools.Source, progress: tools.Progress
) -> None:
    """Install a minimal Debian, and write it as `disk.layer` in the new directory `target`."""
    options = [
        "--variant=minbase",
        f"--include={PACKAGES}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        f"--customize-hook={_CUSTOMIZE}",
    ]

    def build(root: Path) -> None:
        edits = []
        if tools.can_give_owners():
            tools.bootstrap(root, options, source, progress)
        else:
            edits = _bootstrap_with_one_uid(root, options, source, progress)
        # It holds the options of this one run.
        (root / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)
        progress("  making the file system")
        tools.layer_from_directory(root, target / "disk.layer", size_mib, ["-i", "16384"], edits)

    target.mkdir()
    tools.with_tree(target, build)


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


def _bootstrap_with_one_uid(
    root: Path, options: Sequence[str], source: tools.Source, progress: tools.Progress
) -> list[str]:
    """Install packages under fakeroot, and return debugfs commands that correct owners and modes.

    Debian's files have several owners, and a user without root has only one to give them. It is
    Debian's own fakeroot, loaded only by programs inside the tree, so the host's C library does not
    matter. Call this inside `tools.with_tree`.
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
