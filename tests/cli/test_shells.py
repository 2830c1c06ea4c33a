import os
import re
import signal
import socket

import pytest
from harness.guest import output
from harness.waiting import eventually
from harness.world import make_certificate


def test_exec_carries_streams_flags_and_statuses(aenv, sandbox):
    here, data = sandbox.sandbox_id, os.urandom(1 << 20)
    result = aenv.attempt("exec", here, "sh", "-c", "cat; echo err >&2; exit 3", input=data)
    assert (result.returncode, result.stdout == data, result.stderr) == (3, True, b"err\n")
    flags = "-u", "root", here, "--cwd", "/etc", "-e", "A=$(x) y"
    script = 'echo "$USER $PWD $A" "$@"'
    assert aenv("exec", *flags, "sh", "-c", script, "-", "--help", "--", "-u") == (
        "root /etc $(x) y --help -- -u"
    )
    assert aenv("exec", here, "-n", "--", "cat", input="unread") == ""
    assert aenv("exec", here, "true", input=data) == b""
    assert aenv.attempt("exec", here, "nosuch").returncode == 127
    assert "segmentation" in aenv.complaint("exec", here, "sh", "-c", "kill -SEGV $$", status=139)
    assert "timeout" in aenv.complaint("exec", here, "--timeout=1", "sleep", "100", status=124)
    assert "nobody2" in aenv.complaint("exec", here, "-u", "nobody2", "true", status=125)
    assert "leave out the group" in aenv.complaint("exec", here, "-u", "1:1", "true", status=125)


def test_an_interruption_or_a_closed_pipe_leaves_nothing_running(aenv, server, sandbox):
    waiting = "sh", "-c", "echo up; sleep 1000"
    for arguments, stop, status in (
        (("exec", sandbox.sandbox_id, *waiting), lambda it: it.send_signal(signal.SIGINT), 130),
        (("exec", sandbox.sandbox_id, "yes", "up"), lambda it: it.stdout.close(), 141),
        (("run", "base", "--", *waiting), lambda it: it.terminate(), 143),
    ):
        process = aenv.spawn(*arguments)
        assert process.stdout.readline() == "up\n"
        stop(process)
        assert (process.wait(120), process.stderr.read()) == (status, "")
        eventually(lambda: not sandbox.commands.list())
    assert server.sandbox_ids() == [sandbox.sandbox_id]


def test_the_terminal_resizes_interrupts_detaches_and_comes_back(aenv, server):
    first = aenv.terminal("start", "base", "--timeout=900")
    sandbox_id = first.expect(r"Started sandbox (\w+)")[1]
    first.expect(r"\$ ")
    first.type("X=kept; stty size\r")
    first.expect("30 100")
    first.resize(77, 21)
    first.type(
        "until [ \"$(stty size)\" = '21 77' ]; do :; done; sh -c 'echo $((6*7)); exec cat'\r"
    )
    first.expect(r"42\r\n")
    first.type("\x03")
    first.expect(r"\$ ")
    first.type("echo status $?\r")
    first.expect("status 130")
    first.type("\x1d")
    assert first.finish() == 0
    pid = re.search(r"Detached.*--pid (\d+)", first.screen)[1]

    second = aenv.terminal("cn", sandbox_id[:6], "--attach")
    second.expect(f"process {pid}")
    second.type("echo $X $(stty size)\r")
    second.expect("kept 30 100")
    aenv("pause", sandbox_id)
    assert second.finish() == 130
    assert f"--pid {pid}` resumes it" in second.screen

    third = aenv.terminal("connect", sandbox_id, "--pid", pid)
    third.expect("Attached")
    third.type("exit ${#X}\r")
    assert third.finish() == 4
    assert aenv("connect", sandbox_id, input="echo piped $X") == "piped"
    assert "/dev/pts/" in aenv.screen("exec", "-it", sandbox_id, "tty")


