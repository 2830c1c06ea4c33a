"""Runs in the lab the tests that need KVM or ublk."""

import re
import subprocess

import pytest
from harness.fetch import ROOT
from harness.server import clean_environment
from harness.vmms import needs_firecracker

pytestmark = [pytest.mark.root, pytest.mark.system, pytest.mark.timeout(3 * 3600)]
slow = pytest.mark.slow

ON_UBLK = {"AENV_BLOCKD_TRANSPORT": "ublk"}
FIRECRACKER = {"AENV_VMM_DRIVER": "firecracker"}


def lab(*command, **variables):
    return subprocess.run(
        [ROOT / "scripts" / "lab", *command],
        env=clean_environment(**variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


@slow
def test_the_lab_has_kvm_and_ublk_and_gives_back_output_and_status():
    result = lab("sh", "-c", "ls /dev/kvm /dev/ublk-control README.md; echo err >&2; exit 7")
    assert result.stdout.split() == ["/dev/kvm", "/dev/ublk-control", "README.md"]
    assert (result.returncode, result.stderr) == (7, "err\n")


@slow
def test_an_ordinary_user_runs_the_main_job_on_kvm():
    # As on Ubuntu, only its ancestors may read a process's memory. The lab's cgroups are v2.
    script = """
        chmod 666 /dev/fuse /dev/net/tun /dev/kvm
        echo 1 >/proc/sys/kernel/yama/ptrace_scope
        python -m pytest -s --timeout=9000 tests/system/test_rootless.py -k 'example or delegated'
    """
    result = lab("sh", "-ec", script)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert re.search(r"Sandboxes run on .* on KVM", result.stdout)


@slow
@needs_firecracker
def test_forks_of_a_real_project_are_scored_on_firecracker():
    pytest_there = "python", "-m", "pytest", "-s", "tests/system/test_real_repository.py"
    result = lab(*pytest_there, **FIRECRACKER, AENV_TEST_GROUP_SIZE=2, AENV_TEST_SHORT=1)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "1 passed" in result.stdout


@slow
@needs_firecracker
def test_nothing_that_root_does_to_firecracker_is_the_platforms_fault():
    pytest_there = "python", "-m", "pytest", "-s", "tests/system/test_hostile_root.py"
    result = lab(*pytest_there, **FIRECRACKER)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "1 passed" in result.stdout


@pytest.mark.parametrize(
    ("paths", "selection", "variables"),
    [
        pytest.param(
            "storage/layers/test_store.py runtime/vmm/test_drivers.py",
            "(ublk and not any_history) or (qemu_on_kvm and (asked_for or dead_vmm))",
            ON_UBLK,
            id="QEMU on KVM and ublk, in short",
        ),
        pytest.param(
            "storage/layers runtime/vmm/test_drivers.py",
            "ublk or (qemu_on_kvm and hold_across)",
            ON_UBLK,
            id="ublk",
            marks=slow,
        ),
        pytest.param(
            "runtime/vmm templates", "qemu_on_kvm or falls_back", {}, id="QEMU", marks=slow
        ),
        pytest.param("runtime/network/test_links.py", "arp", {}, id="ARP", marks=slow),
        pytest.param(
            "runtime/vmm/test_firecracker_host.py",
            "test",
            FIRECRACKER,
            id="Firecracker's hosts",
            marks=[slow, needs_firecracker],
        ),
        pytest.param(
            "runtime/vmm",
            "firecracker_ and not firecracker_host",
            {},
            id="Firecracker",
            marks=[slow, needs_firecracker],
        ),
        pytest.param(
            "system/test_examples.py runtime/test_checkpoints.py"
            " storage/snapshots/test_settling.py",
            "rollout or ten_generations or full_disk",
            FIRECRACKER,
            id="Firecracker's workloads",
            marks=[slow, needs_firecracker],
        ),
    ],
)
def test_in_the_lab(paths, selection, variables):
    files = [f"tests/{path}" for path in paths.split()]
    pytest_there = ["python", "-m", "pytest", "--timeout=3000", "-k", selection, *files]
    result = lab(*pytest_there, **variables)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert re.search(r"\d+ passed", result.stdout)
    assert " here; " not in result.stdout
