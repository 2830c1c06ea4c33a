"""What a snapshot consists of. docs/formats.md describes the stored form."""

import json
from enum import StrEnum
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from agentenv.errors import FormatError
from agentenv.vmm.interface import MachineSize, Platform

VERSION = 1


class Role(StrEnum):
    MEMORY = "memory"
    DISK = "disk"
    MODULES = "modules"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Stack(_Frozen):
    size: int
    # From the bottom up.
    layers: tuple[str, ...] = ()
    # How many of them are the template's. Compaction leaves those, so that they stay shared.
    shared: int = 0

    @property
    def own_layers(self) -> tuple[str, ...]:
        return self.layers[self.shared :]

    def with_layer(self, layer_id: str | None, *, share: bool) -> "Stack":
        layers = (*self.layers, layer_id) if layer_id else self.layers
        return Stack(size=self.size, layers=layers, shared=len(layers) if share else self.shared)


class GuestDefaults(_Frozen):
    """What commands get when they ask for nothing else."""

    user: str
    workdir: str = "~"
    environment: dict[str, str]


class Manifest(_Frozen):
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

    @property
    def layers(self) -> set[str]:
        return {layer for stack in self.stacks.values() for layer in stack.layers}

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            version = json.loads(text)["version"]
            if version > VERSION:
                raise FormatError(
                    f"a snapshot's manifest has version {version}, and this release reads up to"
                    f" {VERSION}; upgrade"
                )
            return cls.model_validate_json(text)
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise FormatError(f"a snapshot's manifest is damaged: {error}") from error
