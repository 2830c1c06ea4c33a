"""Firecracker's official release."""

import hashlib
import http.client
import io
import tarfile
import urllib.request
from pathlib import Path

from agentenv.errors import HostError
from agentenv.runtime.vmm.firecracker_machine import RELEASE

_SILENT_SECONDS = 30


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_SILENT_SECONDS) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HostError(f"cannot download {url}: {error}") from error


def fetch_firecracker(target: Path, releases_url: str, architecture: str) -> None:
    suffix = f"{RELEASE}-{architecture}"
    url = f"{releases_url.rstrip('/')}/{RELEASE}/firecracker-{suffix}.tgz"
    published = _download(f"{url}.sha256.txt")[:64].decode(errors="replace")
    archive = _download(url)
    if (actual := hashlib.sha256(archive).hexdigest()) != published:
        raise HostError(f"{url} has the checksum {actual}, and the published one is {published!r}")
    name = f"release-{suffix}/firecracker-{suffix}"
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            if (binary := members.extractfile(name)) is None:
                raise KeyError(name)
            target.write_bytes(binary.read())
    except (KeyError, tarfile.TarError) as error:
        raise HostError(f"{url} does not hold {name}") from error
    target.chmod(0o755)
