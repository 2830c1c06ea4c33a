"""Rate limits. These times are lower bounds, which a slow host only helps."""

import time

import pytest
from harness.guest import fork, output, serve_files
from harness.vmms import VMMS

MIB = 1 << 20


def seconds_of(sandbox, command):
    began = time.monotonic()
    output(sandbox, command)
    return time.monotonic() - began


@pytest.mark.parametrize("vmm", VMMS[:3])
def test_disk_and_network_are_limited_in_a_fork_too(own_server, vmm):
    server = own_server(
        AENV_MACHINE_DISK_RATE_LIMIT_ENABLED=1,
        AENV_MACHINE_DISK_RATE_LIMIT_BANDWIDTH_BYTES_PER_SEC=16 * MIB,
        AENV_MACHINE_DISK_RATE_LIMIT_IOPS=200,
        AENV_MACHINE_NETWORK_RATE_LIMIT_ENABLED=1,
        AENV_MACHINE_NETWORK_RATE_LIMIT_BANDWIDTH_BYTES_PER_SEC=MIB // 2,
        **vmm,
    )
    (sandbox,) = fork(server.create())
    write = "dd if=/dev/zero of=f oflag=direct"
    assert seconds_of(sandbox, f"{write} bs=1M count=48") > 2.5
    assert seconds_of(sandbox, f"{write} bs=4k count=600") > 2.5

    serve_files(sandbox, 8000)
    sandbox.files.write("two", bytes(2 * MIB))
    began = time.monotonic()
    assert len(server.port(sandbox, 8000, "GET", "/two").content) == 2 * MIB
    assert time.monotonic() - began > 2.5
