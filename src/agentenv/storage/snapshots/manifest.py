"""What a snapshot consists of. docs/formats.md describes the stored form."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from agentenv.config.validation import first_problem
from agentenv.errors import FormatError

VERSION = 2
# The account that E2B's SDKs expect.
USER = "user"
# The variable by which a template asks for systemd.
INIT = "AENV_INIT"
# The variable by which envd knows that /run is to stay on the disk.
_BUILD = "AENV_BUILD"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Two calibrations of one clock differ a little.
_CLOCK_TOLERANCE = 0.01


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class MachineSize(_Frozen):
    """The vCPUs and the memory of a VM."""

    vcpus: int
    memory_mib: int

    @property
    def memory_bytes(self) -> int:
        """The memory's size in bytes."""
        return self.memory_mib << 20


class Platform(_Frozen):
    """What a snapshot's memory and device state need of a host."""

    vmm: str
    # The exact build. Its first two numbers decide whether saved state loads.
    version: str
    # Names the driver's recipe for the virtual hardware. A released recipe never changes.
    hardware: int
    architecture: str
    accelerator: str
    cpu: str
    # Under emulation the guest counts time by the host's counter. 0 where the VMM scales it.
    clock_khz: int

    def __str__(self) -> str:
        clock = f" at {self.clock_khz / 1000:.0f} MHz" if self.clock_khz else ""
        return (
            f"{self.vmm} {self.version} (hardware {self.hardware}, {self.architecture},"
            f" {self.accelerator}, {self.cpu}{clock})"
        )

    def _essentials(self) -> tuple[object, ...]:
        series = self.version.split(".")[:2]
        return self.vmm, series, self.hardware, self.architecture, self.accelerator, self.cpu

    def can_restore(self, saved: "Platform") -> bool:
        """Return whether this platform can run memory that was saved on `saved`."""
        drift = abs(self.clock_khz - saved.clock_khz)
        return self._essentials() == saved._essentials() and (
            drift <= _CLOCK_TOLERANCE * self.clock_khz
        )


class Role(StrEnum):
    """What a stack of layers is to the VM."""

    MEMORY = "memory"
    DISK = "disk"
    MODULES = "modules"


class Stack(_Frozen):
    """The layers that make up one device."""

    size: int
    # From the bottom up.
    layers: tuple[str, ...] = ()
    # How many of them are the template's. Compaction leaves those, so that they stay shared.
    shared: int = 0
    # Where in the device each of the lowest layers begins. The others begin at 0.
    offsets: tuple[int, ...] = ()

    @property
    def own_layers(self) -> tuple[str, ...]:
        """The layers above the template's."""
        return self.layers[self.shared :]

    def with_layer(self, layer_id: str | None, *, share: bool) -> "Stack":
        """Return the stack with a layer on top. `share` marks all its layers as a template's."""
        layers = (*self.layers, layer_id) if layer_id else self.layers
        shared = len(layers) if share else self.shared
        return self.model_copy(update={"layers": layers, "shared": shared})


class GuestDefaults(_Frozen):
    """The user, directory and variables that commands get unless they ask for others."""

    user: str
    workdir: str = "~"
    environment: dict[str, str]
    # An image's ENTRYPOINT, CMD, SHELL and ONBUILD, for the Dockerfiles that build on it.
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    shell: tuple[str, ...] = ()
    triggers: tuple[str, ...] = ()
    # Its Labels, ExposedPorts, Volumes, StopSignal and Healthcheck, which only containers use.
    description: dict[str, Any] = {}

    def described(self, more: Mapping[str, Any]) -> Self:
        """Return a copy with more of a description. Labels, ports and volumes add up."""
        merged = self.description | dict(more)
        for key in more.keys() & self.description.keys() & {"Labels", "ExposedPorts", "Volumes"}:
            merged[key] = self.description[key] | more[key]
        return self.model_copy(update={"description": merged})

    def requires_workdir(self, user: str) -> bool:
        """Tell whether a command must fail if the default directory is missing.

        Otherwise it runs in "/". That is for accounts other than E2B's, which often have no home.
        """
        return self.workdir != "~" or user == USER


class Drive(_Frozen):
    """Another file system, in a range of the disk past the root's."""

    offset: int
    size: int
    read_only: bool
    sub_path: str
    mount_path: str


class Boot(_Frozen):
    """What is done each time that the disk is booted."""

    kernel_arguments: str = ""
    # The root file system is grown to this size, unless it is 0.
    root_size: int = 0
    drives: tuple[Drive, ...] = ()
    start_command: str | None = None
    ready_command: str | None = None
    # Whether the start command is the image's ENTRYPOINT and CMD, which need no shell.
    starts_as_image: bool = False
    # For working on the disk: neither systemd nor the start command runs.
    is_plain: bool = False
    # How many layers the disk had when it was last booted.
    layers: int = 0


