"""What the routes for sandboxes accept. A field that would not be honoured is refused by name."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from agentenv.config import MAX_DISK_MIB, Settings
from agentenv.config.validation import explained
from agentenv.errors import InvalidRequest, Unsupported
from agentenv.runtime.forks import Child
from agentenv.runtime.guest.protocol import PORT
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.records import Ingress, Membership, Mount, SandboxOptions
from agentenv.server.http.bodies import Environment, StrictBody, Text
from agentenv.server.http.errors import invalid_input
from agentenv.storage.snapshots.manifest import Inheritance
from agentenv.templates.resolver import Attachment, ShapeRequest

MAX_FORKS = 100
MAX_DRIVES = 16
MAX_RULES = 1000
MAX_TIMEOUT_SECONDS = 365 * 24 * 3600
# What execve takes for one variable, its name included.
_MAX_VARIABLE_BYTES = 128 * 1024 - 2
_MIN_WAKE_SECONDS = 300

Seconds = Annotated[int, Field(ge=0, le=MAX_TIMEOUT_SECONDS)]
IdleSeconds = Annotated[float, Field(ge=0, le=MAX_TIMEOUT_SECONDS)] | None
DiskSize = Annotated[int | None, Field(alias="diskSizeMB", ge=1024, le=MAX_DISK_MIB)]
MemorySize = Annotated[int | None, Field(alias="memoryMB")]
MountPath = Annotated[
    Text,
    Field(pattern="^/.*[^/]", max_length=1000),
    explained("must be an absolute path other than /, as in /mnt/data"),
]
Rules = Annotated[list[Text], Field(max_length=MAX_RULES)] | None
Internet = Annotated[bool | None, Field(alias="allow_internet_access")]


def _check_sizes(variables: dict[str, str] | None) -> dict[str, str] | None:
    for name, value in (variables or {}).items():
        if len(name.encode()) + len(value.encode()) > _MAX_VARIABLE_BYTES:
            raise ValueError(
                f"{name[:100]} is over Linux's limit of 128 KiB; write so large a value to a file"
            )
    return variables


Variables = Annotated[Environment | None, AfterValidator(_check_sizes)]


def _refuse_unsupported(features: dict[str, object]) -> None:
    for name, is_asked_for in features.items():
        if is_asked_for:
            raise Unsupported(name)


class AutoResume(StrictBody):
    """Whether traffic resumes a paused sandbox."""

    enabled: bool = False


class Egress(StrictBody):
    """What a sandbox may reach."""

    allow_out: Rules = None
    deny_out: Rules = None
    dns_servers: list[Text] | None = None
    egress_proxy: dict[str, Any] | None = None
    rules: dict[str, Any] | None = None

    def policy(self, internet: bool | None) -> Policy:
        """Check the rules, and return them as a policy."""
        _refuse_unsupported({"network.egressProxy": self.egress_proxy, "network.rules": self.rules})
        # As in E2B, a DNS server is simply allowed. The guest's own resolver needs no rule.
        allow = (*(self.allow_out or ()), *(self.dns_servers or ()))
        try:
            return Policy(
                internet=internet is not False, allow=allow, deny=tuple(self.deny_out or ())
            )
        except ValidationError as error:
            raise invalid_input([{**each, "loc": ["network"]} for each in error.errors()]) from None


class NetworkUpdate(Egress):
    """A request to replace a sandbox's network policy."""

    allow_internet_access: Internet = None


class Network(Egress):
    """What a new sandbox may reach, and how its ports are reached."""

    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: Annotated[
        str | None,
        Field(pattern=r"^[!-~]{1,255}$"),
        explained("must be 1 to 255 ASCII characters with no space, as in localhost:${PORT}"),
    ] = None
    https_ports: list[Annotated[int, Field(ge=1, le=65535)]] | None = None

    def ingress(self, defaults: Ingress) -> Ingress:
        """Return the rules for reaching the sandbox's ports."""
        if PORT in (self.https_ports or ()):
            raise InvalidRequest(f"network.httpsPorts cannot hold envd's port, {PORT}")
        given = {
            "is_public": self.allow_public_traffic,
            "reaches_loopback": self.expose_localhost_ports,
            "host_mask": self.mask_request_host,
            "tls_ports": None if self.https_ports is None else tuple(self.https_ports),
        }
        changes = {name: value for name, value in given.items() if value is not None}
        return defaults.model_copy(update=changes)


class VolumeMount(StrictBody):
    """A volume, and where a sandbox is to have it."""

    name: Text
    path: MountPath

    def mount(self, volume_id: str) -> Mount:
        """Return the mount as a sandbox's record has it."""
        return Mount(volume_id=volume_id, name=self.name, path=posixpath.normpath(self.path))


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise ValueError("a name is up to 128 letters, digits, '_', '-' and '.'")
    return name


