"""Names of images, as Docker reads them."""

import re
from dataclasses import dataclass

from agentenv.errors import ImageError

DOCKER_HUB = "docker.io"

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::\d{1,5})?")
_REST = re.compile(
    rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII
)
_MAX_LENGTH = 500


@dataclass(frozen=True)
class Reference:
    """The full name of an image."""

    registry: str
    repository: str
    # A tag or a digest.
    version: str

    @property
    def is_digest(self) -> bool:
        """Whether the version is a digest, and not a tag."""
        return ":" in self.version

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if self.is_digest else ':'}{self.version}"


def canonical_host(host: str) -> str:
    """Return a registry's name in lower case, with one name for Docker Hub."""
    host = host.lower()
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def parse(text: str, default_registry: str = DOCKER_HUB) -> Reference:
    """Complete an image's name as Docker does, or raise ImageError."""
    registry, slash, rest = text.partition("/")
    if not slash or not (registry == "localhost" or re.search("[.:]", registry)):
        # The default may have a project's path after its host.
        registry, _, rest = f"{default_registry.rstrip('/')}/{text}".partition("/")
    found = _REST.fullmatch(rest) if len(text) <= _MAX_LENGTH else None
    if not found or not _HOST.fullmatch(registry):
        raise ImageError(
            f"{text[:200]!r} is not an image's name: use [registry/]name[:tag][@sha256:digest],"
            " with the name in lower case"
        )
    registry, repository = canonical_host(registry), found[1]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, found[3] or found[2] or "latest")
