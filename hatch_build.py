"""Compiles envd and blockd with the `ziglang` wheel, so that no system compiler is needed."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAMS = ("envd", "blockd")
FLAGS = ("-static", "-O2", "-s", "-std=gnu2x", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror")


def compile_program(root: Path, name: str, machine: str) -> None:
    """Compile one program of native/ into src/agentenv/bin."""
    native = root / "native"
    sources = sorted([*(native / name).glob("*.c"), *(native / "wire").glob("*.c")])
    output = root / "src" / "agentenv" / "bin" / f"{name}-{machine}"
    output.parent.mkdir(exist_ok=True)
    # A running server may be executing the old file, which can be replaced but not rewritten.
    partial = output.with_suffix(".partial")
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
    subprocess.run([*compiler, *FLAGS, "-I", native / "wire", *sources, "-o", partial], check=True)
    partial.replace(output)


class NativePrograms(BuildHookInterface):  # type: ignore[type-arg]
    """The build hook that puts envd and blockd in the wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Compile for this machine and for AENV_BUILD_ARCHITECTURES, and tag the wheel."""
        if sys.platform != "linux":
            return  # Only the client commands run there, and they are pure Python.
        machine = platform.machine()
        for target in {machine, *os.environ.get("AENV_BUILD_ARCHITECTURES", "").split()}:
            for name in PROGRAMS:
                compile_program(Path(self.root), name, target)
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{machine}"