Name = Annotated[str, AfterValidator(_check_name)]


class GroupPlace(StrictBody):
    """The group that a sandbox is to be in, and what it is called there."""

    name: Name
    member: Name
    aliases: Annotated[list[Name], Field(max_length=100)] | None = None
    networks: Annotated[list[Name], Field(min_length=1, max_length=100)] | None = None
    closed: bool = False

    def membership(self) -> Membership:
        """Return the place, without the number that its group will give it."""
        return Membership(
            group=self.name,
            name=self.member,
            number=0,
            aliases=tuple(self.aliases or ()),
            networks=tuple(self.networks or ["default"]),
            is_closed=self.closed,
        )


class CreateRequest(StrictBody):
    """A request to create a sandbox from a template or a snapshot."""

    template_id: Annotated[Text, Field(alias="templateID")] = "base"
    timeout: Seconds = 300
    metadata: dict[Text, Text] | None = None
    env_vars: Variables = None
    cpu_count: int | None = None
    memory_mb: MemorySize = None
    # These two are not E2B's. Without memory, the template's disk is booted.
    disk_size_mb: DiskSize = None
    memory: bool = True
    secure: bool = True
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    hibernate_after_seconds: IdleSeconds = None
    allow_internet_access: Internet = None
    network: Network | None = None
    volume_mounts: Annotated[list[VolumeMount], Field(max_length=MAX_DRIVES)] | None = None
    custom_extension_params: dict[str, Any] | None = None
    # E2B has no such field.
    group: GroupPlace | None = None
    mcp: dict[str, Any] | None = None
    iam: dict[str, Any] | None = None

    @property
    def source(self) -> str:
        """The name of what the sandbox starts from."""
        return self.template_id

    def shape(self, settings: Settings) -> ShapeRequest:
        """Return the size and the drives that the sandbox is to have."""
        return ShapeRequest(self.cpu_count, self.memory_mb, self.disk_size_mb)

    def options(self, mounts: Sequence[Mount], settings: Settings) -> SandboxOptions:
        """Check the sandbox's options, and return them as its record has them."""
        _refuse_unsupported({"mcp": self.mcp is not None, "iam": self.iam})
        network = self.network or Network()
        wakes = self.auto_resume and self.auto_resume.enabled
        if wakes and not self.auto_pause_memory:
            raise InvalidRequest("autoResume needs autoPauseMemory: traffic never boots a sandbox")
        if len({mount.path for mount in mounts}) < len(mounts):
            raise InvalidRequest("two volumeMounts have the same path; give each its own")
        is_public = settings.sandbox.allow_public_traffic and not self.group
        return SandboxOptions(
            policy=network.policy(self.allow_internet_access),
            ingress=network.ingress(Ingress(is_public=is_public)),
            is_secure=self.secure,
            wake_seconds=max(_MIN_WAKE_SECONDS, self.timeout) if wakes else 0,
            pause_keeps_memory=self.auto_pause_memory,
            retention_seconds=self.paused_retention_seconds,
            hibernate_seconds=self.hibernate_after_seconds,
            mounts=tuple(mounts),
            extension=self.custom_extension_params or {},
        )

    @property
    def chooses_internet(self) -> bool:
        """Whether the client has said if the sandbox may reach the internet."""
        return self.allow_internet_access is not None

    def inheriting(self, options: SandboxOptions, earlier: Inheritance) -> SandboxOptions:
        """Return the options with a snapshot's network settings, where the request has none."""
        network = self.network or Network()
        rules = network.allow_out, network.deny_out, network.dns_servers
        has_policy = self.chooses_internet or any(each is not None for each in rules)
        policy = options.policy if has_policy else Policy.model_validate(earlier.policy)
        private = {"is_public": False} if self.group else {}
        ingress = network.ingress(Ingress.model_validate(earlier.ingress | private))
        return options.model_copy(update={"policy": policy, "ingress": ingress})


class CreateRequestV1(CreateRequest):
    """A request to create a sandbox, with the defaults of SDKs up to 2.45."""

    timeout: Seconds = 15

    @property
    def chooses_internet(self) -> bool:
        """Whether the client has forbidden the internet. Those SDKs allow it without being told."""
        return self.allow_internet_access is False


class DriveSource(StrictBody):
    """The image that a drive holds."""

    image: Text


class AttachedDrive(StrictBody):
    """An image that a sandbox is to have as a further drive."""

    drive_id: Annotated[
        str,
        Field(alias="driveID", pattern=r"^[\w-]{1,64}$"),
        explained("must be 1 to 64 letters, digits, '_' and '-', as in data-1"),
    ]
    source: DriveSource
    read_only: bool = True
    mount_path: MountPath | None = None
    sub_path: Annotated[Text, Field(max_length=1000)] = ""
    disk_size_mb: DiskSize = None

    def attachment(self) -> Attachment:
        """Check the drive's paths, and return it as templates have it."""
        mount_path = self.mount_path or f"/mnt/{self.drive_id}"
        if ".." in f"{mount_path}/{self.sub_path}".split("/"):
            raise InvalidRequest(
                f"a path of drive {self.drive_id} has '..' in it; write the path without it"
            )
        image = self.source.image
        return Attachment(image, self.read_only, self.sub_path, mount_path, self.disk_size_mb)


