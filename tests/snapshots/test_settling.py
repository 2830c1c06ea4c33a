"""A host whose disk fills."""

import contextlib
import subprocess

import pytest
from e2b import SandboxException
from harness.guest import Keeper, output
from harness.waiting import eventually


@pytest.fixture
def small_disk(tmp_path):
    layers = tmp_path / "home" / "layers"
    layers.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2G", "small", layers], check=True)

    @contextlib.contextmanager
    def full():
        subprocess.run(["dd", "if=/dev/zero", f"of={layers}/filler", "bs=1M"], capture_output=True)
        try:
            yield
        finally:
            (layers / "filler").unlink()

    yield layers.parent, full
    subprocess.run(["umount", "--lazy", layers], check=True)


def test_a_full_disk_is_reported_and_loses_nothing(small_disk, own_server):
    home, full = small_disk
    server = own_server(home)
    running, paused = server.create(), server.create()
    Keeper.start(paused, 50)
    expected = Keeper.checksum(paused)
    server.durable(paused.create_snapshot().snapshot_id)
    expected = Keeper.checksum(paused, after_changing_every=4096)
    output(running, "echo kept >f; sync")
    status = f"/sandboxes/{paused.sandbox_id}?wait=durable"

    with full():
        with pytest.raises(SandboxException, match="disk is full"):
            running.create_snapshot()
        writer = running.commands.run("yes | head -c 8M >g; sync; wc -c <g", background=True)
        eventually(lambda: "waits: the server's disk is full" in server.log.read_text())
        paused.pause()
        assert "not yet durable" in server.request("GET", status).json()["message"]

    assert int(writer.wait().stdout) == 8 << 20
    assert running.files.read("f") == "kept\n"
    eventually(lambda: server.request("GET", status).json().get("durability") == "durable")
    assert Keeper.checksum(paused.connect()) == expected
