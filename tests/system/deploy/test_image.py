"""The container image, built and run by buildah, on a base that is made here."""

import json
import resource
import subprocess
import sys

import pytest
from harness.fetch import DEPS, ROOT
from harness.images import run
from harness.server import DNS_SERVER, clean_environment
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# As `docker run --privileged` does, with the test's network as the host's.
ENTER = """
set -e
root=$1 deps=$2 home=$3
shift 3
mount --bind "$root" "$root"
for kernels in proc sys dev; do mount --rbind /$kernels "$root/$kernels"; done
mkdir -p "$root/var/lib/aenv" "$home/deps"
mount --bind "$deps" "$home/deps"
mount --rbind "$home" "$root/var/lib/aenv"
cd "$root"
pivot_root . mnt
umount --lazy /mnt
exec env --ignore-environment "$@"
"""


@pytest.fixture
def image(debian, tmp_path):
    """Its files, and its configuration."""
    storage = f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run", "--storage-driver=overlay"

    def buildah(*arguments):
        return run("buildah", *storage, *arguments).decode().strip()

    base = buildah("from", "scratch")
    buildah("add", base, debian, "/")
    buildah("commit", "--rm", base, "localhost/base")
    options = "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"
    options += (f"--ulimit=nofile={resource.getrlimit(resource.RLIMIT_NOFILE)[1]}",)
    print(buildah("build", *options, "--file", ROOT / "deploy/Containerfile", "--tag=aenv", ROOT))
    container = buildah("from", "--pull-never", "aenv")
    yield buildah("mount", container), json.loads(buildah("inspect", container))["OCIv1"]["config"]
    buildah("rm", "--all")
    subprocess.run(["umount", tmp_path / "storage/overlay"], capture_output=True)


def test_the_image_serves_the_main_job_and_stops_cleanly(image, tmp_path):
    root, config = image
    variables = *config["Env"], f"AENV_NETWORK_DNS_SERVERS={DNS_SERVER}"
    inside = "unshare", "--mount", "sh", "-c", ENTER, "-", root, DEPS, tmp_path / "home"
    command = *inside, *variables, *config["Entrypoint"], *config["Cmd"]
    printed = tmp_path / "printed"
    with open(printed, "w") as stdout, subprocess.Popen(command, stdout=stdout) as server:
        try:
            eventually(lambda: server.poll() or "E2B_API_KEY" in printed.read_text(), 900)
            exports = dict(line.split()[1].split("=") for line in printed.read_text().splitlines())
            assert exports["E2B_API_URL"].endswith(":8000")
            example = [sys.executable, ROOT / "examples/rollouts.py"]
            scores = subprocess.check_output(example, env=clean_environment(**exports), text=True)
        finally:
            server.terminate()
    assert server.returncode == 0
    rewards = [line.split()[0] for line in scores.splitlines()]
    assert (len(rewards), rewards[0], max(rewards)) == (17, "0.25", "1.00")
