"""Runs the host's programs that make kernels and file systems."""

import collections
import os
import platform
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.layers.conversion import layer_from_raw
from agentenv.programs import ARCHITECTURES

# Told what is being done, a line at a time.
Progress = Callable[[str], None]

# Each program, and the Debian or Ubuntu package that has it.
PACKAGES = {"mmdebstrap": "mmdebstrap", "mke2fs": "e2fsprogs", "depmod": "kmod"}
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
SUITE = "bookworm"
# A new file reads as zeros, so neither the inode tables nor the journal need clearing.
LAZY = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"


@dataclass(frozen=True)
class Source:
    """Which Debian to fetch."""

    architecture: str
    mirror: str | None


def run(name: str, arguments: Sequence[str | Path], on_line: Progress | None = None) -> None:
    program = probes.find_program(name)
    if program is None:
        raise HostError(f"{name} is missing; run: apt-get install {PACKAGES[name]}")
    tail: collections.deque[str] = collections.deque(maxlen=15)
    with subprocess.Popen(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PATH": probes.search_path(), "LC_ALL": "C.UTF-8"},
        umask=0o022,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            tail.append(line)
            if on_line:
                on_line(line.rstrip())
    if process.returncode:
        raise HostError(f"{name} failed with status {process.returncode}:\n{''.join(tail)}")


def bootstrap(root: Path, options: Sequence[str], source: Source, progress: Progress) -> None:
    """Puts Debian packages into `root`."""

    def on_line(line: str) -> None:
        if line.startswith("I: ") and "hook" not in line and "automatically" not in line:
            progress("  " + line.removeprefix("I: ").rstrip("."))

    keyring = [f"--keyring={DEBIAN_KEYRING}"] if DEBIAN_KEYRING.exists() else []
    # apt's own user cannot enter the home directory.
    general = ["--format=directory", '--aptopt=APT::Sandbox::User "root"', *keyring]
    general.append(f"--architectures={ARCHITECTURES[source.architecture].debian_name}")
    mirrors = [source.mirror] if source.mirror else []
    hint = "If Debian is out of reach, set debian.mirror."
    if source.architecture != platform.machine():
        # Its own check knows only one of the ways to register an emulator.
        general.append("--skip=check/qemu")
        hint += f" To run {source.architecture} programs: apt-get install qemu-user-static"
    try:
        run("mmdebstrap", [*general, *options, SUITE, root, *mirrors], on_line)
    except HostError as error:
        raise HostError(f"{error}\n{hint}") from error


def make_file_system(raw: Path, size_mib: int, options: Sequence[str]) -> None:
    with open(raw, "wb") as file:
        file.truncate(size_mib << 20)
    run("mke2fs", ["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", *options, raw])


def layer_from_directory(root: Path, layer: Path, size_mib: int, options: Sequence[str]) -> None:
    """An ext4 file system with the tree under `root`, as a bottom layer."""
    raw = layer.with_suffix(".raw")
    make_file_system(raw, size_mib, [*options, "-E", LAZY, "-d", str(root)])
    layer_from_raw(raw, layer)
    raw.unlink()
