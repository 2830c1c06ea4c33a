"""What a sandbox was asked to be, beyond its template and its size."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from agentenv.network.policy import Policy


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Ingress(_Frozen):
    """For its ports, envd's aside."""

    is_public: bool = True
    reaches_loopback: bool = True
    host_mask: str | None = None
    tls_ports: tuple[int, ...] = ()


class Mount(_Frozen):
    volume_id: str
    name: str
    path: str


class Options(_Frozen):
    policy: Policy = Policy()
    ingress: Ingress = Ingress()
    # Whether envd's port asks for the access token.
    is_secure: bool = True
    # For how long traffic wakes it, or 0 if it does not.
    wake_seconds: int = 0
    # At its timeout.
    pause_keeps_memory: bool = True
    # How long it may be idle before it hibernates. 0 for ever, and None as the server has it.
    hibernate_seconds: float | None = None
    retention_seconds: int | None = None
    mounts: tuple[Mount, ...] = ()
    extension: dict[str, Any] = Field(default_factory=dict)
