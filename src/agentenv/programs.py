"""The two C programs that the package's build compiles."""

import platform
from pathlib import Path
from typing import Literal

from agentenv.errors import HostError


def native_program(name: Literal["envd", "blockd"]) -> Path:
    path = Path(__file__).parent / "bin" / f"{name}-{platform.machine()}"
    if not path.exists():
        raise HostError(f"{path} is missing; install the package again to compile it")
    return path
