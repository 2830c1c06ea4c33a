"""The guest's kernel: Debian's cloud kernel, unpacked from its package."""

import lzma
import shutil
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cramjam

from agentenv.errors import HostError
from agentenv.images import tools

PACKAGE = "linux-image-6.12-cloud-amd64"

# What it takes to reach the disks and the host.
_BOOT_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net")
_MODULES_DISK_MIB = 256


@dataclass(frozen=True)
class Kernel:
    directory: Path

    @property
    def image(self) -> Path:
        return self.directory / "vmlinux"

    @property
    def modules_layer(self) -> Path:
        return self.directory / "modules.layer"

    @property
    def release(self) -> str:
        return (self.directory / "release").read_text()

    @property
    def boot_modules(self) -> list[Path]:
        """In the order that they load in."""
        return sorted(self.directory.glob("*.ko"))


def unpack_bzimage(image: bytes) -> bytes:
    """The ELF inside. Booting that spares the guest from decompressing itself."""
    if image[0x202:0x206] != b"HdrS":
        raise HostError("the kernel is not a bzImage")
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
    """May repeat a module. One that is built in is not listed at all."""
    needs = {}
    for line in (modules / "modules.dep").read_text().splitlines():
        path, _, rest = line.partition(":")
        needs[Path(path).name.partition(".")[0]] = [*reversed(rest.split()), path]
    for name in _BOOT_MODULES:
        yield from needs.get(name, [])


def fetch_kernel(target: Path, mirror: str | None, progress: tools.Progress) -> None:
    root = target / "root"
    target.mkdir()
    tools.bootstrap(root, ["--variant=extract", f"--include={PACKAGE}"], mirror, progress)
    progress("  unpacking the kernel and its modules")
    (packed,) = root.glob("boot/vmlinuz-*")
    release = packed.name.removeprefix("vmlinuz-")
    kernel, modules = Kernel(target), root / "lib" / "modules" / release
    kernel.image.write_bytes(unpack_bzimage(packed.read_bytes()))
    (target / "release").write_text(release)
    tools.run("depmod", ["-b", root, release])
    for number, path in enumerate(dict.fromkeys(_load_order(modules))):
        content = (modules / path).read_bytes()
        name = f"{number:02}-{Path(path).name.removesuffix('.xz')}"
        (target / name).write_bytes(lzma.decompress(content) if path.endswith(".xz") else content)
    options = ["-O", "^has_journal"]
    tools.layer_from_directory(modules, kernel.modules_layer, _MODULES_DISK_MIB, options)
    shutil.rmtree(root)
