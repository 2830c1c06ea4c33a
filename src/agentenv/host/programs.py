"""The architectures that guests can have, and the two C programs that the build compiles."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agentenv.errors import HostError


@dataclass(frozen=True)
class Architecture:
    """Debian's names for one architecture and for its QEMU."""

    debian_name: str
    qemu_package: str


ARCHITECTURES = {
    "x86_64": Architecture("amd64", "qemu-system-x86"),
    "aarch64": Architecture("arm64", "qemu-system-arm"),
}


def native_program(name: Literal["envd", "blockd"], architecture: str = platform.machine()) -> Path:
    """Return the path of envd or blockd, or raise HostError if it was not built."""
    path = Path(__file__).parents[1] / "bin" / f"{name}-{architecture}"
    if not path.exists():
        raise HostError(
            f"{path} is missing; install the package again, with"
            f" AENV_BUILD_ARCHITECTURES={architecture}"
        )
    return path
