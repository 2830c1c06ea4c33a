"""Restarts, and failures of the node's own parts."""

import contextlib
import itertools
import os
import signal
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException, SandboxState
from harness.guest import Keeper, fork, output
from harness.server import AENV, Server, clean_environment, copy_home
from harness.waiting import eventually


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_stop_pauses_everything_and_leaves_no_process(own_server, number):
    server = own_server()
    running, paused = server.create(), server.create()
    Keeper.start(running, 20)
    expected = Keeper.checksum(running)
    paused.files.write("f", "kept")
    snapshot = paused.create_snapshot().snapshot_id
    paused.pause()

    assert server.stop(number) == 0
    assert "pausing the sandboxes that run (1)" in server.log.read_text()
    assert not server.helpers()
    assert server.query("select distinct state from layers") == [("durable",)]
    # As after a restart of the machine.
    server.query("update layers set boot_id = 'earlier'")
    server.start()
    assert running.get_info().state == SandboxState.PAUSED
    assert Keeper.checksum(running.connect()) == expected
    assert paused.connect().files.read("f") == server.create(snapshot).files.read("f") == "kept"


@pytest.mark.slow
def test_sandboxes_outlive_a_killed_server(own_server):
    server = own_server()
    running, paused, expiring = server.create(), server.create(), server.create()
    handle = running.commands.run("read x; echo $x", background=True, stdin=True, timeout=0)
    running.files.write("f", "before")
    (child,) = fork(running)
    vmm = server.vmm_of(running)
    Keeper.start(paused, 200)
    expected = Keeper.checksum(paused)
    expiring.set_timeout(3)
    paused.pause()

    server.restart(signal.SIGKILL)
    assert (running.get_info().state, server.vmm_of(running)) == (SandboxState.RUNNING, vmm)
    again = running.commands.connect(handle.pid)
    running.commands.send_stdin(handle.pid, "alive\n")
    assert again.wait().stdout == "alive\n"
    assert fork(running)[0].files.read("f") == child.files.read("f") == "before"
    assert Keeper.checksum(paused.connect()) == expected
    eventually(lambda: expiring.sandbox_id not in server.sandbox_ids())


def test_a_crash_of_the_host_loses_only_what_was_not_durable_and_says_so(own_server):
    server = own_server()
    running, safe, unsynced = server.create(), server.create(), server.create()
    safe.files.write("f", "kept")
    safe.pause()
    unsynced.pause()
    assert server.query("select distinct state from layers") == [("durable",)]

    server.stop(signal.SIGKILL)
    for pid in server.helpers().values():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not server.helpers())
    server.query("update layers set boot_id = 'earlier'")
    server.query(
        "update layers set state = 'written' where rowid = (select max(rowid) from layers)"
    )
    server.start()
    assert safe.connect().files.read("f") == "kept"
    for lost in (running, unsynced):
        refusal = server.request("POST", f"/v2/sandboxes/{lost.sandbox_id}/connect").json()
        assert (refusal["code"], "lost" in refusal["message"]) == (404, True)


def test_guests_outlive_blockd_but_not_its_keeper_and_the_server_goes_on(own_server):
    server = own_server()
    running, paused = server.create(), server.create()
    paused.files.write("f", "kept")
    paused.pause()
    copy = "dd if=/bin/bash of=f bs=4k oflag=direct status=none; echo; sleep 0.1"
    loop = f"until [ -e stop ]; do {copy}; dd if=f iflag=direct status=none | cmp - /bin/bash; done"
    copying = running.commands.run(f"set -e; {loop}", background=True, timeout=0)
    for _ in itertools.islice(copying, 3):
        os.kill(server.blockd(), signal.SIGKILL)
    running.files.write("stop", "")
    assert copying.wait().exit_code == 0
    assert output(fork(running)[0], "dd if=f iflag=direct status=none | cmp - /bin/bash") == ""

    blockd = server.helpers()["blockd"]
    os.kill(blockd, signal.SIGKILL)
    eventually(lambda: server.helpers().get("blockd", blockd) != blockd)
    with pytest.raises(SandboxException, match="lost"):
        running.commands.run("true")
    assert paused.connect().files.read("f") == "kept"


@pytest.mark.slow
def test_a_snapshot_from_another_platform_is_refused_but_its_disk_boots(own_server):
    server = own_server()
    sandbox = server.create()
    output(sandbox, "echo disk >f; echo memory >/dev/shm/f; sync")
    snapshot = sandbox.create_snapshot(name="moved").snapshot_id
    server.query(
        "update snapshots set manifest = json_set(manifest, '$.platform.cpu', 'Elsewhere')"
        " where id = (select snapshot_id from tags where sandbox_id is not null)"
    )
    with pytest.raises(SandboxException, match=r"taken on .*Elsewhere.* this host has \w+"):
        server.create(snapshot)
    body = {"templateID": snapshot, "memory": False}
    booted = server.request("POST", "/v2/sandboxes", json=body).json()["sandboxID"]
    sandbox.pause()
    for each in (Sandbox.connect(booted, **server.options), sandbox.connect(on_resume="reboot")):
        assert output(each, "cat f /dev/shm/f 2>/dev/null; true") == "disk"


def test_servers_share_a_machine_and_never_a_home(server, sandbox, own_server):
    other = own_server()
    assert output(other.create(), "echo ok") == output(sandbox, "echo ok") == "ok"
    assert other.key != server.key
    assert server.sandbox_ids() == [sandbox.sandbox_id]

    environment = clean_environment(**{**server.variables, "API_ADDR": "127.0.0.1:0"})
    second = subprocess.run([*AENV, "serve"], env=environment, capture_output=True, text=True)
    assert second.returncode == 1
    assert "another aenv is using" in second.stderr


def test_a_host_that_shares_its_mounts_as_under_systemd_keeps_them(prepared_home, tmp_path):
    def mounts(pid):
        return sorted(
            line.split()[4] for line in Path(f"/proc/{pid}/mountinfo").read_text().splitlines()
        )

    server = Server(copy_home(prepared_home, tmp_path / "home"))
    share = "unshare", "--mount", "sh", "-ec", 'mount --make-rshared /; exec "$@"', "-"
    server.command, before = [*share, *AENV], mounts("self")
    with contextlib.closing(server.start()):
        assert output(server.create(), "echo ok") == "ok"
        assert mounts(server.process.pid) == before
