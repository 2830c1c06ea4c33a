"""What an earlier release stored, and left running, under today's code."""

import io
import signal
import subprocess
import sys
import tarfile

import pytest
from e2b import Template
from harness.fetch import ROOT
from harness.guest import REREAD, Keeper, fork, output
from harness.matrix import RELEASE, RELEASE_LIBRARIES

from agentenv import sdk

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BUILD = """
import pathlib, platform, hatch_build
for name in hatch_build.PROGRAMS:
    hatch_build.compile_program(pathlib.Path.cwd(), name, platform.machine())
"""


def test_a_home_of_the_first_release_opens_whole(own_server, tmp_path):
    with tarfile.open(
        fileobj=io.BytesIO(subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE]))
    ) as tree:
        tree.extractall(earlier := tmp_path / "earlier", filter="data")
    subprocess.run([sys.executable, "-c", BUILD], cwd=earlier, check=True)
    server = own_server(tmp_path / "home", PYTHONPATH=f"{earlier}/src:{RELEASE_LIBRARIES}")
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

    # The first time, its blockd and a VMM are still running.
    del server.variables["PYTHONPATH"]
    for number in (signal.SIGKILL, signal.SIGTERM):
        server.restart(number)
        assert server.query("select * from alembic_version") == [("4",)]
        assert server.query("pragma foreign_key_check") == []
        assert server.request("GET", content, token).text == "stored"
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
