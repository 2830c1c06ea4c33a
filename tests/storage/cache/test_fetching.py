"""Guests on a repository that goes wrong, and on a cache that is too small."""

import subprocess
import time

import pytest
from e2b import SandboxException
from harness.guest import REREAD, Keeper, output
from harness.server import CacheGauge
from harness.waiting import eventually

MIB = 1 << 20
CHECK = "dd if=file bs=1M iflag=direct status=none | cksum"


def fill(sandbox, name, mib):
    """Past the guest's cache, so that it is not in a snapshot's memory."""
    pieces = f"for n in $(seq {mib}); do echo $n; cat /tmp/noise; done"
    write = f"dd of={name} bs=1M iflag=fullblock oflag=direct"
    output(sandbox, f"head -c 1M /dev/urandom >/tmp/noise; {pieces} | {write}; sync")


@pytest.mark.slow
def test_errors_cuts_and_flipped_bits_cost_only_time(s3_node, faults):
    first, second = s3_node(), s3_node()
    sandbox = first.create()
    Keeper.start(sandbox, 16)
    output(sandbox, "head -c 16M /dev/urandom >file; md5sum file >sums; sync")
    expected = Keeper.checksum(sandbox)
    faults.shares = dict.fromkeys(("500", "503", "429", "cut", "flip", "down"), 0.03)
    snapshot = sandbox.create_snapshot().snapshot_id
    eventually(lambda: first.request("GET", f"/snapshots/{snapshot}?wait=published").is_success)
    body = {"templateID": snapshot, "timeout": 900}
    made = eventually(
        lambda: second.request("POST", "/sandboxes", json=body).json().get("sandboxID")
    )
    restored = second.connect(made)
    assert Keeper.checksum(restored) == expected
    assert output(restored, f"{REREAD}; md5sum -c sums; cat /usr/bin/* | wc -c").startswith(
        "file: OK"
    )
    assert faults.struck > faults.shares.keys()
    faults.heal()
    assert first.aenv("verify").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [5, 65])
def test_guests_wait_out_an_outage_and_hold_up_nobody_else(s3_node, faults, seconds):
    first, second = s3_node(), s3_node()
    sandbox = first.create()
    Keeper.start(sandbox, 140)
    output(sandbox, "head -c 8M /dev/urandom >file; md5sum file >sums; sync")
    expected = Keeper.checksum(sandbox)
    first.published(f"/snapshots/{sandbox.create_snapshot(name='task').snapshot_id}")
    on_disk, in_memory, doomed = (second.create("task") for _ in range(3))
    for each in (on_disk, in_memory, doomed):
        output(each, "md5sum sums; cat sums")

    faults.shares, began = {"down": 1}, time.monotonic()
    ask = "echo 0 >/tmp/ask; cat /tmp/answer"
    work = (on_disk, "dd if=file iflag=direct bs=1M | md5sum"), (in_memory, ask), (doomed, ask)
    handles = [each.commands.run(command, background=True, timeout=0) for each, command in work]
    eventually(lambda: "and its guests wait" in second.log.read_text())
    assert doomed.kill()
    neighbour = second.create()
    assert output(neighbour, "echo fine") == "fine"
    taken = neighbour.create_snapshot().snapshot_id
    for method, path, body in (
        ("GET", f"/snapshots/{taken}?wait=published", None),
        ("POST", "/sandboxes", {"templateID": "unknown"}),
    ):
        refused = second.request(method, path, json=body)
        assert (refused.status_code, "the repository s3://" in refused.text) == (502, True)
    time.sleep(max(0, began + seconds - time.monotonic()))
    faults.heal()
    assert handles[0].wait().stdout.split()[0] == output(on_disk, "cat sums").split()[0]
    assert int(handles[1].wait().stdout) == expected
    eventually(lambda: second.request("GET", f"/snapshots/{taken}").json()["published"])

    impatient = s3_node(AENV_SNAPSHOT_FETCH_PATIENCE_SECS=1)
    output(lost := impatient.create("task"), "cat sums")
    faults.shares = {"down": 1}
    with pytest.raises(SandboxException, match=r"lost: .*the repository s3://.* failed"):
        lost.commands.run(ask)


def test_the_cache_stays_in_bounds_under_guests_that_read_more_than_it_holds(s3_node, faults):
    first = s3_node(AENV_SNAPSHOT_CACHE_MAX_SIZE_GB=0.125)
    faults.held = "/layers/"
    sandbox = first.create()
    fill(sandbox, "file", 300)
    first.durable(sandbox.create_snapshot(name="large").snapshot_id)
    eventually(lambda: first.node()["cache"]["unpublishedBytes"] > 300 * MIB)
    expected = output(sandbox, CHECK)
    assert not faults.served
    faults.heal()
    first.published("/snapshots/large")
    eventually(lambda: first.node()["cache"]["usedBytes"] < 128 * MIB)
    assert output(sandbox, CHECK) == expected
    assert sum(faults.served) > 150 * MIB

    second = s3_node(AENV_SNAPSHOT_CACHE_MAX_SIZE_GB=0.125)
    eventually(lambda: not second.node()["cache"]["unpublishedBytes"])
    with CacheGauge(second) as gauge:
        readers = [second.create("large") for _ in range(2)]
        handles = [each.commands.run(CHECK, background=True, timeout=0) for each in readers]
        assert [handle.wait().stdout.strip() for handle in handles] == [expected] * 2
    assert 64 * MIB < gauge.most <= 128 * MIB


@pytest.mark.slow
def test_on_a_full_disk_the_cache_makes_room_and_the_guest_goes_on(s3_node, tmp_path):
    first = s3_node()
    sandbox = first.create()
    fill(sandbox, "file", 150)
    expected = output(sandbox, CHECK)
    first.published(f"/snapshots/{sandbox.create_snapshot(name='large').snapshot_id}")

    (second := s3_node()).stop()
    layers = second.home / "layers"
    layers.rename(tmp_path / "kept")
    layers.mkdir()
    size = sum(path.stat().st_blocks * 512 for path in (tmp_path / "kept").iterdir()) + 110 * MIB
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "cache", layers], check=True)
    try:
        subprocess.run(["cp", "-a", f"{tmp_path}/kept/.", layers], check=True)
        assert output(second.start().create("large"), CHECK) == expected
        assert "the server's disk is full" in second.log.read_text()
        second.close()
    finally:
        subprocess.run(["umount", "--lazy", layers], check=True)
        subprocess.run(["rm", "-r", second.home], check=True)
