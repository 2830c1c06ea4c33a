"""A node's disk: no one sandbox can fill it, and what frees room works when it is full."""

import json
import subprocess
import time

import pytest
from e2b import CommandExitException, RateLimitException, Sandbox
from harness.guest import REREAD, output
from harness.server import copy_home
from harness.waiting import eventually

from agentenv import sdk

MIB = 1 << 20
FILL = "yes | dd of=big bs=1M iflag=fullblock"


@pytest.fixture
def small_home(tmp_path, prepared_home):
    """A home on a file system of its own, which its repository shares."""
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1100M", "small", disk], check=True)
    yield copy_home(
        prepared_home, disk / "home", lambda *paths: subprocess.check_call(["cp", *paths])
    )
    subprocess.run(["umount", "--lazy", disk], check=True)


def disk_of(server):
    return server.request("GET", "/storage").json()[0]["disk"]


def test_the_biggest_writer_gets_enospc_and_its_neighbours_go_on(small_home, own_server):
    server = own_server(small_home)
    hog, neighbour = server.create(), server.create()
    filled = sdk.run(hog, FILL, timeout=900)
    assert ("No space left" in filled.stderr, "it wrote the most" in filled.error) == (True, True)
    output(hog, "sync")
    output(neighbour, "yes | head -c 20M >f; sync")
    neighbour.set_timeout(900)
    server.create(neighbour.create_snapshot().snapshot_id).kill()
    assert disk_of(server)["freeBytes"] > disk_of(server)["reserveBytes"]
    # No write that it was told had succeeded is lost.
    assert (
        output(hog, f"{REREAD}; yes | head -c $(stat -c %s big) | cmp - big && echo whole")
        == "whole"
    )
    output(hog, "rm big; yes | head -c 30M >again; sync")
    assert "waits: the server's disk is full" not in server.log.read_text()


def test_a_guest_that_undoes_its_limit_is_stopped_at_its_own_cost(small_home, own_server):
    server = own_server(small_home)
    hog, neighbour = server.create(), server.create()
    raw = "yes | dd of=/dev/vda bs=1M seek=4096 iflag=fullblock oflag=direct"
    hog.commands.run(raw, user="root", background=True, timeout=0).disconnect()
    eventually(lambda: "is stopped" in server.log.read_text(), 900)
    output(neighbour, "yes | head -c 20M >f; sync")
    assert sdk.run(hog, "true", timeout=1).timed_out
    assert "waits: the server's disk is full" not in server.log.read_text()


def test_what_is_deleted_is_collected_before_any_guest_is_refused(small_home, own_server):
    server = own_server(small_home)
    earlier = server.create()
    output(earlier, "head -c 150M /dev/urandom >f")
    earlier.pause(keep_memory=False)
    server.published(f"/sandboxes/{earlier.sandbox_id}")
    earlier.kill()
    eventually(lambda: disk_of(server)["repositoryGarbageBytes"] > 150 * MIB)
    eventually(lambda: disk_of(server)["freeBytes"] > 400 * MIB)
    disk = disk_of(server)
    size = disk["freeBytes"] - 2 * disk["reserveBytes"] + 60 * MIB
    output(server.create(), f"yes | head -c {size} >f && sync", timeout=900)


def test_deleting_killing_and_collecting_work_on_a_disk_that_is_full(small_home, own_server):
    server = own_server(small_home)
    running, paused = server.create(), server.create()
    snapshots = [running.create_snapshot().snapshot_id for _ in range(2)]
    paused.pause()
    for path in (f"/sandboxes/{paused.sandbox_id}", *(f"/snapshots/{s}" for s in snapshots)):
        server.published(path)

    def fill():
        with open(small_home.parent / "filler", "ab") as filler:
            subprocess.run(["cat", "/dev/zero"], stdout=filler, stderr=subprocess.DEVNULL)

    try:
        for step in (
            lambda: Sandbox.delete_snapshot(snapshots[1], **server.options),
            lambda: sdk.prune(running, snapshots[0]),
            paused.kill,
            running.kill,
        ):
            fill()
            assert step()
        assert (server.sandbox_ids(), server.snapshot_ids()) == ([], [])
        assert server.stop() == 0
        (small_home / "snapshot-store/repository/layers" / ("0" * 64)).touch()
        fill()
        collected = server.aenv("gc")
        assert (collected.returncode, "0" * 64 in collected.stdout) == (0, True), collected.stderr
    finally:
        (small_home.parent / "filler").unlink()


def test_a_key_is_held_to_its_quota_of_bytes(server):
    made = server.request("POST", "/api-keys", json={"name": "ann", "quotas": {"storageMB": 60}})
    try:
        hers = server.create(api_key=made.json()["key"])
        eventually(lambda: int(output(hers, "df -m --output=avail / | tail -1")) <= 60)
        with pytest.raises(CommandExitException, match="No space left"):
            output(hers, FILL)
        assert 30 * MIB < int(output(hers, "sync; stat -c %s big")) < 70 * MIB
        with pytest.raises(RateLimitException, match="60 storageMB"):
            hers.create_snapshot()
        hers.pause()
    finally:
        server.request("DELETE", "/api-keys/ann")


def test_only_a_sandbox_that_has_written_much_is_limited_and_only_while_room_is_short(own_fake):
    server = own_fake(AENV_ADMISSION_DISK_RESERVE_MIB=8)
    hog, quiet = server.create(), server.create()
    output(quiet, "echo little >f; sync")
    server.host.load.disk_free_bytes = 100 * MIB
    guest = server.vm_of(hog)

    def write_more():
        hog.files.write(f"f{time.time_ns()}", b"x" * MIB)
        output(hog, "sync")
        return guest.guest.disk_room

    assert eventually(write_more) == 84 * MIB
    server.host.load.disk_free_bytes = 15 * MIB
    eventually(lambda: guest.guest.disk_room == 0)
    assert server.vm_of(quiet).guest.disk_room is None
    server.host.load.disk_free_bytes = 1 << 40
    eventually(lambda: guest.guest.disk_room is None)


def test_df_tells_what_each_thing_and_each_key_takes(own_fake):
    server = own_fake()
    key = server.request("POST", "/api-keys", json={"name": "ann"}).json()["key"]
    hers = server.create(api_key=key)
    hers.files.write("f", b"x" * 3 * MIB)
    handle = hers.create_snapshot(name="big").snapshot_id
    hers.kill()

    def report(key):
        (node,) = server.request("GET", "/storage", {"X-API-Key": key}).json()
        return node

    (item,) = report(key)["items"]
    assert (item["kind"], item["name"], item["key"]) == ("snapshot", handle, "ann")
    assert 3 * MIB <= item["exclusiveBytes"] < item["bytes"]
    assert report(key)["keys"] == [{"key": "ann", "bytes": item["exclusiveBytes"]}]
    assert "disk" not in report(key)
    shown = server.client("df", "-o", "table")
    assert all(word in shown for word in (handle, "base", "ann", "Reclaimable"))
    assert json.loads(server.client("df"))[0]["disk"]["reserveBytes"] == 2048 * MIB