class ColdCreateRequest(CreateRequestV1):
    """A request to create a sandbox from an image, as AgentENV has it."""

    image: Text
    auto_pause: bool = True
    allow_internet_access: bool | None = None
    extra_boot_args: Annotated[
        str,
        Field(pattern=r"^[ !#-~]*$", max_length=1000),
        explained("must be printable ASCII with no double quote, as in loglevel=7"),
    ] = ""
    attached_drives: Annotated[list[AttachedDrive], Field(max_length=MAX_DRIVES)] | None = None

    @property
    def source(self) -> str:
        """The name of the image that the sandbox starts from."""
        return self.image

    def shape(self, settings: Settings) -> ShapeRequest:
        """Return the size, the drives and the kernel arguments that the sandbox is to have."""
        for word in self.extra_boot_args.split():
            if not word.startswith(settings.firecracker.allowed_extra_boot_args_prefixes):
                setting = "firecracker.allowed_extra_boot_args_prefixes"
                raise InvalidRequest(
                    f"extraBootArgs: {word!r} is not allowed by {setting};"
                    " ask the operator to add it there"
                )
        attachments = [drive.attachment() for drive in self.attached_drives or ()]
        if len({attached.mount_path for attached in attachments}) < len(attachments):
            raise InvalidRequest("two attachedDrives have the same mountPath; give each its own")
        shape = super().shape(settings)
        return replace(shape, kernel_arguments=self.extra_boot_args, attachments=attachments)


class ConnectRequest(StrictBody):
    """A request to connect. Without `memory`, a paused sandbox boots, and may change its size."""

    timeout: Seconds = 300
    memory: bool = True
    cpu_count: int | None = None
    memory_mb: MemorySize = None


class ResumeRequest(ConnectRequest):
    """A request to resume a paused sandbox."""

    timeout: Seconds = 15
    auto_pause: bool | None = None


class TimeoutRequest(StrictBody):
    """The seconds that a sandbox is to have left."""

    timeout: Seconds


class RefreshRequest(StrictBody):
    """The seconds that a sandbox is to have left at least."""

    duration: Annotated[int, Field(ge=0, le=3600)] = 15


class RetentionRequest(StrictBody):
    """For how long a paused sandbox is kept. Null is for ever."""

    paused_retention_seconds: Seconds | None


class HibernationRequest(StrictBody):
    """How long a sandbox may be idle. 0 is for ever, and null is the server's setting."""

    hibernate_after_seconds: IdleSeconds


class PauseRequest(StrictBody):
    """A request to pause. Without `memory`, only the disk is kept."""

    memory: bool = True
    require_healthy_guest: bool = False


class ForkAdditions(StrictBody):
    """What a fork gets on top of its parent's metadata and variables. E2B has no such fields."""

    metadata: dict[Text, Text] | None = None
    env_vars: Variables = None


class ForkRequest(ForkAdditions):
    """A request to start copies of a sandbox. `forks` has further additions, one for each."""

    count: Annotated[int, Field(ge=1, le=MAX_FORKS)] = 1
    timeout: Seconds = 15
    forks: Annotated[list[ForkAdditions], Field(min_length=1, max_length=MAX_FORKS)] | None = None

    def children(self) -> list[Child]:
        """Return what each fork is to have."""
        forks = self.forks or [ForkAdditions()] * self.count
        if "count" in self.model_fields_set and self.count != len(forks):
            raise InvalidRequest(
                f"count is {self.count}, but forks has {len(forks)} items; make them agree,"
                " or leave out count"
            )
        metadata, variables = self.metadata or {}, self.env_vars or {}
        return [
            Child(metadata | (each.metadata or {}), variables | (each.env_vars or {}))
            for each in forks
        ]


class RewindRequest(StrictBody):
    """A request to put a sandbox in a snapshot's state."""

    snapshot_id: Annotated[Text, Field(alias="snapshotID")]
    timeout: Seconds | None = None


Expiry = Annotated[int, Field(ge=1, le=10**10)] | None


class ExpiryRequest(StrictBody):
    """When a snapshot is to be deleted. Null is never."""

    expires_in_seconds: Expiry


class SnapshotRequest(StrictBody):
    """A request to take a snapshot. Without `memory`, only the disk is kept."""

    expires_in_seconds: Expiry = None
    name: Text | None = None
    memory: bool = True
    metadata: dict[Text, Text] | None = None
