"""What is fetched once and then needs no network. Several homes can share the directory."""

import hashlib
import http.client
import io
import logging
import os
import stat
import tarfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from agentenv.config import Settings
from agentenv.errors import ConfigError, HostError
from agentenv.host import durable, probes
from agentenv.runtime.vmm.drivers import why_not_kvm
from agentenv.runtime.vmm.firecracker_machine import RELEASE, downloaded_binary
from agentenv.runtime.vmm.interface import BootFiles
from agentenv.templates.dependencies import debian, tools
from agentenv.templates.dependencies.kernel import Kernel, fetch_kernel, make_initramfs, package_for

log = logging.getLogger(__name__)

_SILENCE_TIMEOUT_SECONDS = 30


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
    published = _download(f"{url}.sha256.txt")[:64].decode(errors="replace")
    archive = _download(url)
    actual = hashlib.sha256(archive).hexdigest()
    if actual != published:
        raise HostError(f"{url} has the checksum {actual}, and the published one is {published!r}")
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
    """The guest kernel, the base disk and Firecracker, in `deps_path`."""

    settings: Settings

    @property
    def kernel(self) -> Kernel:
        """Debian's kernel for the guests' architecture."""
        return Kernel(self.settings.deps_path / package_for(self.settings.machine.architecture))

    @property
    def base_layer(self) -> Path:
        """The disk of the `base` template."""
        machine = self.settings.machine
        name = f"base-{debian.REVISION}-{machine.architecture}-{machine.disk_size_mib}"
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
            log.warning("%s; QEMU is used until `aenv setup` gets Firecracker", error)

    def fetch(self, progress: tools.Progress, *, again: bool = False) -> None:
        """Fetch what is missing. It blocks.

        Firecracker is optional, so once the rest is here, it is tried only with `again`.
        """
        if self.are_present and not (again and self._lacks_firecracker):
            return
        settings = self.settings
        source = tools.Source(settings.machine.architecture, settings.debian.mirror)
        settings.deps_path.mkdir(0o700, parents=True, exist_ok=True)
        with durable.locked(settings.deps_path, wait=True):
            if self._lacks_firecracker:
                self._fetch_firecracker(progress)
            if not self.kernel.directory.exists():
                progress("Fetching the guest kernel")
                with durable.creating(self.kernel.directory) as target:
                    fetch_kernel(target, source, progress)
            if not self.base_layer.exists():
                progress("Building the base image")
                with durable.creating(self.base_layer.parent) as target:
                    size = settings.machine.disk_size_mib
                    debian.build_base_disk(target, size, source, progress)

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
