"""What a guest is given beside its snapshot: volumes, a proxy's address and certificates."""

import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

from agentenv.config import NetworkSettings
from agentenv.errors import ConfigError, prefix_errors
from agentenv.runtime.guest import files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Request
from agentenv.runtime.network.rules import PROXY_PORT
from agentenv.runtime.network.slot import WORKLOAD
from agentenv.runtime.records import Mount
from agentenv.runtime.volumes.nfs import MOUNT_OPTIONS

# The bundle is kept in memory, so that no export of the disk has it.
_BUNDLE = "/dev/aenv-certificates.pem"
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
)


@functools.cache
def certificates(path: Path) -> bytes:
    """Return the certificates that the host trusts, followed by the operator's in `path`."""
    try:
        own = path.read_text(encoding="utf-8-sig")
        ssl.create_default_context(cadata=own)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a readable file of PEM certificates: {error}") from None
    if "PRIVATE KEY" in own:
        raise ConfigError(
            f"{path} holds a private key, which guests must not be given;"
            " keep only certificates in that file"
        )
    with contextlib.suppress(OSError):
        own = Path("/etc/ssl/certs/ca-certificates.crt").read_text() + own
    return own.encode()


def variables(settings: NetworkSettings) -> dict[str, str]:
    """Return the variables that point a guest's programs to the proxy and the certificates."""
    found = dict.fromkeys(_BUNDLE_VARIABLES if settings.ca_certificates_path else (), _BUNDLE)
    if settings.proxy_url:
        opened = (str(place).removesuffix("/32") for place, _ in settings.egress.opened)
        direct = ",".join(("localhost", "127.0.0.1", "::1", *opened, *settings.no_proxy))
        proxy = f"http://{WORKLOAD.host_address}:{PROXY_PORT}"
        for name, value in (("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", direct)):
            found[name] = found[name.upper()] = value
    return found


async def install_certificates(envd: EnvdClient, path: Path) -> None:
    """Write the bundle of certificates into a guest."""

    async def content() -> AsyncIterator[bytes]:
        yield certificates(path)

    await files.write(envd, "root", _BUNDLE, content())


async def mount(envd: EnvdClient, mounts: Iterable[Mount]) -> None:
    """Mount volumes in a guest."""
    for each in mounts:
        with prefix_errors(f"volume {each.name}"):
            source = f"{WORKLOAD.host_address}:/{each.volume_id}"
            await envd.call(Request.MOUNT_REMOTE, source, each.path, MOUNT_OPTIONS)
