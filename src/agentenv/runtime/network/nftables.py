"""libnftables, on the calling thread's network namespace.

It runs in helper processes, which are this module. In a server with over 1024 open files the
library would abort, and starting `nft` for each sandbox would cost more than its work does.
"""

import contextlib
import ctypes
import json
import os
import queue
import socket
import subprocess
import sys
from collections.abc import Iterator

from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.linux import CLONE_NEWNET, call

_AS_JSON = 1 << 4
_ANSWER_SECONDS = 120
_CPUS_PER_HELPER = 8


def library() -> ctypes.CDLL:
    """Load libnftables, or raise HostError."""
    try:
        found = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise HostError(f"libnftables is missing; {probes.install_hint('nftables')}") from None
    found.nft_ctx_new.restype = ctypes.c_void_p
    found.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
    found.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return found


def _serve(server: socket.socket) -> None:
    """Run the server's commands, each in the namespace that comes with it, until it has gone."""
    # It idles in a namespace of its own, so as not to keep alive the one that it was started in.
    call("unshare", CLONE_NEWNET)
    nft = library()
    with open("/proc/self/ns/net", "rb") as home, server.makefile("rb", buffering=1 << 16) as lines:
        while fds := socket.recv_fds(server, 1, 1)[1]:
            with open(fds[0], "rb") as namespace:
                call("setns", namespace.fileno(), CLONE_NEWNET)
            commands, as_json = json.loads(lines.readline())
            context = ctypes.c_void_p(nft.nft_ctx_new(0))
            nft.nft_ctx_buffer_output(context)
            nft.nft_ctx_buffer_error(context)
            nft.nft_ctx_output_set_flags(context, _AS_JSON if as_json else 0)
            failed = nft.nft_run_cmd_from_buffer(context, commands.encode())
            read = nft.nft_ctx_get_error_buffer if failed else nft.nft_ctx_get_output_buffer
            output = read(context)
            server.sendall(json.dumps([failed, output.decode(errors="replace")]).encode() + b"\n")
            nft.nft_ctx_free(context)
            call("setns", home.fileno(), CLONE_NEWNET)


# Each item is a helper process and the server's end of its socket, or None before its first use.
# The latest is used again, so that no more are started than are ever needed at once.
_helpers: queue.LifoQueue[tuple[subprocess.Popen[bytes], socket.socket] | None] = queue.LifoQueue()
for _ in range(1 + (os.cpu_count() or 1) // _CPUS_PER_HELPER):
    _helpers.put(None)


def _start_helper() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    ours.settimeout(_ANSWER_SECONDS)
    return process, ours


@contextlib.contextmanager
def _borrowed_helper() -> Iterator[tuple[subprocess.Popen[bytes], socket.socket]]:
    helper = _helpers.get()
    try:
        if not helper or helper[0].poll() is not None:
            helper = _start_helper()
        yield helper
    finally:
        _helpers.put(helper)


def run(commands: str, *, as_json: bool = False) -> str:
    """Run nft commands, which take effect together or not at all. It blocks."""
    with _borrowed_helper() as helper, open("/proc/thread-self/ns/net", "rb") as namespace:
        process, connection = helper
        try:
            socket.send_fds(connection, [b"!"], [namespace.fileno()])
            connection.sendall(json.dumps([commands, as_json]).encode() + b"\n")
            with connection.makefile("rb") as lines:
                failed, output = json.loads(lines.readline())
        except (OSError, ValueError) as error:
            process.kill()
            process.wait()
            raise HostError(f"the helper that sets rules has failed: {error}") from error
    if failed:
        raise HostError(f"nftables refused a rule: {output[:1000]}")
    return str(output)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, ValueError):
        _serve(socket.socket(fileno=0))
