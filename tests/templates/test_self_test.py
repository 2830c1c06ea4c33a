"""VMMs that do not work."""

import shutil
import subprocess

import pytest
from harness.fetch import DEPS
from harness.guest import output
from harness.server import AENV, clean_environment
from harness.vmms import needs_kvm

pytestmark = pytest.mark.root


@pytest.fixture
def broken(tmp_path):
    """Makes a VMM that answers questions about itself, and runs no guest."""

    def make(answer):
        path = tmp_path / "broken"
        path.write_text(f"#!/bin/sh\n{answer}\n")
        path.chmod(0o755)
        return path

    return make


def test_a_failure_is_explained_and_after_three_starts_remembered_until_the_next_setup(
    broken, tmp_path
):
    environment = clean_environment(
        AENV_HOME_PATH=tmp_path / "home",
        AENV_DEPS_PATH=DEPS,
        AENV_VMM_DRIVER="qemu",
        AENV_QEMU_BINARY_PATH=broken(f'exec {shutil.which("qemu-system-x86_64")} "$@"'),
        API_ADDR="127.0.0.1:0",
    )
    for command, runs_the_test in (*[("serve", True)] * 3, ("serve", False), ("setup", True)):
        result = subprocess.run([*AENV, command], env=environment, capture_output=True, text=True)
        assert result.returncode == 1
        assert "failed its self-test" in result.stderr
        assert ("Testing QEMU" in result.stderr) == runs_the_test


@needs_kvm
def test_the_server_falls_back_to_the_next_that_passes(broken, own_server, tmp_path):
    binary = broken("echo Firecracker v1.16.1")
    server = own_server(tmp_path / "home", AENV_FIRECRACKER_BINARY_PATH=binary)
    log = server.log.read_text()
    assert log.index("1.16.1 failed its self-test") < log.index("diff snapshots failed its self")
    assert "on KVM" in log.partition("Sandboxes run on QEMU")[2]
    assert output(server.create(), "echo ok") == "ok"
