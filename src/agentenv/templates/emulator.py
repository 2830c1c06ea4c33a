"""Fetches the node's own QEMU for emulation, which is newer than most hosts have."""

import platform
import re
import shutil
from pathlib import Path

from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.probes import ARCHITECTURES
from agentenv.runtime.vmm.qemu_machine import LOADER
from agentenv.templates import tools

_SUITE = "trixie"
_BACKPORTS = f"{_SUITE}-backports"
_ADD_BACKPORTS = (
    f"sed -n 's/ {_SUITE} / {_BACKPORTS} /p' \"$1/etc/apt/sources.list\""
    ' >"$1/etc/apt/sources.list.d/backports.list"'
)
# What the x86 board needs to boot a kernel. The arm64 board needs nothing.
_FIRMWARE = (
    "seabios/bios-microvm.bin",
    "qemu/kvmvapic.bin",
    "qemu/linuxboot_dma.bin",
    "qemu/pvh.bin",
)


def fetch_emulator(
    root: Path, target: Path, source: tools.Source, progress: tools.Progress
) -> None:
    """Download QEMU into `root`, and copy it to `target` with its libraries and their loader.

    `source` names the guests' architecture. The copy uses no file of the host's.
    """
    guests = source.architecture
    options = [
        "--variant=extract",
        f"--include={ARCHITECTURES[guests].qemu_package}",
        f"--setup-hook={_ADD_BACKPORTS}",
        f'--aptopt=APT::Default-Release "{_BACKPORTS}"',
    ]
    for_this_host = tools.Source(platform.machine(), source.mirrors).of_suite(_SUITE)
    tools.bootstrap(root, options, for_this_host, progress)

    binary = root / "usr" / "bin" / f"qemu-system-{guests}"
    libraries = root / "usr" / "lib" / f"{platform.machine()}-linux-gnu"
    (loader,) = libraries.glob("ld-linux-*")
    listing = probes.output_of(loader, "--library-path", str(libraries), "--list", str(binary))
    needed = [Path(path) for path in re.findall(r"=> (.+) \(0x", listing)]
    if not needed or not all(path.is_relative_to(root) for path in needed):
        raise HostError(f"QEMU's packages lack one of its libraries: {listing}")
    firmware = [root / "usr" / "share" / name for name in _FIRMWARE if guests == "x86_64"]
    copies = {path.name: path for path in (binary, *needed, *firmware) if path != loader}
    # Each VMM runs it under a uid of its own.
    target.chmod(0o755)
    for name, path in (copies | {LOADER: loader}).items():
        shutil.copyfile(path, target / name)
        (target / name).chmod(0o755)
