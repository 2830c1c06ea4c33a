"""Another QEMU, and another architecture."""

import subprocess
import sys

import pytest
from harness.fetch import ROOT
from harness.guest import REREAD, fork, output
from harness.matrix import QEMU_10
from harness.server import clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_qemu_10_passes_the_conformance_suite():
    assert "version 10." in subprocess.check_output([QEMU_10, "--version"], text=True)
    suite = [sys.executable, "-m", "pytest", "-k", "emulated", "tests/runtime/vmm/test_drivers.py"]
    subprocess.run(
        suite, cwd=ROOT, env=clean_environment(AENV_QEMU_BINARY_PATH=QEMU_10), check=True
    )


def test_an_arm64_guest_is_created_runs_and_forks(own_server, tmp_path):
    server = own_server(tmp_path / "home", AENV_MACHINE_ARCHITECTURE="aarch64")
    parent = server.create()
    assert output(parent, "uname -m; dpkg --print-architecture; nproc") == "aarch64\narm64\n2"
    output(parent, "echo disk >f; echo memory >/dev/shm/f")
    parent.pause()
    for child in fork(parent.connect(), 2):
        assert output(child, f"{REREAD}; cat f /dev/shm/f; rm f /dev/shm/f") == "disk\nmemory"
