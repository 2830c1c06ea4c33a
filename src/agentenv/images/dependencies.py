"""What is fetched once and then needs no network. Several homes can share the directory."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from agentenv.config import Settings
from agentenv.errors import ConfigError
from agentenv.host import durable
from agentenv.images import debian, tools
from agentenv.images.initramfs import make_initramfs
from agentenv.images.kernel import PACKAGE, Kernel, fetch_kernel
from agentenv.vmm.interface import BootFiles


@dataclass(frozen=True)
class Dependencies:
    settings: Settings

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.settings.deps_path / PACKAGE)

    @property
    def base_layer(self) -> Path:
        size = self.settings.machine.disk_size_mib
        return self.settings.deps_path / f"base-{debian.REVISION}-{size}" / "disk.layer"

    @property
    def are_present(self) -> bool:
        return os.path.exists(self.kernel.directory) and os.path.exists(self.base_layer)

    def fetch(self, progress: tools.Progress) -> None:
        """Blocks, and does only what is missing."""
        if self.are_present:
            return
        settings = self.settings
        settings.deps_path.mkdir(0o700, parents=True, exist_ok=True)
        with durable.locked(settings.deps_path, wait=True):
            if not self.kernel.directory.exists():
                progress("Fetching the guest kernel")
                with durable.creating(self.kernel.directory) as target:
                    fetch_kernel(target, settings.debian.mirror, progress)
            if not self.base_layer.exists():
                progress("Building the base image")
                with durable.creating(self.base_layer.parent) as target:
                    size = settings.machine.disk_size_mib
                    debian.build_base_disk(target, size, settings.debian.mirror, progress)

    def write_boot_files(self) -> BootFiles:
        """A kernel that the user names has its drivers built in."""
        own = self.settings.kernel.image_path
        if own and not own.is_file():
            raise ConfigError(f"kernel.image_path: {own} is not a file")
        initramfs = self.settings.runtime_path / "initramfs"
        initramfs.write_bytes(make_initramfs([] if own else self.kernel.boot_modules))
        return BootFiles(own or self.kernel.image, initramfs)

    def fingerprint(self, files: BootFiles) -> str:
        """Changes when the `base` template should be built again."""
        digest = hashlib.sha256(files.initramfs.read_bytes())
        for path in (files.kernel, self.base_layer):
            status = path.stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        return digest.hexdigest()
