"""What `scripts/run` does on machines that are unlike this one. Stand-ins play their programs."""

import os
import shutil
import subprocess

import pytest
from harness.fetch import ROOT

from agentenv.cli import doctor
from agentenv.config.loading import load_settings
from agentenv.host import probes
from agentenv.host.pressure import HostLoad, MemoryBudget

RUNTIME = "mke2fs", "mount", "nft", "slirp4netns"


@pytest.fixture
def on_machine(tmp_path):
    """Runs a script after `environment.sh`, where only the given programs exist."""
    (programs := tmp_path / "bin").mkdir()
    for name in ("dirname", "grep", "paste", "awk", "df", "env"):
        (programs / name).symlink_to(shutil.which(name))

    def run(script, variables=(), **stand_ins):
        usual = {"id": "echo 0", "uname": "echo x86_64", "ldconfig": ":"}
        for name, body in (usual | stand_ins).items():
            (programs / name).write_text(f"#!/bin/sh\n{body}\n")
            (programs / name).chmod(0o755)
        text = (
            f". {ROOT}/scripts/environment.sh; PATH={programs}; prepare_python() {{ :; }}; {script}"
        )
        return subprocess.run(
            [shutil.which("bash"), "-euc", text],
            env={"PATH": str(programs), "HOME": str(tmp_path), **dict(variables)},
            capture_output=True,
            text=True,
        )

    return run


def test_an_arm64_host_gets_its_own_emulator(on_machine):
    asked = on_machine("prepare", uname="echo aarch64", **{"apt-get": 'echo "$@"'}).stderr
    assert ("qemu-system-arm" in asked, "qemu-system-x86" in asked) == (True, False)


def test_a_host_without_apt_is_told_what_to_install_and_then_goes_on(on_machine):
    refused = on_machine("prepare")
    assert (refused.returncode, "libseccomp2" in refused.stderr) == (1, True)
    installed = dict.fromkeys((*RUNTIME, "qemu-system-x86_64"), ":")
    listing = "echo '\tlibseccomp.so.2 (libc6,x86-64) => /lib64/libseccomp.so.2'"
    assert on_machine("prepare", ldconfig=listing, **installed).returncode == 0


def test_the_users_logins_pass_through_sudo(on_machine, tmp_path):
    for name in (".docker/config.json", ".aws/credentials"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    script = 'echo "${as_root[1]#*=}"; echo $DOCKER_CONFIG'
    variables = {"AWS_PROFILE": "rl", "OTHER": "secret"}
    kept, config = on_machine(script, variables, id="echo 1000", sudo=":").stdout.split()
    assert set(kept.split(",")) == {"AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "DOCKER_CONFIG"}
    assert config == str(tmp_path / ".docker")


def test_an_installation_that_would_exhaust_the_machine_does_not_begin(on_machine):
    refused = on_machine(f"require_room installing 1 {10**12} /")
    assert (refused.returncode, "MiB of free disk" in refused.stderr) == (1, True)


def findings(tmp_path):
    settings = load_settings(environ={"AENV_HOME_PATH": str(tmp_path)})
    return {each.subject: each for each in (doctor._kernel(), *doctor._images(settings))}


def test_doctor_says_what_an_older_kernel_loses_and_what_to_do_without_apt(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "kernel_version", lambda: (6, 8))
    monkeypatch.setattr(probes, "search_path", lambda: os.devnull)
    found = findings(tmp_path)
    assert "every running sandbox is lost" in found["host kernel"].text
    assert (found["guest"].level, "copy its deps/" in found["guest"].text) == ("missing", True)


def test_set_up_refuses_at_once_where_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "find_program", lambda name: name)
    monkeypatch.setattr(HostLoad, "memory_budgets", lambda _: [MemoryBudget(1 << 30, 200 << 20)])
    assert findings(tmp_path)["memory"].level == "missing"
