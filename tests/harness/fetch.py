"""Fetches what the tests need, before they are cut off from the network."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from agentenv.cli.terminal import progress
from agentenv.config import DebianSettings
from agentenv.config.loading import load_settings
from agentenv.host import durable
from agentenv.templates import tools
from agentenv.templates.dependencies import Dependencies

ROOT = Path(__file__).parents[2]
# The lab names its own.
DEPS = Path(os.environ.get("AENV_DEPS_PATH") or ROOT / ".cache" / "deps")
CACHE = ROOT / ".cache"
DEBIAN_TAR = CACHE / "debian.tar"
# Unpacked and not installed, since the registry's package would start a service.
PROGRAMS = CACHE / "programs"
# For the code interpreter, in a guest that has only a mock of the package index.
WHEELS = CACHE / "wheels"
# What an installation takes, for the slow tests that make one with no network.
INSTALL_WHEELS = CACHE / "install-wheels"
MINIO = CACHE / "minio" / "bin" / "minio"
_MIRROR = DebianSettings(mirror=os.environ.get("AENV_DEBIAN_MIRROR"))
_SOURCE = tools.Source.of(platform.machine(), _MIRROR)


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


def extract(target, packages, *options):
    options = ["--variant=extract", f"--include={packages}", *options]
    tools.bootstrap(target, options, _SOURCE, progress)


def bootstrap_tar(path, packages):
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as root, durable.creating(path) as target:
            options = ["--variant=minbase", f"--include={packages}"]
            tools.bootstrap(Path(root), options, _SOURCE, progress)
            subprocess.run(["tar", "--xattrs", "-C", root, "-cf", target, "."], check=True)


def fetch_programs():
    with tempfile.TemporaryDirectory(dir=CACHE) as root, durable.creating(PROGRAMS) as target:
        extract(Path(root), "docker-registry,busybox-static")
        target.mkdir()
        for path in ("usr/bin/docker-registry", "bin/busybox"):
            shutil.copy(Path(root, path), target)


def fetch_minio():
    if micromamba := os.environ.get("MICROMAMBA") or shutil.which("micromamba"):
        channel = "--override-channels", "--channel=conda-forge"
        options = "--quiet", "--yes", f"--prefix={MINIO.parents[1]}", *channel
        shutil.rmtree(MINIO.parents[1], ignore_errors=True)
        subprocess.run([micromamba, "create", *options, "minio-server"], check=True)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def fetch_wheels(directory, *packages):
    if not directory.exists():
        tags = (f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in range(17, 37))
        guest = "--python-version=3.11", "--only-binary=:all:", *tags
        with durable.creating(directory) as target:
            pip(
                "download",
                *guest,
                f"--platform=manylinux2014_{platform.machine()}",
                "--dest",
                target,
                *packages,
            )


def fetch_install_wheels():
    """pip keeps those that it has, so a change of the lock costs only what has changed."""
    lock, copy = ROOT / "requirements.lock", INSTALL_WHEELS / "requirements.lock"
    if not copy.exists() or copy.read_bytes() != lock.read_bytes():
        pip("download", "--no-deps", "--requirement", lock, "--dest", INSTALL_WHEELS)
        shutil.copy(lock, copy)


if __name__ == "__main__":
    dependencies().fetch(progress)
    bootstrap_tar(DEBIAN_TAR, "sudo")
    if not PROGRAMS.exists():
        fetch_programs()
    if not MINIO.exists():
        fetch_minio()
    fetch_wheels(WHEELS, "ipykernel")
