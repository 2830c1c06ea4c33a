"""Rate limits. These times are lower bounds, which a slow host only helps."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.guest import fork, output
from harness.vmms import VMMS

from agentenv.host.namespaces import NetworkNamespace
from agentenv.network.slot import WORKLOAD

MIB = 1 << 20


def seconds_of(sandbox, command):
    began = time.monotonic()
    output(sandbox, command)
    return time.monotonic() - began


def receive_all(listener):
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as stream:
        size = len(stream.read(2 * MIB))
        connection.sendall(b"\n")
        return size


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

    namespace = NetworkNamespace.of_process(server.vmm_of(sandbox))
    with namespace.entered():
        listener = socket.create_server((WORKLOAD.host_address, 9000))
    namespace.close()
    with listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(120)
        received = pool.submit(receive_all, listener)
        send = f"exec 3<>/dev/tcp/{WORKLOAD.host_address}/9000; head -c 2M /dev/zero >&3; read <&3"
        assert seconds_of(sandbox, send) > 2.5
        assert received.result() == 2 * MIB
