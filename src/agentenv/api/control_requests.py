"""What the control plane accepts. A field that would not be honoured is refused by name."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, field_validator

from agentenv.api.bodies import Environment, StrictBody, Text
from agentenv.config import LARGEST_DISK_MIB
from agentenv.errors import InvalidRequest, Unsupported
from agentenv.templates.sizes import Attachment, Shape

MOST_FORKS = 100
MOST_DRIVES = 16
LONGEST_TIMEOUT = 365 * 24 * 3600
# What execve takes for one variable, its name included.
_LARGEST_VARIABLE = 128 * 1024 - 2

Seconds = Annotated[int, Field(ge=0, le=LONGEST_TIMEOUT)]
DiskSize = Annotated[int | None, Field(alias="diskSizeMB", ge=1024, le=LARGEST_DISK_MIB)]


def _refuse(features: dict[str, object]) -> None:
    for name, is_asked_for in features.items():
        if is_asked_for:
            raise Unsupported(name)


class AutoResume(StrictBody):
    enabled: bool = False


class CreateRequest(StrictBody):
    template_id: Annotated[Text, Field(alias="templateID")] = "base"
    timeout: Seconds = 300
    metadata: dict[Text, Text] | None = None
    env_vars: Environment | None = None
    cpu_count: int | None = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB")] = None
    # These two are not E2B's. Without memory, the template's disk is booted.
    disk_size_mb: DiskSize = None
    memory: bool = True
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: int | None = None
    allow_internet_access: Annotated[bool | None, Field(alias="allow_internet_access")] = None
    network: dict[str, Any] | None = None
    volume_mounts: list[Any] | None = None
    mcp: dict[str, Any] | None = None
    iam: dict[str, Any] | None = None

    @field_validator("env_vars")
    @classmethod
    def _check_sizes(cls, variables: dict[str, str] | None) -> dict[str, str] | None:
        for name, value in (variables or {}).items():
            if len(name.encode()) + len(value.encode()) > _LARGEST_VARIABLE:
                raise ValueError(f"{name[:100]} is over Linux's limit of 128 KiB")
        return variables

    @property
    def shape(self) -> Shape:
        return Shape(self.cpu_count, self.memory_mb, self.disk_size_mb)

    def refuse_unsupported(self) -> None:
        _refuse(
            {f"network.{key}": value is not None for key, value in (self.network or {}).items()}
        )
        _refuse(
            {
                "allow_internet_access: true": self.allow_internet_access,
                "autoPauseMemory: false": not self.auto_pause_memory,
                "autoResume": self.auto_resume and self.auto_resume.enabled,
                "pausedRetentionSeconds": self.paused_retention_seconds is not None,
                "volumeMounts": self.volume_mounts,
                "mcp": self.mcp is not None,
                "iam": self.iam,
            }
        )


class DriveSource(StrictBody):
    image: Text


class AttachedDrive(StrictBody):
    drive_id: Annotated[str, Field(alias="driveID", pattern=r"^[\w-]{1,64}$")]
    source: DriveSource
    read_only: bool = True
    mount_path: Annotated[Text | None, Field(pattern="^/.*[^/]", max_length=1000)] = None
    sub_path: Annotated[Text, Field(max_length=1000)] = ""
    disk_size_mb: DiskSize = None

    def attachment(self) -> Attachment:
        mount_path = self.mount_path or f"/mnt/{self.drive_id}"
        if ".." in f"{mount_path}/{self.sub_path}".split("/"):
            raise InvalidRequest(f"a path of drive {self.drive_id} has '..' in it")
        image, size = self.source.image, self.disk_size_mb
        return Attachment(image, self.read_only, self.sub_path, mount_path, size)


class ColdRequest(CreateRequest):
    """AgentENV's create from an image."""

    image: Text
    timeout: Seconds = 15
    auto_pause: bool = True
    allow_internet_access: bool | None = None
    extra_boot_args: Annotated[str, Field(pattern=r"^[ !#-~]*$", max_length=1000)] = ""
    attached_drives: Annotated[list[AttachedDrive], Field(max_length=MOST_DRIVES)] = Field(
        default_factory=list
    )

    def cold_shape(self, allowed_arguments: tuple[str, ...]) -> Shape:
        for word in self.extra_boot_args.split():
            if not word.startswith(allowed_arguments):
                setting = "firecracker.allowed_extra_boot_args_prefixes"
                raise InvalidRequest(f"extraBootArgs: {word!r} is not allowed by {setting}")
        attachments = [drive.attachment() for drive in self.attached_drives]
        if len({each.mount_path for each in attachments}) < len(attachments):
            raise InvalidRequest("two attachedDrives have the same mountPath")
        return replace(self.shape, kernel_arguments=self.extra_boot_args, attachments=attachments)


class ConnectRequest(StrictBody):
    timeout: Seconds = 300
    memory: bool = True


class TimeoutRequest(StrictBody):
    timeout: Seconds


class PauseRequest(StrictBody):
    memory: bool = True
    require_healthy_guest: bool = False

    def refuse_unsupported(self) -> None:
        _refuse(
            {
                "memory: false (a pause of the disk alone)": not self.memory,
                "requireHealthyGuest": self.require_healthy_guest,
            }
        )


class ForkRequest(StrictBody):
    count: Annotated[int, Field(ge=1, le=MOST_FORKS)] = 1
    timeout: Seconds = 15


class SnapshotRequest(StrictBody):
    name: Text | None = None
    memory: bool = True

    def refuse_unsupported(self) -> None:
        _refuse({"memory: false (a snapshot of the disk alone)": not self.memory})
