"""HTTP, streams and WebSockets to a guest's ports."""

import contextlib
import io
import json
import os
import selectors
import shutil
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import httpx
import pytest
import websockets
from e2b import SandboxState
from harness.guest import output, script, serve_files
from harness.server import DNS_SERVER, clean_environment
from harness.waiting import eventually
from harness.world import make_certificate
from websockets.sync.client import connect

from agentenv.server.app import MAX_OPEN_REQUESTS

# It tells what it was sent. At /stream, it sends a line, waits for a file, and then fails.
MIRROR = """
    import http.server, json, os, ssl, sys, time, zlib
    class Mirror(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        def do_GET(self):
            self.send_response(200)
            if self.path == "/stream":
                self.send_header("Transfer-Encoding", "chunked"), self.end_headers()
                self.wfile.write(b"6\\r\\nfirst\\n\\r\\n")
                while not os.path.exists("go"):
                    time.sleep(0.1)
                os._exit(0)
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            seen = {name.lower(): value for name, value in self.headers.items()}
            text = json.dumps({"path": self.path, "body": zlib.crc32(body), **seen}).encode()
            self.send_header("Content-Length", len(text)), self.end_headers()
            self.wfile.write(text)
        do_POST = do_GET
    server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Mirror)
    if sys.argv[3:]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*sys.argv[3:])
        server.socket = context.wrap_socket(server.socket, True)
    print("up")
    server.serve_forever()
"""
DEAF = """
    import socket, time
    listener = socket.create_server(("", 8000), backlog=999)
    print("up"), time.sleep(999)
"""


def start(sandbox, code, arguments=""):
    next(iter(sandbox.commands.run(f"{script(code)} {arguments}", background=True, timeout=0)))


@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.1"])
def test_each_way_in_reaches_the_port_and_shows_it_no_secret(server, address):
    sandbox = server.create(network={"allow_public_traffic": False})
    start(sandbox, MIRROR, f"{address} 8000")
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    secrets = {**token, "X-API-Key": server.key, "Authorization": f"Bearer {server.key}"}
    secrets["X-Access-Token"] = server.guest_headers(sandbox)["X-Access-Token"]
    theirs = {"x-agentenv-sandbox-id": sandbox.sandbox_id, "x-agentenv-target-port": "8000"}
    body, path = os.urandom(3 << 20), "/sandboxes/a%2Fb?q=%20"
    for prefix, routing in (
        ("", {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}),
        ("/proxy", theirs),
        ("", {"Host": sandbox.get_host(8000)}),
    ):
        headers = {**routing, **secrets, "Own": "kept"}
        seen = server.request("POST", prefix + path, headers, content=body).json()
        assert (seen["path"], seen["body"], seen["own"]) == (path, zlib.crc32(body), "kept")
        assert not [secret for secret in (server.key, *secrets.values()) if secret in str(seen)]
        assert server.request("GET", prefix + path, routing).status_code == 403
    closed = server.port(sandbox, 8001, headers=token)
    assert (closed.status_code, "port is not open" in closed.json()["message"]) == (502, True)

    with httpx.stream("GET", f"{server.url}/proxy/stream", headers=theirs | token) as stream:
        lines = stream.iter_lines()
        assert next(lines) == "first"
        sandbox.files.write("go", "")
        with pytest.raises(httpx.TransportError):
            next(lines)


def test_a_host_mask_tls_inside_and_hidden_loopback(server, tmp_path):
    body = {"maskRequestHost": "app:${PORT}", "httpsPorts": [8443], "exposeLocalhostPorts": False}
    made = server.request("POST", "/v2/sandboxes", json={"network": body}).json()
    sandbox = server.connect(made["sandboxID"])
    for path in make_certificate(tmp_path, "inner"):
        sandbox.files.write(path.name, path.read_bytes())
    start(sandbox, MIRROR, "0.0.0.0 8443 inner.pem inner.key")
    serve_files(sandbox, 8000, "127.0.0.1")
    assert server.port(sandbox, 8443).json()["host"] == "app:8443"
    assert server.port(sandbox, 8000).status_code == 502


