"""Fetches what the checks of deploy/ and of Ray need."""

import hashlib
import os
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

from agentenv.host import durable
from harness.fetch import CACHE, DEBIAN_TAR, ROOT, pip

LOCK = ROOT / "requirements.lock"
TOOLS = CACHE / "deploy-tools" / "bin"
RAY = CACHE / "ray"
# Debian with systemd, after deploy/install-packages.sh.
HOST_TAR = CACHE / "host.tar"
# All that pip needs to build and install the project.
WHEELHOUSE = CACHE / f"wheelhouse-{hashlib.sha256(LOCK.read_bytes()).hexdigest()[:8]}"
_PACKAGES = "kubernetes-server kubernetes-client etcd docker-compose actionlint shellcheck"


def fetch_tools():
    if micromamba := os.environ.get("MICROMAMBA") or shutil.which("micromamba"):
        shutil.rmtree(TOOLS.parent, ignore_errors=True)
        create = "create", "-qy", "-p", TOOLS.parent, "--override-channels", "-c", "conda-forge"
        subprocess.run([micromamba, *create, *_PACKAGES.split()], check=True)


def fetch_host(target):
    with tempfile.TemporaryDirectory(dir=CACHE) as root:
        subprocess.run(["tar", "--xattrs", "-C", root, "-xf", DEBIAN_TAR], check=True)
        for name in ("hosts", "resolv.conf"):
            shutil.copy(Path("/etc", name), Path(root, "etc"))
        script = (ROOT / "deploy/install-packages.sh").read_text()
        inside = "unshare", "--pid", "--fork", f"--root={root}", "--mount-proc", "/bin/bash", "-ec"
        subprocess.run([*inside, script, "-", "node"], check=True)
        systemd = "apt-get install -qqy --no-install-recommends systemd dbus; apt-get clean"
        subprocess.run([*inside, systemd], check=True)
        subprocess.run(["tar", "--xattrs", "-C", root, "-cf", target, "."], check=True)


def fetch_wheelhouse(target):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = *project["build-system"]["requires"], *project["project"]["dependencies"]
    debians = "--python-version=3.11", "--only-binary=:all:"
    pip("download", *debians, "--constraint", LOCK, "--dest", target, *wanted)


def fetch_ray(target):
    pip("install", "--no-compile", "--constraint", LOCK, "--target", target, "ray")


def fetch_for_deploying():
    for path, fetch in ((HOST_TAR, fetch_host), (WHEELHOUSE, fetch_wheelhouse), (RAY, fetch_ray)):
        if not path.exists():
            with durable.creating(path) as target:
                fetch(target)
    if not (TOOLS / "kube-apiserver").exists():
        fetch_tools()


if __name__ == "__main__":
    fetch_for_deploying()