def test_port_forward_carries_raw_tcp_and_asks_for_the_token(aenv, server, sandbox):
    # It speaks first, is not HTTP, and answers only after the client has finished.
    sandbox.files.write(
        "reverse.py",
        "import socket\n"
        "listener = socket.create_server(('127.0.0.1', 7000)); print('up', flush=True)\n"
        "while client := listener.accept()[0]:\n"
        "    client.sendall(b'hi'); client.sendall(client.makefile('rb').read()[::-1])\n"
        "    client.close()\n",
    )
    next(iter(sandbox.commands.run("python3 reverse.py", background=True, timeout=0)))
    forwarder = aenv.spawn("port-forward", sandbox.sandbox_id, ":7000", "0:7001")
    served, closed = (int(re.search(r":(\d+) to", forwarder.stdout.readline())[1]) for _ in "12")
    for data in (b"", os.urandom(1 << 20)):
        with socket.create_connection(("127.0.0.1", served), 120) as client:
            assert client.recv(2) == b"hi"
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            assert client.makefile("rb").read() == data[::-1]
    with socket.create_connection(("127.0.0.1", closed), 120):
        assert "port is not open: 7001" in forwarder.stderr.readline()
    taken = aenv.complaint("port-forward", sandbox.sandbox_id, f"{served}:7000")
    assert "already in use" in taken

    upgrade = {"Connection": "upgrade", "Upgrade": "tcp"}
    assert server.port(sandbox, 49983, path="/tunnel?port=7000", headers=upgrade).status_code == 401
    allowed = server.guest_headers(sandbox)
    assert server.request("GET", "/tunnel?port=49983", allowed | upgrade).status_code == 400
    assert server.request("GET", "/tunnel?port=7000", allowed).status_code == 400
    assert output(sandbox, "echo alive") == "alive"
    sandbox.kill()
    assert forwarder.wait(120) == 1
    assert sandbox.sandbox_id in forwarder.stderr.read().splitlines()[-1]


@pytest.mark.slow
def test_everything_works_over_tls(offline, own_server, tmp_path):
    certificate, key = make_certificate(tmp_path, "127.0.0.1")
    files = {"AENV_TLS_CERTIFICATE_PATH": certificate, "AENV_TLS_KEY_PATH": key}
    server = own_server(SSL_CERT_FILE=certificate, **files)
    wary = offline.using(E2B_API_URL=server.url, E2B_API_KEY=server.key)
    assert "set SSL_CERT_FILE" in wary.complaint("ls")
    aenv = wary.using(SSL_CERT_FILE=certificate)
    here = aenv("start", "base", "-d", "--timeout=900")
    (tmp_path / "f").write_bytes(data := os.urandom(1 << 20))
    aenv("upload", here, tmp_path / "f", "d/")
    aenv("download", here, "d", tmp_path / "back")
    assert (tmp_path / "back" / "f").read_bytes() == data

    terminal = aenv.terminal("connect", here)
    terminal.expect(r"\$ ")
    terminal.type("python3 -m http.server 7000\r")
    terminal.expect("Serving HTTP")
    terminal.type("\x1d")
    assert terminal.finish() == 0
    forwarder = aenv.spawn("port-forward", here, ":7000")
    port = int(re.search(r":(\d+) to", forwarder.stdout.readline())[1])
    with socket.create_connection(("127.0.0.1", port), 120) as client:
        client.sendall(b"GET /d/f HTTP/1.0\r\n\r\n")
        assert client.makefile("rb").read().endswith(data)
        forwarder.send_signal(signal.SIGINT)
        assert (forwarder.wait(120), forwarder.stderr.read()) == (130, "")


def test_exec_with_a_fair_timeout_has_the_statuses_of_timeout(offline, fake, fake_sandbox):
    aenv, command = offline.using(**fake.exports), ("exec", fake_sandbox.sandbox_id)
    done = aenv.attempt(*command, "--fair-timeout", 900, "sh", "-c", "echo out; exit 3")
    assert (done.returncode, done.stdout) == (3, "out\n")
    assert aenv.attempt(*command, "--fair-timeout", 1, "sleep", "900").returncode == 124