def test_a_websocket_goes_both_ways_and_ends_with_its_sandbox(server, sandbox, tmp_path):
    package = Path(websockets.__file__).parent
    archive = shutil.make_archive(tmp_path / "lib", "zip", package.parent, package.name)
    sandbox.files.write("lib.zip", io.BytesIO(Path(archive).read_bytes()))
    echo = """
        import sys; sys.path.append("lib.zip")
        from websockets.sync.server import serve
        with serve(lambda peer: [peer.send(each) for each in peer], "::1", 8000, family=10) as it:
            print("up"), it.serve_forever()
    """
    start(sandbox, echo)
    place = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    with connect(f"ws://{sandbox.get_host(8000)}/", sock=place, compression=None) as peer:
        for message in ("text", os.urandom(500_000)):
            peer.send(message)
            assert peer.recv(60) == message
        sandbox.kill()
        with pytest.raises(websockets.ConnectionClosedError):
            peer.recv(60)


def test_traffic_wakes_only_a_sandbox_that_asked_for_it(server):
    waking = server.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    serve_files(waking, 8000)
    (sleeping := server.create()).pause()
    waking.pause()
    assert not waking.is_running()
    assert server.port(waking, 8000).status_code == 200
    waking.pause()
    assert output(waking, "echo ok") == "ok"
    assert "it is paused" in server.port(sleeping, 8000).json()["message"]
    assert sleeping.get_info().state == SandboxState.PAUSED


def test_large_headers_and_too_many_requests_are_refused(server, sandbox):
    refusal = server.request("GET", "/health", {"Big": "x" * 65536})
    assert (refusal.status_code, "65536 bytes" in refusal.json()["message"]) == (431, True)
    assert server.request("GET", "/health", {"Big": "x" * 60000}).status_code == 204
    next(_stream := iter(sandbox.commands.run(script(DEAF), background=True, timeout=0)))
    with contextlib.ExitStack() as stack:
        answers = stack.enter_context(selectors.DefaultSelector())
        # They can arrive in any order.
        for _ in range(MAX_OPEN_REQUESTS + 1):
            connection = stack.enter_context(server.connection())
            connection.request("GET", "/", headers={"Host": sandbox.get_host(8000)})
            answers.register(connection.sock, selectors.EVENT_READ, connection)
        ((refused, _),) = answers.select(60)
        assert refused.data.getresponse().status == server.port(sandbox, 8001).status_code == 429
        # Whoever floods its ports takes nothing from its owner.
        assert (output(sandbox, "echo ok"), sandbox.is_running()) == ("ok", True)
    eventually(lambda: server.port(sandbox, 8001).status_code == 502)


TRAINER = """
import json, urllib.request
from e2b import Sandbox, Template, Volume
Template.build(Template().from_base_image().copy("f", "f"), "remote")
sandbox = Sandbox.create("remote")
server = sandbox.commands.run("python3 -um http.server 8000", background=True)
next(iter(server))
volume = Volume.create("v")
volume.write_file("/f", "volume")
urls = f"https://{sandbox.get_host(8000)}/f", sandbox.download_url("f")
print(json.dumps([
    *(urllib.request.urlopen(url).read().decode() for url in urls),
    len(sandbox.commands.run("yes | head -c 5000000").stdout),
    volume.read_file("/f"),
]))
"""


def test_a_remote_trainer_needs_only_the_url_and_the_key(own_server, world, tmp_path):
    """Its machine trusts the certificate, and its DNS knows the domain."""
    server = own_server(
        API_ADDR="0.0.0.0:8443", AENV_SANDBOX_PROXY_DOMAINS="aenv.test", AENV_TLS_LOCAL_CA=1
    )
    assert server.url == "https://api.aenv.test:8443"
    variables = {
        name: server.exports[name] for name in ("E2B_API_URL", "E2B_API_KEY", "SSL_CERT_FILE")
    }
    server.url = "https://127.0.0.1:8443"
    (tmp_path / "f").write_text("copied")
    (tmp_path / "trainer.py").write_text(TRAINER)
    (tmp_path / "resolv.conf").write_text(f"nameserver {DNS_SERVER}")
    with world.namespace.entered():
        printed = subprocess.check_output(
            [
                "unshare",
                "--mount",
                "sh",
                "-c",
                'mount --bind resolv.conf /etc/resolv.conf && exec "$@"',
                "-",
                sys.executable,
                "trainer.py",
            ],
            cwd=tmp_path,
            env=clean_environment(**variables),
        )
    assert json.loads(printed) == ["copied", "copied", 5000000, "volume"]


def test_a_given_certificate_is_served(own_server, tmp_path):
    certificate, key = make_certificate(tmp_path, "127.0.0.1")
    files = {"AENV_TLS_CERTIFICATE_PATH": certificate, "AENV_TLS_KEY_PATH": key}
    server = own_server(SSL_CERT_FILE=certificate, **files)
    assert server.url.startswith("https://")
    assert server.request("GET", "/health").status_code == 204
