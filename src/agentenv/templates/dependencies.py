"""What a node fetches once: Debian's cloud kernel, the disk of `base`, and Firecracker or QEMU.

After that it needs no network. Several homes can share the directory.
"""

import contextlib
import hashlib
import http.client
import io
import logging
import lzma
import os
import shutil
import stat
import struct
import subprocess
import tarfile
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cramjam

from agentenv.config import Settings
from agentenv.errors import ConfigError, HostError
from agentenv.host import durable, linux, probes
from agentenv.host.probes import ARCHITECTURES, native_program
from agentenv.runtime.vmm.drivers import why_not_kvm
from agentenv.runtime.vmm.firecracker_machine import CHECKSUMS, RELEASE, downloaded_binary
from agentenv.runtime.vmm.interface import BootFiles
from agentenv.runtime.vmm.qemu_machine import downloaded_emulator
from agentenv.storage.snapshots.manifest import USER
from agentenv.templates import tools
from agentenv.templates.emulator import fetch_emulator

# What it takes to reach the disks and the host, and to give freed memory back.
_BOOT_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon")
_MODULES_DISK_MIB = 256

# Raise it when a change to the base disk should reach homes that already have it.
_BASE_REVISION = 1

BASE_PACKAGES = (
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
log = logging.getLogger(__name__)

_SILENCE_TIMEOUT_SECONDS = 30


def kernel_package(architecture: str) -> str:
    """Return the name of the kernel's Debian package."""
    return f"linux-image-6.12-cloud-{ARCHITECTURES[architecture].debian_name}"


@dataclass(frozen=True)
class Kernel:
    """A directory with an unpacked kernel."""

    directory: Path

    @property
    def image(self) -> Path:
        """The uncompressed kernel."""
        return self.directory / "vmlinux"

    @property
    def modules_layer(self) -> Path:
        """A disk with all its modules."""
        return self.directory / "modules.layer"

    @property
    def release(self) -> str:
        """Its version, as `uname -r` gives it."""
        return (self.directory / "release").read_text()

    @property
    def boot_modules(self) -> list[Path]:
        """The modules for the initramfs, in the order to load them in."""
        return sorted(self.directory.glob("*.ko"))


def unpack_kernel(image: bytes) -> bytes:
    """Return a bzImage's ELF, so that a guest need not decompress it. arm64's is plain."""
    if image[0x38:0x3C] == b"ARMd":
        return image
    if image[0x202:0x206] != b"HdrS":
        raise HostError("the kernel is neither a bzImage nor an arm64 Image")
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = ((image[0x1F1] or 4) + 1) * 512 + offset
    payload = image[start : start + length]
    if payload.startswith(b"\x28\xb5\x2f\xfd"):
        # The build appends the unpacked size.
        return bytes(cramjam.zstd.decompress(payload[:-4]))
    if payload.startswith(b"\xfd7zXZ"):
        return lzma.LZMADecompressor().decompress(payload)
    if payload.startswith(b"\x1f\x8b"):
        return zlib.decompressobj(wbits=31).decompress(payload)
    raise HostError("the kernel is compressed with none of zstd, xz and gzip")


def _load_order(modules: Path) -> Iterator[str]:
    """Yield the boot modules after those that they need, perhaps twice, and none built in."""
    needs = {}
    for line in (modules / "modules.dep").read_text().splitlines():
        path, _, rest = line.partition(":")
        needs[Path(path).name.partition(".")[0]] = [*reversed(rest.split()), path]
    for name in _BOOT_MODULES:
        yield from needs.get(name, [])


def _fetch_kernel(root: Path, target: Path, source: tools.Source, progress: tools.Progress) -> None:
    """Download the kernel's package into `root`, and unpack it into the directory `target`."""
    options = ["--variant=extract", f"--include={kernel_package(source.architecture)}"]
    tools.bootstrap(root, options, source, progress)
    progress("  unpacking the kernel and its modules")
    (packed,) = root.glob("boot/vmlinuz-*")
    release = packed.name.removeprefix("vmlinuz-")
    kernel = Kernel(target)
    modules = root / "lib" / "modules" / release
    kernel.image.write_bytes(unpack_kernel(packed.read_bytes()))
    kernel.image.chmod(0o644)
    (target / "release").write_text(release)
    tools.run("depmod", ["-b", root, release])
    for number, path in enumerate(dict.fromkeys(_load_order(modules))):
        content = (modules / path).read_bytes()
        name = f"{number:02}-{Path(path).name.removesuffix('.xz')}"
        (target / name).write_bytes(lzma.decompress(content) if path.endswith(".xz") else content)
    options = ["-O", "^has_journal"]
    tools.layer_from_directory(modules, kernel.modules_layer, _MODULES_DISK_MIB, options)


def _cpio_member(number: int, name: str, mode: int, content: bytes = b"") -> bytes:
    """Encode one file in cpio's "newc" format."""
    fields = (number, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
    return header + bytes(-len(header) % 4) + content + bytes(-len(content) % 4)


def make_initramfs(architecture: str, modules: Sequence[Path]) -> bytes:
    """Return an initramfs with envd, and the modules that envd needs to reach its disks."""
    members = [
        ("init", stat.S_IFREG | 0o755, native_program("envd", architecture).read_bytes()),
        ("modules", stat.S_IFDIR | 0o755, b""),
        *((f"modules/{path.name}", stat.S_IFREG | 0o644, path.read_bytes()) for path in modules),
        ("TRAILER!!!", 0, b""),
    ]
    return b"".join(_cpio_member(number, *member) for number, member in enumerate(members, 1))


def _build_base_disk(
    root: Path, target: Path, size_mib: int, source: tools.Source, progress: tools.Progress
) -> None:
    """Install a minimal Debian into `root`, and write it as `disk.layer` in `target`."""
    options = [
        "--variant=minbase",
        f"--include={BASE_PACKAGES}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        f"--customize-hook={_CUSTOMIZE}",
    ]
    edits = []
    if tools.can_give_owners():
        tools.bootstrap(root, options, source, progress)
    else:
        edits = _bootstrap_with_one_uid(root, options, source, progress)
    # It holds the options of this one run.
    (root / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)
    progress("  making the file system")
    tools.layer_from_directory(root, target / "disk.layer", size_mib, ["-i", "16384"], edits)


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


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HostError(f"cannot download {url}: {error}") from error


def _download_firecracker(target: Path, releases_url: str, architecture: str) -> None:
    """Download the official release, check it against its checksum, and unpack the binary."""
    suffix = f"{RELEASE}-{architecture}"
    url = f"{releases_url.rstrip('/')}/{RELEASE}/firecracker-{suffix}.tgz"
    archive = _download(url)
    actual = hashlib.sha256(archive).hexdigest()
    if actual != CHECKSUMS[architecture]:
        raise HostError(f"{url} has the checksum {actual}, and not {CHECKSUMS[architecture]}")
    name = f"release-{suffix}/firecracker-{suffix}"
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            binary = members.extractfile(name)
            if binary is None:
                raise KeyError(name)
            target.write_bytes(binary.read())
    except (KeyError, tarfile.TarError) as error:
        raise HostError(f"{url} does not hold {name}") from error
    target.chmod(0o755)


@dataclass(frozen=True)
class Dependencies:
    """The guest kernel, the base disk and the VMM, in `deps_path`."""

    settings: Settings

    @property
    def kernel(self) -> Kernel:
        """Debian's kernel for the guests' architecture."""
        return Kernel(self.settings.deps_path / kernel_package(self.settings.machine.architecture))

    @property
    def base_layer(self) -> Path:
        """The disk of the `base` template."""
        machine = self.settings.machine
        name = f"base-{_BASE_REVISION}-{machine.architecture}-{machine.disk_size_mib}"
        return self.settings.deps_path / name / "disk.layer"

    @property
    def are_present(self) -> bool:
        """Whether the kernel and the base disk have been fetched."""
        return os.path.exists(self.kernel.directory) and os.path.exists(self.base_layer)

    @property
    def _lacks_firecracker(self) -> bool:
        settings = self.settings
        is_wanted = settings.vmm.driver != "qemu" and not why_not_kvm(settings)
        is_here = settings.firecracker.binary_path or downloaded_binary(settings).exists()
        return is_wanted and not is_here

    @property
    def _lacks_emulator(self) -> bool:
        settings, accelerator = self.settings, self.settings.qemu.accelerator
        is_wanted = accelerator == "tcg" or (accelerator == "auto" and bool(why_not_kvm(settings)))
        is_here = settings.qemu.binary_path or os.path.exists(downloaded_emulator(settings))
        can_fetch = bool(probes.find_program("mmdebstrap"))
        return is_wanted and settings.vmm.driver != "firecracker" and can_fetch and not is_here

    def _fetch_emulator(self, source: tools.Source, progress: tools.Progress) -> None:
        progress("Fetching the emulator")
        try:
            with durable.creating(downloaded_emulator(self.settings).parent) as target:
                tools.with_tree(target, fetch_emulator, source, progress)
        except HostError as error:
            log.warning("%s\nThe host's own QEMU is used, and the next start tries again", error)

    def _fetch_firecracker(self, progress: tools.Progress) -> None:
        settings = self.settings
        progress(f"Downloading Firecracker {RELEASE}")
        try:
            with durable.creating(downloaded_binary(settings)) as target:
                url = settings.firecracker.releases_url
                _download_firecracker(target, url, settings.machine.architecture)
        except HostError as error:
            if settings.vmm.driver == "firecracker":
                raise
            log.warning("%s; QEMU is used, and the next start tries again", error)

    def fetch(self, progress: tools.Progress) -> None:
        """Fetch what is missing. It blocks."""
        if self.are_present and not self._lacks_firecracker and not self._lacks_emulator:
            return
        settings = self.settings
        source = tools.Source.of(settings.machine.architecture, settings.debian)
        settings.deps_path.mkdir(0o700, parents=True, exist_ok=True)
        with durable.locked(settings.deps_path, wait=True):
            if self._lacks_firecracker:
                self._fetch_firecracker(progress)
            if not self.kernel.directory.exists():
                progress("Fetching the guest kernel")
                with durable.creating(self.kernel.directory) as target:
                    tools.with_tree(target, _fetch_kernel, source, progress)
            if not self.base_layer.exists():
                progress("Building the base image")
                with durable.creating(self.base_layer.parent) as target:
                    size = settings.machine.disk_size_mib
                    tools.with_tree(target, _build_base_disk, size, source, progress)
            if self._lacks_emulator:
                self._fetch_emulator(source, progress)

    def write_boot_files(self) -> BootFiles:
        """Write the initramfs, and return it with the kernel.

        A kernel that the user names must have its drivers built in.
        """
        own = self.settings.kernel.image_path
        # The VMM reads it, under a uid of its own unless there is only one.
        reader = stat.S_IRUSR if probes.is_rootless() else stat.S_IROTH
        if own and not (own.is_file() and own.stat().st_mode & reader):
            raise ConfigError(f"kernel.image_path: {own} is not a file that every user may read")
        initramfs = self.settings.runtime_path / "initramfs"
        modules = [] if own else self.kernel.boot_modules
        initramfs.write_bytes(make_initramfs(self.settings.machine.architecture, modules))
        initramfs.chmod(0o644)
        return BootFiles(own or self.kernel.image, initramfs)

    def fingerprint(self, files: BootFiles) -> str:
        """Return a hash that changes when the `base` template should be built again."""
        digest = hashlib.sha256(files.initramfs.read_bytes())
        for path in (files.kernel, self.base_layer):
            status = path.stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        return digest.hexdigest()
