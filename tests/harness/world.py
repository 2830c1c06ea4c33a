"""A mock of the internet and of private networks, in a namespace that has no way out."""

import contextlib
import functools
import http.server
import os
import socket
import socketserver
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from agentenv.host.linux import NetworkNamespace
from harness.images import run
from harness.server import DNS_SERVER

# The tests' own namespace, which is the server's host.
HOST, HOST_V6 = "192.0.2.1", "2001:db8::1"
# Two sites share the first, as on a content delivery network.
SHARED, OTHER, V6 = "198.51.100.10", "198.51.100.20", "2001:db8::10"
PRIVATE = ("10.9.9.9", "172.16.9.9", "192.168.9.9", "100.64.9.9", "169.254.9.9")
NAMES = {
    "good.test": SHARED,
    "www.good.test": SHARED,
    "evil.test": SHARED,
    "other.test": OTHER,
    "rebound.good.test": PRIVATE[0],
}
ECHO, PROXY = 7000, 3128


def make_certificate(directory, *names):
    """It is its own authority. Returns its file and its key's."""
    files = directory / f"{names[0]}.pem", directory / f"{names[0]}.key"
    alternatives = ",".join(f"{'IP' if name[0].isdigit() else 'DNS'}:{name}" for name in names)
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-subj", "/CN=mock", "-addext", f"subjectAltName={alternatives}"),
        *("-out", files[0], "-keyout", files[1]),
    )
    return files


class _Site(http.server.SimpleHTTPRequestHandler):
    """It says who was asked, and where. Under /simple, it is a package index."""

    protocol_version = "HTTP/1.1"

    def __init__(self, world, *arguments):
        self.world = world
        super().__init__(*arguments, directory=world.wheels)

    def do_GET(self):
        if self.path.endswith(".whl"):
            return super().do_GET()
        self.world.requests.append((self.requestline, self.headers))
        asked = urlsplit(self.path).hostname or self.headers["Host"]
        text = f"{asked} at {self.connection.getsockname()[0]}"
        if self.path.startswith("/simple/"):
            text = "".join(f'<a href="/{name}">{name}</a>' for name in os.listdir(self.directory))
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(text))
        self.end_headers()
        return self.wfile.write(text.encode())

    def do_CONNECT(self):
        """As a proxy, it is every site itself."""
        self.world.requests.append((self.requestline, self.headers))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with self.world.tls.wrap_socket(self.connection.dup(), server_side=True) as inner:
            _Site(self.world, inner, self.client_address, self.server)
        self.close_connection = True

    def log_message(self, *_):
        pass


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        if isinstance(self.request, tuple):
            self.request[1].sendto(self.request[0], self.client_address)
            return
        while data := self.request.recv(65536):
            self.request.sendall(data)


class _Tcp(socketserver.ThreadingTCPServer):
    address_family, daemon_threads, allow_reuse_address = socket.AF_INET6, True, True

    def handle_error(self, *_):
        """Guests are cut off on purpose."""


class World:
    def __init__(self, directory):
        self.certificate, key = make_certificate(directory, *NAMES)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.certificate, key)
        self.namespace = NetworkNamespace.create()
        self.requests, self.questions, self.wheels = [], [], directory

    def _answer(self, request, client, _):
        query = dns.message.from_wire(request[0])
        response, name = dns.message.make_response(query), query.question[0].name.to_text()
        self.questions.append(name)
        address = HOST if name.endswith(".aenv.test.") else NAMES.get(name[:-1])
        if address and query.question[0].rdtype == dns.rdatatype.A:
            response.answer.append(dns.rrset.from_text(name, 60, "IN", "A", address))
        elif not address:
            response.set_rcode(dns.rcode.NXDOMAIN)
        request[1].sendto(response.to_wire(), client)

    def _link(self):
        def configure(*lines):
            subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

        place = f"/proc/{os.getpid()}/fd/{self.namespace.fd}"
        configure(
            f"link add world type veth peer host netns {place}",
            *(f"address add {HOST}/24 dev world", f"address add {HOST_V6}/64 dev world nodad"),
            *("link set world up", "route add default via 192.0.2.2"),
        )
        with self.namespace.entered():
            configure(
                *("address add 192.0.2.2/24 dev host", f"address add {V6}/64 dev host nodad"),
                *(f"address add {each} dev lo" for each in (SHARED, OTHER, DNS_SERVER, *PRIVATE)),
                *("link set host up", "link set lo up"),
            )

    def _servers(self):
        site = functools.partial(_Site, self)
        with self.namespace.entered():
            secure = _Tcp(("::", 443), site)
            secure.socket = self.tls.wrap_socket(secure.socket, True, do_handshake_on_connect=False)
            return [
                *(secure, _Tcp(("::", 80), site), _Tcp(("::", PROXY), site)),
                *(_Tcp(("::", ECHO), _Echo), socketserver.UDPServer((OTHER, ECHO), _Echo)),
                socketserver.UDPServer((DNS_SERVER, 53), self._answer),
            ]

    @classmethod
    @contextlib.contextmanager
    def running(cls, directory):
        self = cls(directory)
        with contextlib.ExitStack() as stack:
            stack.callback(self.namespace.close)
            self._link()
            stack.callback(run, "ip", "link", "delete", "world")
            # The last is on the host itself.
            for server in (*self._servers(), _Tcp(("::", ECHO), _Echo)):
                stack.enter_context(server)
                threading.Thread(target=server.serve_forever, args=[0.05]).start()
                stack.callback(server.shutdown)
            yield self
