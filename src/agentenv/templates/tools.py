"""Runs the host's programs that make kernels and file systems."""

import collections
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from agentenv.config import DebianSettings
from agentenv.errors import HostError
from agentenv.host import confinement, linux, probes, seccomp
from agentenv.host.probes import ARCHITECTURES
from agentenv.storage.layers.lsmt import layer_from_raw

# A callback that is told what is being done, a line at a time.
Progress = Callable[[str], None]

# Each program, and the Debian or Ubuntu package that has it.
PACKAGES = {"mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs", "depmod": "kmod"}
_OTHER_PACKAGES = {"debugfs": "e2fsprogs", "chroot": "coreutils"}
_KEYRING = "share/keyrings/debian-archive-keyring.gpg"
_DEBIAN_UIDS = 65536
_NO_CHOWN = tuple(seccomp.Rule(name, 0) for name in ("chown", "fchown", "fchownat", "lchown"))
SUITE = "bookworm"
# A new file reads as zeros, so neither the inode tables nor the journal need clearing.
LAZY = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"


@dataclass(frozen=True)
class Source:
    """Which Debian to fetch."""

    architecture: str
    # Each is a URL or a line of sources.list. With none, mmdebstrap takes Debian's own.
    mirrors: tuple[str, ...] = ()
    suite: str = SUITE

    @classmethod
    def of(cls, architecture: str, settings: DebianSettings) -> Self:
        """Return the source that the settings name. The kernel is among the security updates."""
        mirror, security = settings.mirror, settings.security_mirror
        if not mirror:
            return cls(architecture)
        if not security and " " not in mirror:
            # Mirrors keep them at /debian-security, beside /debian.
            security = f"{mirror.rstrip('/')}-security"
        if security and " " not in security:
            security = f"deb {security} {SUITE}-security main"
        return cls(architecture, (mirror, security) if security else (mirror,))

    def of_suite(self, suite: str) -> Self:
        """Return another release of Debian, from the same mirror."""
        mirrors = (each.replace(f" {self.suite} ", f" {suite} ") for each in self.mirrors[:1])
        return replace(self, mirrors=tuple(mirrors), suite=suite)


def debian_keyring() -> Path | None:
    """Find Debian's keyring: the host's, or one that was unpacked with programs on the PATH."""
    prefixes = [Path("/usr"), *(Path(each).parent for each in probes.search_path().split(":"))]
    return next(filter(os.path.exists, (each / _KEYRING for each in prefixes)), None)


def can_give_owners() -> bool:
    """Tell whether this process has enough uids for the owners of Debian's files."""
    return probes.uid_count() >= _DEBIAN_UIDS


def program(name: str) -> Path:
    """Return a program's path, or raise HostError with a hint to install it."""
    if found := probes.find_program(name):
        return found
    raise HostError(f"{name} is missing; {probes.install_hint((PACKAGES | _OTHER_PACKAGES)[name])}")


def with_tree(directory: Path, work: Callable[..., None], *arguments: object) -> None:
    """Make `directory`, and call `work(root, directory, *arguments)`.

    `root` is a place for Debian's files, which is cleared afterwards.
    """

    def in_memory() -> None:
        # The user's own file systems may forbid programs, or add a group or ACLs to every file.
        linux.call("unshare", linux.CLONE_NEWNS | linux.CLONE_NEWIPC)
        linux.call("mount", b"tree", bytes(place), b"tmpfs", 0, b"mode=755")
        os.umask(0o022)
        seccomp.restrict_this_thread(seccomp.compiled_filter(_NO_CHOWN))
        work(place / "root", directory, *arguments)

    place = directory / "tree"
    directory.mkdir()
    place.mkdir()
    if can_give_owners():
        work(place / "root", directory, *arguments)
    else:
        linux.on_own_thread(in_memory)
    shutil.rmtree(place)


def run(
    name: str,
    arguments: Sequence[str | Path],
    on_line: Progress | None = None,
    variables: Mapping[str, str] = {},
) -> None:
    """Run a program, pass each line of its output to `on_line`, and raise if it fails."""
    tail: collections.deque[str] = collections.deque(maxlen=15)
    with subprocess.Popen(
        [program(name), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **variables, "PATH": probes.search_path(), "LC_ALL": "C.UTF-8"},
        umask=0o022,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            tail.append(line)
            if on_line:
                on_line(line.rstrip())
    if process.returncode:
        raise HostError(f"{name} failed with status {process.returncode}:\n{''.join(tail)}")


def bootstrap(
    root: Path,
    options: Sequence[str],
    source: Source,
    progress: Progress,
    variables: Mapping[str, str] = {},
) -> None:
    """Install Debian packages into `root`."""

    def on_line(line: str) -> None:
        if line.startswith("I: ") and not re.search("hook|automatically|skipping", line):
            progress("  " + line.removeprefix("I: ").rstrip("."))

    found = debian_keyring()
    keyring = [f"--keyring={found}"] if found else []
    # apt's own user cannot enter the home directory.
    general = ["--format=directory", '--aptopt=APT::Sandbox::User "root"', *keyring]
    general.append(f"--architectures={ARCHITECTURES[source.architecture].debian_name}")
    hint = "If Debian is out of reach, set debian.mirror, and perhaps debian.security_mirror."
    if source.architecture != platform.machine():
        # Its own check knows only one of the ways to register an emulator.
        general.append("--skip=check/qemu")
        hint += f" To run {source.architecture} programs: apt-get install qemu-user-static"

    def install() -> None:
        # It mounts /proc, /sys and /dev in the tree, and runs packages' scripts there.
        linux.call("unshare", linux.CLONE_NEWUTS)
        confinement.keep_mounts_private()
        arguments: list[str | Path] = [*general, *options, source.suite, root, *source.mirrors]
        run("mmdebstrap", arguments, on_line, variables)

    try:
        linux.on_own_thread(install)
    except HostError as error:
        raise HostError(f"{error}\n{hint}") from error


def make_file_system(raw: Path, size_mib: int, options: Sequence[str]) -> None:
    """Create a sparse file with an ext4 file system."""
    with open(raw, "wb") as file:
        file.truncate(size_mib << 20)
    run("mke2fs", ["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", *options, raw])


def _edit(raw: Path, commands: Sequence[str]) -> None:
    script = raw.with_suffix(".edits")
    output: list[str] = []
    script.write_text("".join(f"{command}\n" for command in commands))
    run("debugfs", ["-w", "-f", script, raw], output.append)
    script.unlink()
    # It echoes each command, and its status is 0 whatever has failed.
    if complaints := [line for line in output if not line.startswith("debugfs")]:
        raise HostError(f"debugfs failed: {complaints[0]}")


def layer_from_directory(
    root: Path, layer: Path, size_mib: int, options: Sequence[str], edits: Sequence[str] = ()
) -> None:
    """Write the tree under `root` as a bottom layer, changed by the debugfs commands `edits`."""
    raw = layer.with_suffix(".raw")
    make_file_system(raw, size_mib, [*options, "-E", LAZY, "-d", str(root)])
    if edits:
        _edit(raw, edits)
    layer_from_raw(raw, layer)
    raw.unlink()
