import os

import pytest
from harness.docker import serving
from harness.fetch import DOCKER_CLIENTS


@pytest.fixture
def engine(fake, tmp_path):
    """`aenv docker` on a server with fake VMs."""
    with serving(fake, tmp_path) as running:
        yield running


@pytest.fixture
def real(server, tmp_path):
    """`aenv docker` on a real server, with Docker's own clients."""
    if not (DOCKER_CLIENTS / "ready").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "Docker's clients come from conda-forge; install micromamba"
        )
    with serving(server, tmp_path) as running:
        yield running
