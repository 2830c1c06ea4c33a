"""Every setting, with its default and its checks. docs/configuration.md explains each."""

import logging
import os
import platform
import re
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    field_validator,
    model_validator,
)

from agentenv.config.section import Section, Words, check_each, check_ip_address
from agentenv.config.storage import BackendSettings, PeerSettings, SnapshotSettings
from agentenv.config.validation import explained

log = logging.getLogger(__name__)

DEFAULT_HOME = "/var/lib/aenv"
MOST_VCPUS = 64
MIN_MEMORY_MIB = 128
MAX_DISK_MIB = 4 * 1024 * 1024
# A batch system may give this process only a few of the host's.
CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _RateLimit(Section):
    """A limit on each sandbox's bandwidth."""

    enabled: bool = False
    bandwidth_bytes_per_sec: Annotated[int, Field(ge=0, le=10**12)] = 0

    @model_validator(mode="after")
    def _check_is_switched(self) -> Self:
        if self.model_fields_set and "enabled" not in self.model_fields_set:
            raise ValueError("set enabled too, to say whether this limit applies")
        return self

    @property
    def bytes_per_second(self) -> int:
        """The limit in force, or 0 for none."""
        return self.bandwidth_bytes_per_sec if self.enabled else 0


class DiskRateLimit(_RateLimit):
    """A limit on each sandbox's disk bandwidth and operations."""

    iops: Annotated[int, Field(ge=0, le=10**9)] = 0

    @property
    def operations_per_second(self) -> int:
        """The limit in force, or 0 for none."""
        return self.iops if self.enabled else 0


class NetworkRateLimit(_RateLimit):
    """A limit on each sandbox's network bandwidth, each way."""


class MachineSettings(Section):
    """The default size of a guest, its architecture and its rate limits."""

    vcpu_count: Annotated[int, Field(ge=1, le=MOST_VCPUS)] = 2
    mem_size_mib: Annotated[int, Field(ge=MIN_MEMORY_MIB)] = 1024
    disk_size_mib: Annotated[int, Field(ge=1024, le=MAX_DISK_MIB)] = 16384
    architecture: Annotated[
        str, Field(pattern="^(x86_64|aarch64)$"), explained("must be x86_64 or aarch64")
    ] = platform.machine()
    disk_rate_limit: DiskRateLimit = DiskRateLimit()
    network_rate_limit: NetworkRateLimit = NetworkRateLimit()


class VmmSettings(Section):
    """The choice of VMM, and the uids that VMMs run as."""

    driver: Literal["auto", "firecracker", "qemu"] = "auto"
    # systemd leaves the range from here unused.
    first_uid: Annotated[int, Field(ge=1, le=2**31 - 2**24)] = 0x7000_0000


class FirecrackerSettings(Section):
    """Where Firecracker comes from, how it takes snapshots, and its CPU template."""

    binary_path: Path | None = None
    releases_url: str = "https://github.com/firecracker-microvm/firecracker/releases/download"
    snapshot_route: Literal["auto", "diff"] = "auto"
    allowed_extra_boot_args_prefixes: Words = ()
    cpu_template: Literal["C3", "T2", "T2A", "T2CL", "T2S", "V1N1"] | None = None
    cpu_template_path: Path | None = None

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        if self.cpu_template and self.cpu_template_path:
            raise ValueError("set either cpu_template or cpu_template_path, not both")
        return self


class ResolverSettings(Section):
    """The registries that images may come from."""

    search_registries: Annotated[Words, Field(min_length=1)] = ("docker.io",)
    allowed_registries: Words | None = None
    insecure_registries: Words = ()
    shared_registries: Words = ()
    mirrors: Words = ()
    e2b_base_image: str | None = None

    @field_validator("mirrors")
    @classmethod
    def _check_mirrors(cls, mirrors: tuple[str, ...]) -> tuple[str, ...]:
        if not all(
            re.fullmatch(r"[^=/]+=https?://[\w.:\[\]-]+(/\S*)?", entry) for entry in mirrors
        ):
            raise ValueError("each must be REGISTRY=URL, such as docker.io=https://mirror.example")
        return mirrors


class ImageSettings(Section):
    """How images are found and pulled."""

    resolver: ResolverSettings = ResolverSettings()
    docker_config_path: Path | None = None
    overlaybd: Literal["on_demand", "whole"] = "on_demand"
    tag_check_secs: Annotated[float, Field(ge=0, le=10**10)] = 600


class TemplateSettings(Section):
    """The limits of builds, and how long their cache is kept."""

    max_builds: Annotated[int, Field(ge=1)] = max(2, CPUS // 2)
    build_memory_mib: Annotated[int | None, Field(ge=MIN_MEMORY_MIB)] = None
    step_timeout_secs: Annotated[float, Field(gt=0)] = 3600
    ready_timeout_secs: Annotated[float, Field(gt=0)] = 600
    cache_days: Annotated[float, Field(ge=0, le=36500)] = 7


def _parse_range(text: str) -> IPv4Network:
    try:
        return IPv4Network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 address or range, such as 10.0.0.0/8") from None


def _parse_range_and_port(text: str) -> tuple[IPv4Network, int]:
    place, _, port = text.partition(":")
    if port and not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{text!r} has no valid port; write it as in 10.0.0.5:443")
    return _parse_range(place), int(port or 0)


def _check_domain(text: str) -> None:
    if not re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)*", text):
        raise ValueError(f"{text!r} is not a domain in lower case, with no port and no '*'")


