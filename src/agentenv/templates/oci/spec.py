"""The documents that describe an image, in OCI's forms and Docker's."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import BaseModel, Field, ValidationError

from agentenv.config.validation import explained, reason_for
from agentenv.errors import ImageError
from agentenv.storage.snapshots.manifest import DEFAULT_PATH, GuestDefaults

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
GZIP_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"
ACCEPTED = (
    INDEX,
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
NAME = "org.opencontainers.image.ref.name"
OVERLAYBD = "containerd.io/snapshot/overlaybd/"
MAX_DOCUMENT_BYTES = 8 << 20

_MAX_INDEX_DEPTH = 4
_MAX_LAYERS = 255

M = TypeVar("M", bound=BaseModel)
Digest = Annotated[
    str,
    Field(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$"),
    explained("must be sha256: and 64 hexadecimal digits, or sha512: and 128"),
]


class Platform(BaseModel):
    """An image's operating system and architecture. An empty one matches any."""

    os: str = ""
    architecture: str = ""

    def fits(self, architecture: str) -> bool:
        """Tell whether Linux guests of this architecture can run the image."""
        return self.os in ("", "linux") and self.architecture in ("", architecture)

    def __str__(self) -> str:
        return repr(f"{self.os}/{self.architecture}"[:100])


class Descriptor(BaseModel):
    """A reference to a blob."""

    digest: Digest
    size: Annotated[int, Field(ge=0)]
    media_type: str = Field(default="", alias="mediaType")
    platform: Platform | None = None
    annotations: dict[str, str] | None = None

    def annotation(self, key: str) -> str:
        """Return an annotation, or "" if there is none."""
        return (self.annotations or {}).get(key, "")


class Manifest(BaseModel):
    """An image's manifest, or an index of manifests."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: Annotated[list[Descriptor], Field(max_length=_MAX_LAYERS)] | None = None


class Description(BaseModel):
    """The part of an image's configuration that only its containers use."""

    labels: dict[str, str | None] | None = Field(default=None, alias="Labels")
    ports: dict[str, Any] | None = Field(default=None, alias="ExposedPorts")
    volumes: dict[str, Any] | None = Field(default=None, alias="Volumes")
    stop_signal: str | None = Field(default=None, alias="StopSignal")
    health_check: dict[str, Any] | None = Field(default=None, alias="Healthcheck")

    def fields(self) -> dict[str, Any]:
        """Return those that are set, under Docker's names."""
        everything = self.model_dump(by_alias=True, include=set(Description.model_fields))
        return {name: value for name, value in everything.items() if value}


class Runtime(Description):
    """The part of an image's configuration that applies to its commands."""

    user: str | None = Field(default=None, alias="User")
    environment: list[str] | None = Field(default=None, alias="Env")
    workdir: str | None = Field(default=None, alias="WorkingDir")
    entrypoint: list[str] | None = Field(default=None, alias="Entrypoint")
    command: list[str] | None = Field(default=None, alias="Cmd")
    shell: list[str] | None = Field(default=None, alias="Shell")
    triggers: list[str] | None = Field(default=None, alias="OnBuild")

    def defaults(self) -> GuestDefaults:
        """Return what commands start with. The user is empty if the image names none."""
        pairs = [entry.partition("=") for entry in self.environment or ()]
        return GuestDefaults(
            user=self.user or "",
            workdir=f"/{self.workdir.lstrip('/')}" if self.workdir else "~",
            environment={"PATH": DEFAULT_PATH} | {name: value for name, _, value in pairs if name},
            entrypoint=tuple(self.entrypoint or ()),
            command=tuple(self.command or ()),
            shell=tuple(self.shell or ()),
            triggers=tuple(self.triggers or ()),
            description=self.fields(),
        )


def runtime_of(defaults: GuestDefaults) -> dict[str, Any]:
    """Return what `Runtime` is read from, for a disk that has these defaults."""
    return {
        "User": defaults.user,
        "Env": [f"{name}={value}" for name, value in defaults.environment.items()],
        "WorkingDir": "" if defaults.workdir == "~" else defaults.workdir,
        "Entrypoint": defaults.entrypoint or None,
        "Cmd": defaults.command or None,
        "Shell": defaults.shell or None,
        "OnBuild": defaults.triggers or None,
        **defaults.description,
    }


