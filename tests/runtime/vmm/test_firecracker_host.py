"""Firecracker under a stream of packets, under a high limit on files, and without io_uring."""

import contextlib
import socket
import threading
from pathlib import Path

import pytest
from harness.guest import output
from harness.vmms import needs_firecracker, needs_kvm

from agentenv.runtime.network.slot import CARDS, NetworkSlot

pytestmark = [needs_firecracker, needs_kvm]
IO_URING = Path("/proc/sys/kernel/io_uring_disabled")


@contextlib.contextmanager
def packets_for(server, sandbox):
    """Send the guest's cards packets for as long as the block runs."""
    is_over = threading.Event()
    with contextlib.closing(NetworkSlot.of_process(server.vmm_of(sandbox))) as slot:
        out = slot.namespace.run(lambda: socket.socket(type=socket.SOCK_DGRAM))

    def send():
        while not is_over.wait(0.02):
            for card in CARDS:
                with contextlib.suppress(OSError):
                    out.sendto(b"x", (card.guest_address, 9))

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        is_over.set()
        sender.join()
        out.close()


def test_a_wake_and_a_hand_over_go_well_under_a_stream_of_packets(own_server):
    server = own_server(AENV_VMM_DRIVER="firecracker", AENV_SNAPSHOT_COPY_LIMIT_MIB=0)
    sandbox = server.create(timeout=9000)
    pid = server.vmm_of(sandbox)
    assert "FDSize" in (status := Path(f"/proc/{pid}/status").read_text())
    assert 256 <= int(status.partition("FDSize:")[2].split()[0]) <= 2048
    with packets_for(server, sandbox):
        for number, move in enumerate((server.hibernate, lambda each: each.create_snapshot())):
            output(sandbox, f"echo {number} >/dev/shm/number")
            move(sandbox)
            assert output(sandbox, "cat /dev/shm/number") == str(number)
            assert server.vmm_of(sandbox) != pid
            pid = server.vmm_of(sandbox)
    assert "virtio" not in output(sandbox, "sudo dmesg --level err,warn")


def test_it_runs_where_io_uring_is_off_and_its_snapshots_restore_where_that_is_on(
    own_server, tmp_path
):
    if not Path("/lab").exists():
        pytest.skip("it changes a setting of the kernel, which only the lab's may be")
    IO_URING.write_text("2")
    try:
        server = own_server(tmp_path / "home", AENV_VMM_DRIVER="firecracker")
        assert "without io_uring" in server.log.read_text()
        sandbox = server.create(timeout=9000)
        output(sandbox, "echo kept >f; sync")
        server.stop()
    finally:
        IO_URING.write_text("0")
    assert output(server.start().connect(sandbox.sandbox_id), "dd if=f iflag=direct") == "kept"
