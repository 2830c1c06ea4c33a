"""Fetches what the tests need, before they are cut off from the network."""

import os
from pathlib import Path

from agentenv.cli.terminal import progress
from agentenv.config import load_settings
from agentenv.images.dependencies import Dependencies

ROOT = Path(__file__).parents[2]
DEPS = ROOT / ".cache" / "deps"


def dependencies():
    mirror = os.environ.get("AENV_DEBIAN_MIRROR", "")
    environ = {"AENV_HOME_PATH": str(DEPS.parent), "AENV_DEBIAN_MIRROR": mirror}
    return Dependencies(load_settings(environ=environ))


if __name__ == "__main__":
    dependencies().fetch(progress)
