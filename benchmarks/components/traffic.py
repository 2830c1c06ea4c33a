"""Files and ports through the server, beside a bare TCP connection to the same guest."""

import contextlib
import socket

from agentenv_bench.report import Target, print_table, print_targets
from agentenv_bench.samples import medians_in_turns, scratch_directory
from harness.guest import script
from harness.server import Server

from agentenv.host.linux import NetworkNamespace
from agentenv.runtime.network.slot import WORKLOAD

SIZE = 128 << 20
FILE = "/dev/shm/file"
# It moves the same file that the server does, with as little work as Python can.
PEER = f"""
    import socket
    listener, buffer = socket.create_server(("", 8000)), memoryview(bytearray(1 << 18))
    print("up")
    while connection := listener.accept()[0]:
        head = b""
        while not head.endswith(b"\\r\\n\\r\\n"):
            head += connection.recv(1)
        is_upload = head.startswith(b"POST")
        with connection, open("{FILE}", "wb" if is_upload else "rb", 0) as file:
            while is_upload and file.tell() < {SIZE}:
                file.write(buffer[: connection.recv_into(buffer)])
            size = 0 if is_upload else {SIZE}
            connection.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n" % size)
            while size and (count := file.readinto(buffer)):
                connection.sendall(buffer[:count])
"""


def exchange(connect, method, path, headers):
    """Return a function that moves the file once, over a connection from `connect`."""
    body = bytes(SIZE if method == "POST" else 0)
    headers = {**headers, "Connection": "close", "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"{method} {path} HTTP/1.1\r\n{lines}\r\n"

    def transfer():
        buffer, received = bytearray(1 << 20), 0
        with connect() as connection:
            connection.sendall(head.encode())
            connection.sendall(body)
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
            while count := connection.recv_into(buffer):
                received += count
        assert received + len(body) >= SIZE

    return transfer


with scratch_directory() as top, contextlib.closing(Server(top / "home").start()) as server:
    sandbox = server.create()
    next(iter(sandbox.commands.run(script(PEER), background=True, timeout=0)))
    headers = server.guest_headers(sandbox)
    namespace = NetworkNamespace.of_process(server.vmm_of(sandbox))

    def to_guest():
        """Connect to the guest's peer, past the server."""
        with namespace.entered():
            return socket.create_connection((WORKLOAD.guest_address, 8000))

    def to_server():
        """Connect to the server."""
        return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))

    with contextlib.closing(namespace):
        for direction, method in (("upload", "POST"), ("download", "GET")):
            took = medians_in_turns(
                5,
                bare=exchange(to_guest, method, "/", {}),
                file=exchange(to_server, method, f"/files?path={FILE}", headers),
                port=exchange(to_server, method, "/", {"Host": sandbox.get_host(8000)}),
            )
            rates = {name: (SIZE >> 20) * 1000 / ms for name, ms in took.items()}
            print_table([direction, "MiB/s"], rates.items())
            print_targets(
                Target.of(f"{n} {direction} / bare TCP", rates[n] / rates["bare"], "at least", 0.5)
                for n in ("file", "port")
            )