class RootFs(BaseModel):
    """The digests of an image's uncompressed layers."""

    diff_ids: list[Digest] | None = None


class Config(Platform):
    """An image's configuration."""

    config: Runtime | None = None
    rootfs: RootFs

    def defaults(self) -> GuestDefaults:
        """Return what commands start with. The user is empty if the image names none."""
        return (self.config or Runtime()).defaults()


@dataclass(frozen=True)
class Image:
    """An image's configuration and its layers, from the bottom up."""

    config: Config
    layers: Sequence[Descriptor]
    # Its name with its digest, if it is a registry's.
    name: str | None = None

    @property
    def diff_ids(self) -> Sequence[str]:
        """The digest of each layer, uncompressed."""
        return self.config.rootfs.diff_ids or ()


# What `FROM scratch` means.
EMPTY_IMAGE = Image(Config(rootfs=RootFs()), ())


class Source(Protocol):
    """The place where one image is. Whatever it returns has been checked against its digest."""

    async def image(self, architecture: str) -> Image:
        """Read the description of the image for this architecture."""

    async def download(self, layer: Descriptor, path: Path) -> None:
        """Put a layer in a new file."""


def digest_of(data: bytes) -> str:
    """Return the SHA-256 digest of some bytes, in OCI's form."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Verifier:
    """A check of a blob's size and digest as it is read."""

    def __init__(self, blob: Descriptor) -> None:
        self._blob = blob
        self._hash = hashlib.new(blob.digest.partition(":")[0])
        self._size = 0

    def add(self, data: bytes) -> bytes:
        """Count the next bytes and return them, or raise if the blob is too long."""
        self._hash.update(data)
        self._size += len(data)
        if self._size > self._blob.size:
            raise ImageError(f"blob {self._blob.digest} is longer than its {self._blob.size} bytes")
        return data

    def finish(self) -> None:
        """Raise ImageError if the blob is short or has another digest."""
        blob = self._blob
        if self._size < blob.size:
            raise ImageError(f"blob {blob.digest} is cut short: {self._size} of {blob.size} bytes")
        actual = f"{self._hash.name}:{self._hash.hexdigest()}"
        if actual != blob.digest:
            raise ImageError(f"blob {blob.digest} is damaged: its content has the digest {actual}")


def parse(model: type[M], document: bytes, what: str) -> M:
    """Parse a JSON document, or raise an ImageError that calls it `what`."""
    try:
        return model.model_validate_json(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))[:100]
        subject = repr(place) if place else "it"
        raise ImageError(f"its {what} is malformed: {subject} {reason_for(problem)}") from None


def checked(config: Config, layers: Sequence[Descriptor], architecture: str) -> Image:
    """Return an image, if it is for this architecture and its layers match its configuration."""
    if not config.fits(architecture):
        raise ImageError(f"its platform is {config}, and guests here are 'linux/{architecture}'")
    image = Image(config, layers)
    if len(image.diff_ids) != len(layers):
        raise ImageError("its manifest and its configuration disagree on the number of layers")
    return image


async def resolve(
    manifest: Manifest, read: Callable[[Descriptor, bool], Awaitable[bytes]], architecture: str
) -> Image:
    """Follow indexes down to the image for this architecture.

    `read` fetches a document, and is told whether that is a manifest.
    """

    async def document(blob: Descriptor, is_manifest: bool) -> bytes:
        if blob.size > MAX_DOCUMENT_BYTES:
            raise ImageError(f"document {blob.digest} is over {MAX_DOCUMENT_BYTES} bytes")
        verifier = Verifier(blob)
        data = verifier.add(await read(blob, is_manifest))
        verifier.finish()
        return data

    for _ in range(_MAX_INDEX_DEPTH):
        if manifest.manifests is not None:
            offered = [(each.platform or Platform(), each) for each in manifest.manifests]
            fitting = [each for platform, each in offered if platform.fits(architecture)]
            if not fitting:
                platforms = ", ".join(str(platform) for platform, _ in offered[:20]) or "none"
                raise ImageError(
                    f"it lacks the platform 'linux/{architecture}'; it has {platforms}"
                )
            manifest = parse(Manifest, await document(fitting[0], True), "manifest")
    if manifest.config is None:
        raise ImageError("its manifest is neither OCI's nor Docker's schema 2")
    config = parse(Config, await document(manifest.config, False), "configuration")
    return checked(config, manifest.layers or (), architecture)
