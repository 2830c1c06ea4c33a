"""Fetches what the tests need, before they are cut off from the network."""

import os
from pathlib import Path

from agentenv.cli.terminal import progress
from agentenv.config import load_settings
from agentenv.images.dependencies import Dependencies

ROOT = Path(__file__).parents[2]
# The lab names its own.
DEPS = Path(os.environ.get("AENV_DEPS_PATH") or ROOT / ".cache" / "deps")


def dependencies(architecture=""):
    environ = {
        "AENV_HOME_PATH": str(ROOT / ".cache"),
        "AENV_DEPS_PATH": str(DEPS),
        "AENV_DEBIAN_MIRROR": os.environ.get("AENV_DEBIAN_MIRROR", ""),
        "AENV_MACHINE_ARCHITECTURE": architecture,
        # The tests use only a Firecracker that they are given.
        "AENV_VMM_DRIVER": "qemu",
    }
    return Dependencies(load_settings(environ=environ))


if __name__ == "__main__":
    dependencies().fetch(progress)
