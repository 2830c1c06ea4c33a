"""What an earlier release stored, under today's code."""

import io
import signal
import subprocess
import sys
import tarfile

import pytest
from e2b import Template, Volume
from harness.fetch import ROOT
from harness.guest import REREAD, Keeper, fork, output
from harness.matrix import RELEASES

from agentenv import sdk

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BUILD = """
import pathlib, platform, hatch_build
for name in hatch_build.PROGRAMS:
    hatch_build.compile_program(pathlib.Path.cwd(), name, platform.machine())
"""


def python_path_of(commit, directory):
    """Check an earlier release out and compile it. Return the PYTHONPATH that runs it."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tree:
        tree.extractall(directory, filter="data")
    subprocess.run([sys.executable, "-c", BUILD], cwd=directory, check=True)
    return f"{directory}/src:{RELEASES[commit]}"


@pytest.fixture(scope="module")
def release_8794137(scratch):
    return python_path_of("8794137", scratch / "release-8794137")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["stopped", "running"])
def test_a_home_and_a_repository_of_8794137_open_whole(
    own_server, release_8794137, tmp_path, number
):
    shared = {"AENV_SNAPSHOT_STORE": tmp_path / "store", "AENV_API_KEY": f"e2b_{'0' * 40}"}
    server = own_server(tmp_path / "home", PYTHONPATH=release_8794137, **shared)

    running = server.create(metadata={"made": "earlier"}, envs={"WORD": "kept"})
    Keeper.start(running, 8)
    expected = Keeper.checksum(running)
    output(running, "echo disk >f")
    running.create_snapshot(name="saved")
    paused, hibernating, published, killed = fork(running, 4)
    paused.pause()
    server.hibernate(hibernating)
    published.pause()
    killed.kill()
    server.build(Template().from_template("base").run_cmd("echo built >f"), "template")
    for path in (f"/sandboxes/{published.sandbox_id}", "/snapshots/saved", "/snapshots/template"):
        server.published(path)
    volume = Volume.create("kept", api_url=server.url, api_key=server.key)
    mounting = server.create(volume_mounts={"/data": volume})
    output(mounting, "echo stored >/data/f; sync")
    made = server.request("POST", "/api-keys", json={"name": "ann", "quotas": {}})
    key = made.json()["key"]
    owned = server.create(api_key=key)
    owned.pause()
    ids, vmm = set(server.sandbox_ids()), server.vmm_of(running)
    # That release stores a running sandbox's commands only when they are asked for.
    assert server.request("GET", f"/sandboxes/{running.sandbox_id}/commands").is_success

    def check(sandbox):
        assert Keeper.checksum(sandbox) == expected
        assert output(sandbox, f"{REREAD}; cat f") == "disk"

    assert server.stop(number) == 0
    del server.variables["PYTHONPATH"]
    server.start()
    assert server.query("pragma foreign_key_check") == []
    assert set(server.sandbox_ids()) == ids
    if number == signal.SIGUSR1:
        assert server.vmm_of(running) == vmm
        assert server.info(hibernating)["hibernatedAt"]
    else:
        assert {server.info(sandbox)["state"] for sandbox in (running, hibernating)} == {"paused"}
    assert running.get_info().metadata == {"made": "earlier"}
    commands = [step for step in sdk.transcript(running) if step["kind"] == "command"]
    assert (commands[-1]["command"][-1], commands[-1]["exitCode"]) == ("echo disk >f", 0)
    assert output(running.connect(), "echo $WORD") == "kept"
    for sandbox in (running, paused.connect(), hibernating.connect(), server.create("saved")):
        check(sandbox)
        (child,) = fork(sandbox)
        check(child)
        child.kill()
        sandbox.pause()
    sdk.rewind(running, "saved")
    check(running)
    assert (sdk.ending(killed).reason, sdk.ending(killed).fault) == ("killed", "workload")
    assert server.create("template").files.read("f") == "built\n"
    assert output(mounting.connect(), f"{REREAD}; cat /data/f") == "stored"
    listed = server.request("GET", "/v2/sandboxes", {"X-API-Key": key}).json()
    assert [item["sandboxID"] for item in listed] == [owned.sandbox_id]
    assert output(owned.connect(), "echo ok") == "ok"

    # A node that has nothing but the repository.
    other = own_server(**shared)
    check(other.connect(published.sandbox_id))
    check(other.create("saved"))
    power_off = "echo o >/proc/sysrq-trigger; sleep 900"
    assert "shut down" in sdk.run(other.create("saved"), power_off, user="root").error
    assert other.create("template").files.read("f") == "built\n"
    verified = other.aenv("verify")
    assert verified.returncode == 0, verified.stdout


def test_a_home_of_the_first_release_opens_whole(own_server, tmp_path):
    earlier = python_path_of("5127180", tmp_path / "earlier")
    server = own_server(tmp_path / "home", PYTHONPATH=earlier)
    assert server.query("select * from alembic_version") == [("1",)]
    running = server.create()
    Keeper.start(running, 8)
    expected = Keeper.checksum(running)
    output(running, "echo disk >f")
    snapshot, (paused,) = running.create_snapshot().snapshot_id, fork(running)
    paused.pause()
    (killed,) = fork(running)
    killed.kill()
    server.build(Template().from_template("base").run_cmd("echo built >f"), "template")
    volume = server.request("POST", "/volumes", json={"name": "kept"}).json()
    content = f"/volumecontent/{volume['volumeID']}/file?path=/f"
    token = {"Authorization": f"Bearer {volume['token']}"}
    server.request("PUT", content, token, content="stored").raise_for_status()

    def check(sandbox):
        assert (Keeper.checksum(sandbox), output(sandbox, f"{REREAD}; cat f")) == (expected, "disk")

    del server.variables["PYTHONPATH"]
    for number in (signal.SIGTERM, signal.SIGKILL):
        server.restart(number)
        assert server.query("select * from alembic_version") == [("6",)]
        assert server.query("pragma foreign_key_check") == []
        renewed = server.request("GET", f"/volumes/{volume['volumeID']}").json()["token"]
        assert (
            server.request("GET", content, {"Authorization": f"Bearer {renewed}"}).text == "stored"
        )
        assert server.create("template").files.read("f") == "built\n"
        assert (sdk.ending(killed).reason, sdk.ending(killed).fault) == ("killed", "workload")
        sdk.rewind(running, snapshot)
        assert [(each.snapshot_id, each.parent_id) for each in sdk.tree(running)] == [
            (snapshot, None)
        ]
        for each in (running.connect(), paused.connect(), server.create(snapshot)):
            check(each)
            each.pause()
            check(*fork(each.connect()))
            server.hibernate(each)
            check(each)
    assert (
        output(server.create(), "ls /sys/bus/virtio/drivers/virtio_balloon | grep -c ^virtio")
        == "1"
    )
