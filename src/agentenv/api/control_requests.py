"""What the control plane accepts. A field that would not be honoured is refused by name."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, field_validator

from agentenv.api.bodies import Body, Environment, Text
from agentenv.errors import Unsupported

MOST_FORKS = 100
LONGEST_TIMEOUT = 365 * 24 * 3600
# What execve takes for one variable, its name included.
_LARGEST_VARIABLE = 128 * 1024 - 2

Seconds = Annotated[int, Field(ge=0, le=LONGEST_TIMEOUT)]


class _Request(Body):
    model_config = ConfigDict(extra="forbid", strict=True)


def _refuse(features: dict[str, object]) -> None:
    for name, is_asked_for in features.items():
        if is_asked_for:
            raise Unsupported(name)


class AutoResume(_Request):
    enabled: bool = False


class CreateRequest(_Request):
    template_id: Annotated[Text, Field(alias="templateID")] = "base"
    timeout: Seconds = 300
    metadata: dict[Text, Text] | None = None
    env_vars: Environment | None = None
    cpu_count: int | None = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB")] = None
    # Not E2B's: false boots the template's disk.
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


class ConnectRequest(_Request):
    timeout: Seconds = 300
    memory: bool = True


class TimeoutRequest(_Request):
    timeout: Seconds


class PauseRequest(_Request):
    memory: bool = True
    require_healthy_guest: bool = False

    def refuse_unsupported(self) -> None:
        _refuse(
            {
                "memory: false (a pause of the disk alone)": not self.memory,
                "requireHealthyGuest": self.require_healthy_guest,
            }
        )


class ForkRequest(_Request):
    count: Annotated[int, Field(ge=1, le=MOST_FORKS)] = 1
    timeout: Seconds = 15


class SnapshotRequest(_Request):
    name: Text | None = None
    memory: bool = True

    def refuse_unsupported(self) -> None:
        _refuse({"memory: false (a snapshot of the disk alone)": not self.memory})