class Inheritance(_Frozen):
    """The variables and the network settings of the sandbox that a snapshot was taken from."""

    environment: dict[str, str]
    # As the sandbox's own options have them.
    policy: dict[str, Any]
    ingress: dict[str, Any]


class Manifest(_Frozen):
    """A snapshot's description: its machine, its layers, and how to boot it."""

    version: int = VERSION
    id: str
    # It need not exist any more.
    parent: str | None
    size: MachineSize
    # None where there is only a disk, which is booted and not restored.
    platform: Platform | None
    envd_protocol: int
    defaults: GuestDefaults
    stacks: dict[Role, Stack]
    boot: Boot = Boot()
    # A template has none, and nor has a snapshot of version 1.
    inheritance: Inheritance | None = None
    # The registry's image that its disk began as, in the form `registry/name@digest`.
    image: str | None = None

    @model_validator(mode="after")
    def _has_its_stacks(self) -> Self:
        """Check that the stacks are there. An image gets its modules only when it is booted."""
        for role in Role if self.platform else (Role.MEMORY, Role.DISK):
            if role not in self.stacks:
                raise ValueError(f"it has no {role}")
        return self

    @property
    def disk_size(self) -> int:
        """The disk's size in bytes, with its drives."""
        return self.stacks[Role.DISK].size

    @property
    def root_size(self) -> int:
        """The size in bytes of the part of the disk that is the root file system's."""
        return self.boot.drives[0].offset if self.boot.drives else self.disk_size

    @property
    def runs_systemd(self) -> bool:
        """Whether a boot starts systemd."""
        return self.defaults.environment.get(INIT) == "systemd" and not self.boot.is_plain

    @property
    def kernel_arguments(self) -> str:
        """What a boot adds to the kernel's command line."""
        init = f" {INIT}=/lib/systemd/systemd" if self.runs_systemd else ""
        build = f" {_BUILD}=1" if self.boot.is_plain else ""
        return self.boot.kernel_arguments + init + build

    def changed(self, **fields: object) -> Self:
        """Return a copy with these fields replaced."""
        return self.model_copy(update=fields)

    def with_disk(self, **fields: object) -> Self:
        """Return a copy with these fields of the disk's stack replaced."""
        disk = self.stacks[Role.DISK].model_copy(update=fields)
        return self.changed(stacks={**self.stacks, Role.DISK: disk})

    def with_user(self, instead: Mapping[str, str]) -> Self:
        """Return a copy whose default user is replaced, if it is a key of `instead`."""
        user = instead.get(self.defaults.user, self.defaults.user)
        return self.changed(defaults=self.defaults.model_copy(update={"user": user}))

    def with_boot(self, **fields: object) -> Self:
        """Return a copy with these fields of `boot` replaced."""
        return self.changed(boot=self.boot.model_copy(update=fields))

    def without_memory(self) -> Self:
        """Return a copy that has only its disk, and so must be booted."""
        memory = Stack(size=self.size.memory_bytes)
        return self.changed(platform=None, stacks={**self.stacks, Role.MEMORY: memory})

    def as_before_boot(self) -> Self:
        """Return a copy whose disk is as it was before its last boot."""
        layers = self.stacks[Role.DISK].layers[: self.boot.layers]
        return self.with_disk(layers=layers, shared=len(layers))

    @property
    def layers(self) -> set[str]:
        """The IDs of the layers in all its stacks."""
        return {layer for stack in self.stacks.values() for layer in stack.layers}

    @property
    def machine(self) -> tuple[object, ...]:
        """What a VMM is started with, and cannot change from one snapshot to another."""
        return self.platform, self.size, self.disk_size, self.stacks.get(Role.MODULES)

    def extends(self, other: "Manifest") -> bool:
        """Return whether it is the same machine as `other`, with that memory below its own."""
        below = other.stacks[Role.MEMORY].layers
        is_above = self.stacks[Role.MEMORY].layers[: len(below)] == below
        return is_above and self.machine == other.machine

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the stored form, raising FormatError if it is damaged or too new."""
        try:
            version = json.loads(text)["version"]
            if version > VERSION:
                raise FormatError(
                    f"a snapshot's manifest has version {version}, and this release reads up to"
                    f" {VERSION}; upgrade"
                )
            return cls.model_validate_json(text)
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise FormatError(
                f"a snapshot's manifest is damaged: {first_problem(error)}"
            ) from error
