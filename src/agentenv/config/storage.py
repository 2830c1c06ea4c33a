"""The settings of snapshots, the repository and peers."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from agentenv.config.section import Section, Words, check_each, check_ip_address
from agentenv.config.validation import explained

Durability = Literal["usable", "durable", "published"]
Gibibytes = Annotated[float, Field(ge=0.125, le=10**7)]
Secret = Annotated[str | None, Field(min_length=1, repr=False)]


class PosixSettings(Section):
    """A repository in a directory."""

    snapshot_store: Path | None = None


class OssSettings(Section):
    """A repository in an S3 bucket."""

    endpoint: Annotated[
        str | None,
        Field(pattern=r"^https?://[\w.:\[\]-]+/?$"),
        explained("must be a URL with no path, such as https://s3.example.com:9000"),
    ] = None
    bucket: Annotated[
        str,
        Field(pattern=r"^[\w.-]*$"),
        explained("must be only the bucket's name, such as my-snapshots"),
    ] = ""
    region: str | None = None
    prefix: str = ""
    addressing_style: Literal["auto", "path", "virtual"] = "auto"
    access_key_id: Secret = None
    access_key_secret: Secret = None
    security_token: Secret = None
    credential_process: Secret = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if bool(self.access_key_id) != bool(self.access_key_secret):
            raise ValueError("set both access_key_id and access_key_secret, or neither")
        return self


class BackendSettings(Section):
    """The places where a repository can be."""

    posix_fs: PosixSettings = PosixSettings()
    oss: OssSettings = OssSettings()


def _check_socket(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError("must be ADDRESS:PORT, such as 10.0.0.5:7842")
    check_ip_address(host.strip("[]"))
    return text


class PeerSettings(Section):
    """Fetching layers from other nodes."""

    enabled: bool = False
    listen_addr: Annotated[str, AfterValidator(_check_socket)] = "0.0.0.0:0"
    advertise_addrs: Annotated[Words, check_each(_check_socket)] = ()
    timeout_secs: Annotated[float, Field(gt=0)] = 2


class SnapshotSettings(Section):
    """How snapshots are taken, published, cached and collected."""

    wait_for: Durability = "durable"
    repository_backend: Literal["posix_fs", "oss"] = "posix_fs"
    publish_delay_secs: Annotated[float, Field(ge=0, le=10**9)] = 5
    cache_max_size_gb: Gibibytes | None = None
    fetch_patience_secs: Annotated[float, Field(ge=0)] = 300
    expiry_secs: Annotated[int | None, Field(ge=1, le=10**10)] = None
    gc_interval_secs: Annotated[float, Field(ge=0, le=10**9)] = 3600
    forget_nodes_days: Annotated[float, Field(ge=1, le=36500)] = 30
    copy_limit_mib: Annotated[int | None, Field(ge=0)] = None
    overlay_limit_mib: Annotated[int, Field(ge=0)] = 48
    max_depth: Annotated[int, Field(ge=2, le=100)] = 12
