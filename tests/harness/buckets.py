"""A real S3 server, and a proxy in front of it that is slow or goes wrong on request."""

import contextlib
import http.client
import os
import random
import secrets
import select
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import pytest

from agentenv.config.loading import load_settings
from agentenv.storage.repository.store import Repository
from harness.fetch import MINIO
from harness.waiting import eventually

BUCKET, USER, PASSWORD, DOMAIN = "snapshots", "tester", "not-a-secret", "s3.test"


def repository_of(variables):
    return Repository.of(load_settings(environ={k: str(v) for k, v in variables.items()}))


class Minio:
    def __init__(self, port):
        self.port = port

    @classmethod
    @contextlib.contextmanager
    def running(cls, directory):
        if not MINIO.exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                "there is no S3 server: install micromamba, and scripts/test fetches MinIO"
            )
        (directory / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        login = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(directory)}
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_DOMAIN": DOMAIN}
        command = [MINIO, "server", "--quiet", f"--address=127.0.0.1:{port}", directory]
        with subprocess.Popen(command, env=login | quiet, stdout=subprocess.DEVNULL) as process:
            try:
                eventually((self := cls(port))._is_ready)
                yield self
            finally:
                process.kill()

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            url = f"http://127.0.0.1:{self.port}/minio/health/cluster"
            return httpx.get(url, trust_env=False).is_success
        return False


def _has_ended(connection):
    (poll := select.poll()).register(connection, select.POLLIN)
    return bool(poll.poll(0))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.minio.port)
        with contextlib.closing(self.upstream), contextlib.suppress(ConnectionError):
            super().handle()

    def _refuse(self, status, code):
        body = f"<Error><Code>{code}</Code></Error>".encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def _pass_on(self):
        faults = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)._replace(scheme="", netloc="")
        faults.requests.append((self.command, url.path, url.query, self.headers["Host"]))
        fault = faults.choose(self.command, url.path)
        time.sleep(faults.delay)
        while faults.held and faults.held in url.path:
            time.sleep(0.05)
        if fault == "down":
            self.close_connection = True
            return None
        if fault in ("500", "503", "429"):
            return self._refuse(int(fault), "InternalError" if fault == "500" else "SlowDown")
        if fault == "flip" and body:
            body = faults.flipped(body)
        # MinIO closes idle connections, and the client could not have seen that coming.
        if self.upstream.sock and _has_ended(self.upstream.sock):
            self.upstream.close()
        self.upstream.request(self.command, url.geturl(), body, dict(self.headers))
        answer = self.upstream.getresponse()
        content = answer.read()
        is_object = self.command == "GET" and not url.query and answer.status < 300
        if is_object and "/layers/" in url.path:
            faults.served.append(len(content))
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        if answer.getheader("Transfer-Encoding"):
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if fault == "flip" and is_object and content:
            content = faults.flipped(content)
        self.close_connection = fault == "cut"
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        return None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _pass_on


class Faults(ThreadingHTTPServer):
    request_queue_size = 256

    @classmethod
    @contextlib.contextmanager
    def running(cls, minio):
        with cls(("127.0.0.1", 0), _Handler) as self:
            self.minio, self.requests, self.served = minio, [], []
            self._random = random.Random(0)
            self.heal()
            self.url = f"http://127.0.0.1:{self.server_port}"
            # Each has a repository of its own.
            self.variables = {
                "AENV_SNAPSHOT_REPOSITORY_BACKEND": "oss",
                "AENV_BACKEND_OSS_ENDPOINT": self.url,
                "AENV_BACKEND_OSS_BUCKET": BUCKET,
                "AENV_BACKEND_OSS_PREFIX": secrets.token_hex(4),
                "AENV_BACKEND_OSS_ACCESS_KEY_ID": USER,
                "AENV_BACKEND_OSS_ACCESS_KEY_SECRET": PASSWORD,
            }
            threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield self
            finally:
                self.heal()
                self.shutdown()

    def heal(self):
        # The share of requests for each of "down", "500", "503", "429", "cut" and "flip", among
        # those whose method and path have `only` in them. Those with `held` in their path wait.
        self.shares, self.only, self.held, self.delay = {}, "", "", 0
        self.struck = set()

    def choose(self, method, path):
        shares = {**self.shares, None: 1 - sum(self.shares.values())}
        if self.only not in f"{method} {path}":
            return None
        (fault,) = self._random.choices(list(shares), list(shares.values()))
        self.struck.add(fault)
        return fault

    def flipped(self, content):
        at = self._random.randrange(len(content))
        return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]

    def uploads(self):
        """The key of each layer whose upload has been finished."""
        return [
            path
            for method, path, query, _ in self.requests
            if "/layers/" in path and (method, "uploadId" in query) in (("PUT", 0), ("POST", 1))
        ]
