"""A guest does its worst. The server's memory stays flat, and the neighbour's commands work."""

import contextlib
import itertools
import random
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness.guest import output, script
from harness.server import memory_of
from harness.waiting import eventually
from harness.world import OTHER

from agentenv import wire
from agentenv.host import linux, probes
from agentenv.runtime.guest.protocol import MAX_FRAME_BYTES, PORT, Frame
from agentenv.runtime.network.slot import CONTROL
from agentenv.server.envd.call import envelope

ALLOWED_GROWTH = 64 << 20


@contextlib.contextmanager
def undisturbed(server):
    neighbour, is_over = server.create(), threading.Event()
    output(neighbour, "true")

    def memory():
        pids = server.process.pid, server.blockd()
        return sum(map(memory_of, pids))

    def work():
        peak = 0
        for number in itertools.count():
            assert output(neighbour, f"echo {number} >f; sync f; cat f") == str(number)
            peak = max(peak, memory())
            if is_over.wait(0.2):
                return peak
        return None

    before = memory()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        try:
            yield neighbour
        finally:
            is_over.set()
    assert working.result() - before < ALLOWED_GROWTH


def garbage(draws):
    yield draws.randbytes(100_000)


def muddled_frames(draws):
    for _ in range(50):
        numbers = [draws.choice([-1, 0, 5, 2**62, -(2**63)]) for _ in range(draws.randrange(12))]
        fields = [draws.choice([each, draws.randbytes(8)]) for each in numbers]
        yield wire.frame(draws.choice([wire.OK, wire.OK, wire.ERROR, *Frame]), wire.pack(*fields))


def huge_lengths(_):
    yield struct.pack("<IB", 2**32 - 1, wire.OK)
    yield from itertools.repeat(bytes(1 << 20))


def endless_output(_):
    yield wire.frame(wire.OK, wire.pack(7, 0))
    yield from itertools.repeat(wire.frame(Frame.STDOUT, bytes(MAX_FRAME_BYTES)))


def endless_data(_):
    yield from itertools.repeat(wire.frame(Frame.DATA, bytes(MAX_FRAME_BYTES)))


def endless_nothing(_):
    yield from itertools.repeat(wire.frame(Frame.DATA) * 100_000)


def silence(_):
    yield b""


class StandIn:
    """It takes envd's address, in the sandbox's own namespace."""

    def __init__(self, vmm):
        self._namespace = linux.NetworkNamespace.of_process(vmm)
        self._ip("link set lo up")
        self._ip(f"address add {CONTROL.guest_address}/32 dev lo")
        self._listener = self._namespace.run(
            lambda: socket.create_server((CONTROL.guest_address, PORT))
        )
        self.manner, self.connections = silence, []
        threading.Thread(target=self._accept, daemon=True).start()

    def _ip(self, words):
        command = [probes.find_program("ip"), *words.split()]
        self._namespace.run(lambda: subprocess.run(command, check=True))

    def _accept(self):
        with contextlib.suppress(OSError):
            for number in itertools.count():
                self.connections.append(connection := self._listener.accept()[0])
                pieces = self.manner(random.Random(number))
                threading.Thread(target=self._say, args=[connection, pieces], daemon=True).start()

    @staticmethod
    def _say(connection, pieces):
        with connection, contextlib.suppress(OSError):
            for piece in pieces:
                connection.sendall(piece)
            while connection.recv(1 << 16):
                continue

    def hang_up(self):
        while self.connections:
            # Only its own thread closes it, or that could write to a reused descriptor.
            with contextlib.suppress(OSError):
                self.connections.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()
        # A paused sandbox may go on in the same namespace.
        self._ip(f"address delete {CONTROL.guest_address}/32 dev lo")
        self._namespace.close()


def test_a_stand_in_for_envd_harms_only_its_own_requests(server, sandbox):
    output(sandbox, "true")
    headers = server.guest_headers(sandbox) | {"Content-Type": "application/json"}
    stream, own = {"Content-Type": "application/connect+json"}, f"/sandboxes/{sandbox.sandbox_id}"
    requests = [
        ("POST", "/process.Process/Start", headers | stream, envelope({"process": {"cmd": "x"}})),
        ("POST", "/filesystem.Filesystem/WatchDir", headers | stream, envelope({"path": "/"})),
        ("POST", "/process.Process/List", headers, b"{}"),
        ("POST", "/filesystem.Filesystem/Stat", headers, b'{"path": "/"}'),
        ("POST", "/filesystem.Filesystem/ListDir", headers, b'{"path": "/"}'),
        ("POST", "/filesystem.Filesystem/GetWatcherEvents", headers, b'{"watcherId": "x"}'),
        ("GET", "/files?path=/f", headers, b""),
        ("POST", "/files?path=/f", headers | {"Content-Type": "application/octet-stream"}, b"x"),
        ("GET", f"{own}/metrics", {"X-API-Key": server.key}, b""),
        ("GET", f"{own}/processes", {"X-API-Key": server.key}, b""),
    ]

    def ask(request):
        """It reads for a while, as a client that gives up does."""
        method, path, sent, body = request
        options, deadline = {"headers": sent, "content": body, "timeout": 1}, time.monotonic() + 1
        with (
            contextlib.suppress(httpx.TransportError),
            httpx.stream(method, server.url + path, verify=False, **options) as answer,
        ):
            print(stand_in.manner.__name__, path, answer.status_code)
            for piece in answer.iter_raw():
                assert b"internal error" not in piece
                if time.monotonic() > deadline:
                    break

    def ask_all():
        with ThreadPoolExecutor(len(requests) // 2) as threads:
            list(threads.map(ask, requests))
        return stand_in.connections

    manners = garbage, *[muddled_frames] * 3, huge_lengths, endless_output, endless_data
    with undisturbed(server), contextlib.closing(StandIn(server.vmm_of(sandbox))) as stand_in:
        for stand_in.manner in (*manners, endless_nothing, silence):
            # On a slow machine, every client may give up before the server has connected.
            while not ask_all():
                continue
            if stand_in.manner is not silence:
                stand_in.hang_up()
        # With requests still waiting for it.
        sandbox.pause()
    assert output(sandbox.connect(), "echo ok") == "ok"


FLOODS = {
    "console": "yes '\033[2J flood' >/dev/console",
    "disk": "while :; do dd if=/dev/zero of=flood bs=1M count=200 oflag=direct; done",
    "network": script(f"""
        import itertools, socket
        out = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        for port in itertools.cycle(range(1, 65536)):
            for place in (("{OTHER}", port), ("10.9.9.9", port), ("10.254.1.1", 53)):
                out.sendto(bytes(12) if port % 2 else bytes(1200), place)
    """),
    "output": "yes",
}


@pytest.mark.slow
def test_floods_and_then_a_panic_leave_the_others_alone(world, server, sandbox):
    with undisturbed(server) as neighbour:
        for flood in FLOODS.values():
            sandbox.commands.run(flood, user="root", background=True, timeout=0).disconnect()
        eventually(lambda: "flood" in sandbox_log(server, sandbox) and server.refusals(sandbox))
        time.sleep(8)
        assert OTHER in output(neighbour, "curl -sS http://other.test")
        assert server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots").is_success
        with pytest.raises(Exception, match="guest_panic"):
            output(sandbox, "echo c >/proc/sysrq-trigger", user="root")
    assert "\033" not in server.log.read_text()


def sandbox_log(server, sandbox):
    return server.request("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