class EgressSettings(Section):
    """The operator's exceptions to what guests may reach."""

    always_denied_cidrs: Annotated[Words, check_each(_parse_range)] = ()
    allowed_private: Annotated[Words, check_each(_parse_range_and_port)] = ()

    @property
    def opened(self) -> list[tuple[IPv4Network, int]]:
        """The ranges and ports of `allowed_private`. Port 0 stands for all ports."""
        return list(map(_parse_range_and_port, self.allowed_private))


class NetworkSettings(Section):
    """How guests reach the outside."""

    uplink: Literal["slirp4netns", "veth", "none"] = "slirp4netns"
    uplink_processes: Annotated[int, Field(ge=1, le=256)] = max(1, CPUS // 8)
    dns_servers: Annotated[Words, check_each(check_ip_address)] = ()
    proxy_url: Annotated[
        str | None,
        Field(pattern=r"^http://(\S+@)?[\w.-]+(:\d{1,5})?/?$", repr=False),
        explained("must be http://[USER:PASSWORD@]HOST[:PORT], such as http://proxy:3128"),
    ] = None
    no_proxy: Words = ()
    ca_certificates_path: Path | None = None
    egress: EgressSettings = EgressSettings()


class ProxySettings(Section):
    """The domains under which sandboxes' ports have hosts."""

    domains: Annotated[Words, check_each(_check_domain)] = ()


class TlsSettings(Section):
    """The server's certificate, which is the operator's or comes from a local authority."""

    certificate_path: Path | None = None
    key_path: Path | None = None
    local_ca: bool = False

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if (self.local_ca or self.key_path) and self.local_ca == bool(self.certificate_path):
            raise ValueError("set either local_ca, or certificate_path and perhaps key_path")
        return self

    @property
    def is_on(self) -> bool:
        """Whether the server speaks TLS."""
        return self.local_ca or bool(self.certificate_path)


class ExtensionSettings(Section):
    """The operator's service that is told when sandboxes start and stop."""

    url: Annotated[
        str | None,
        Field(pattern=r"^https?://\S+$"),
        explained("must be a URL, such as http://hooks.example:9000"),
    ] = None
    timeout_ms: Annotated[int, Field(ge=1)] = 5000


class VolumeSettings(Section):
    """The size limit of each volume."""

    max_size_mib: Annotated[int, Field(ge=1, le=1 << 40)] = 102400


class PoolSettings(Section):
    """How much is prepared ahead of need."""

    low_watermark: Annotated[int, Field(ge=0, le=1000)] = 2
    high_watermark: Annotated[int, Field(ge=0, le=10_000)] = min(10_000, 8 * CPUS)
    demand_secs: Annotated[float, Field(gt=0, le=10**6)] = 120


class AdmissionSettings(Section):
    """When a node counts as full, and how long starts then wait."""

    memory_limit_mib: Annotated[int | None, Field(ge=512)] = None
    reserve_mib: Annotated[int | None, Field(ge=0)] = None
    disk_reserve_mib: Annotated[int | None, Field(ge=0)] = None
    memory_stall_percent: Annotated[float, Field(ge=0, le=100)] = 25
    runnable_per_cpu: Annotated[float, Field(ge=0)] = 32
    # The SDKs give up after 60.
    queue_secs: Annotated[float, Field(gt=0, le=10**6)] = 45
    queue_length: Annotated[int, Field(ge=1)] = 4096


class BlockdSettings(Section):
    """How disks reach the VMMs."""

    transport: Literal["fuse", "ublk"] = "fuse"


class QemuSettings(Section):
    """QEMU's program, accelerator and CPU model."""

    binary_path: Path | None = None
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    cpu_model: str | None = None

    @field_validator("cpu_model")
    @classmethod
    def _check_model(cls, model: str | None) -> str | None:
        if model is not None and not re.fullmatch(r"\w[\w.-]*(,[+-]?\w[\w.-]*(=\w+)?)*", model):
            raise ValueError("must be a model and perhaps features, such as Haswell-v4,-pcid")
        if model and model.partition(",")[0] in ("host", "max"):
            raise ValueError("host and max differ from host to host; name a model")
        return model


class KernelSettings(Section):
    """The guests' kernel."""

    image_path: Path | None = None


class DebianSettings(Section):
    """Where the base image's packages come from."""

    mirror: str | None = None
    security_mirror: str | None = None

    @model_validator(mode="after")
    def _check_mirrors(self) -> Self:
        if self.security_mirror and not self.mirror:
            raise ValueError("security_mirror is set, so set mirror too")
        return self


class EnvdSettings(Section):
    """How long a guest's envd may take to accept a request."""

    init_timeout_secs: Annotated[float, Field(gt=0)] = 60


class SandboxSettings(Section):
    """The seed of sandboxes' tokens, their ports' default, and the intervals of their upkeep."""

    access_token_hash_seed: Annotated[str | None, Field(min_length=1, repr=False)] = None
    allow_public_traffic: bool = True
    metrics_interval_secs: Annotated[float, Field(ge=1)] = 60
    hibernate_after_secs: Annotated[float, Field(ge=0, le=10**9)] = 0
    reclaim_after_secs: Annotated[float, Field(ge=0, le=10**9)] = 60


class TranscriptSettings(Section):
    """How much of each command's output a transcript keeps, and how large all may grow."""

    output_kib: Annotated[int, Field(ge=0, le=1024)] = 4
    max_size_mib: Annotated[int, Field(ge=1)] = 1024


def _check_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be a URL, such as http://trainer-1:8000")
    return value.rstrip("/")


def _check_database(value: str) -> str:
    if not re.fullmatch(r"postgres(ql)?://\S+|sqlite:////.+", value):
        raise ValueError("must be postgresql://USER:PASSWORD@HOST/NAME, or sqlite:////PATH")
    return value


Url = Annotated[str, AfterValidator(_check_url)]


class ClusterSettings(Section):
    """How this node takes part in a cluster."""

    advertise_url: Url | None = None
    lease_secs: Annotated[float, Field(ge=3, le=3600)] = 30
    max_sandboxes: Annotated[int | None, Field(ge=0)] = None


class Settings(Section):
    """All the settings of a node or a gateway."""

    home_path: Path
    runtime_path: Path
    deps_path: Path
    api_addr: str = "127.0.0.1:8000"
    api_key: Annotated[
        str | None,
        Field(pattern=r"^[!-~]+$", repr=False),
        explained("must be printable ASCII with no space, such as e2b_0123abcd"),
    ] = None
    public_url: Url | None = None
    database_url: Annotated[
        Annotated[str, AfterValidator(_check_database)] | None, Field(repr=False)
    ] = None
    cluster: ClusterSettings = ClusterSettings()
    machine: MachineSettings = MachineSettings()
    vmm: VmmSettings = VmmSettings()
    firecracker: FirecrackerSettings = FirecrackerSettings()
    qemu: QemuSettings = QemuSettings()
    pool: PoolSettings = PoolSettings()
    admission: AdmissionSettings = AdmissionSettings()
    blockd: BlockdSettings = BlockdSettings()
    kernel: KernelSettings = KernelSettings()
    debian: DebianSettings = DebianSettings()
    envd: EnvdSettings = EnvdSettings()
    sandbox: SandboxSettings = SandboxSettings()
    transcript: TranscriptSettings = TranscriptSettings()
    snapshot: SnapshotSettings = SnapshotSettings()
    backend: BackendSettings = BackendSettings()
    p2p: PeerSettings = PeerSettings()
    image: ImageSettings = ImageSettings()
    template: TemplateSettings = TemplateSettings()
    network: NetworkSettings = NetworkSettings()
    sandbox_proxy: ProxySettings = ProxySettings()
    tls: TlsSettings = TlsSettings()
    custom_extension: ExtensionSettings = ExtensionSettings()
    volume: VolumeSettings = VolumeSettings()

    @field_validator("api_addr")
    @classmethod
    def _check_address(cls, value: str) -> str:
        host, _, port = value.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("must be HOST:PORT, such as 127.0.0.1:8000")
        return value

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.database_url and not self.api_key:
            raise ValueError("database_url is set, so set api_key too, alike for the whole cluster")
        return self

    @model_validator(mode="after")
    def _check_bucket(self) -> Self:
        if self.snapshot.repository_backend == "oss" and not self.backend.oss.bucket:
            raise ValueError("snapshot.repository_backend is oss, so set backend.oss.bucket")
        if self.snapshot.repository_backend != "oss" and self.backend.oss.bucket:
            log.warning("backend.oss is not used, since snapshot.repository_backend is not oss")
        return self

    def listening_by_default_on(self, address: str) -> Self:
        """Return these settings with another `api_addr`, unless the operator has set one."""
        is_given = "api_addr" in self.model_fields_set
        return self if is_given else self.model_copy(update={"api_addr": address})

    @property
    def snapshot_store(self) -> Path:
        """The directory of a `posix_fs` repository."""
        return self.backend.posix_fs.snapshot_store or self.home_path / "snapshot-store"

    @property
    def max_upload_bytes(self) -> int:
        """The limit on an upload, which must fit on a guest's disk."""
        return self.machine.disk_size_mib << 20

    @property
    def listen_address(self) -> tuple[str, int]:
        """The host and the port of `api_addr`."""
        host, _, port = self.api_addr.rpartition(":")
        return host.strip("[]"), int(port)


def setting_names(section: type[Section] = Settings) -> list[str]:
    """List the dotted name of every setting."""
    names = []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            names += [f"{name}.{key}" for key in setting_names(type(field.default))]
        else:
            names.append(name)
    return names
