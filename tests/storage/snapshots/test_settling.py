"""A host whose disk fills."""

import contextlib
import os
import subprocess

import pytest
from e2b import SandboxException
from harness.guest import REREAD, Keeper, output
from harness.server import copy_home
from harness.waiting import eventually


@pytest.fixture
def small_disk(tmp_path, prepared_home):
    layers = tmp_path / "home" / "layers"
    layers.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1G", "small", layers], check=True)
    copy_home(prepared_home, layers.parent, lambda *paths: subprocess.check_call(["cp", *paths]))

    @contextlib.contextmanager
    def full(but_mib=0):
        subprocess.run(["dd", "if=/dev/zero", f"of={layers}/filler", "bs=1M"], capture_output=True)
        os.truncate(layers / "filler", (layers / "filler").stat().st_size - (but_mib << 20))
        try:
            yield
        finally:
            (layers / "filler").unlink()

    yield layers.parent, full
    subprocess.run(["umount", "--lazy", layers], check=True)


def test_a_full_disk_is_reported_and_loses_nothing(small_disk, own_server):
    home, full = small_disk
    server = own_server(home)
    sandbox = server.create()
    Keeper.start(sandbox, 50)
    expected = Keeper.checksum(sandbox)
    output(sandbox, "echo kept >f; sync")

    with full():
        with pytest.raises(SandboxException, match="disk is full"):
            sandbox.create_snapshot()
        writer = sandbox.commands.run("yes | head -c 8M >g; sync; wc -c <g", background=True)
        eventually(lambda: "waits: the server's disk is full" in server.log.read_text())
    assert int(writer.wait().stdout) == 8 << 20

    status = f"/sandboxes/{sandbox.sandbox_id}?wait=durable"
    with full(but_mib=10), pytest.raises(SandboxException, match="not yet durable"):
        sandbox.pause()
    eventually(lambda: server.request("GET", status).json().get("durability") == "durable")
    assert Keeper.checksum(sandbox.connect()) == expected
    assert output(sandbox, f"{REREAD}; cat f; yes | head -c 8M | cmp - g") == "kept"
