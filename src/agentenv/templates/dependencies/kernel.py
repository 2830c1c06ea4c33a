"""What a guest boots: Debian's cloud kernel, unpacked from its package, and an initramfs."""

import lzma
import stat
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cramjam

from agentenv.errors import HostError
from agentenv.host.programs import ARCHITECTURES, native_program
from agentenv.templates.dependencies import tools

# What it takes to reach the disks and the host, and to give freed memory back.
_BOOT_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon")
_MODULES_DISK_MIB = 256


def package_for(architecture: str) -> str:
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


def fetch_kernel(target: Path, source: tools.Source, progress: tools.Progress) -> None:
    """Download and unpack the kernel into the new directory `target`."""
    target.mkdir()
    tools.with_tree(target, lambda root: _fetch(root, target, source, progress))


def _fetch(root: Path, target: Path, source: tools.Source, progress: tools.Progress) -> None:
    options = ["--variant=extract", f"--include={package_for(source.architecture)}"]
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
