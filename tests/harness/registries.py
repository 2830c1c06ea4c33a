"""Debian's docker-registry on loopback, and a front for it that behaves as others do."""

import base64
import contextlib
import hashlib
import http.server
import json
import math
import socket
import subprocess
import threading
from urllib.parse import parse_qs, urlsplit

import httpx

from agentenv.templates.oci import spec
from harness.fetch import PROGRAMS
from harness.images import run
from harness.waiting import eventually

_PASSED_BACK = "Content-Range", "Docker-Content-Digest"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Registry:
    @classmethod
    @contextlib.contextmanager
    def running(cls, directory, login=None):
        """`login` is a name and a password, which it then asks for."""
        self = cls()
        self.directory, self.login, self.host = directory, login, f"127.0.0.1:{free_port()}"
        directory.mkdir()
        config = {
            "version": 0.1,
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(directory)}},
            "http": {"addr": self.host},
        }
        if login:
            (directory / "users").write_bytes(run("htpasswd", "-Bbn", *login))
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(directory / "users")}}
        (directory / "config").write_text(json.dumps(config))
        command = PROGRAMS / "docker-registry", "serve", directory / "config"
        with open(directory / "log", "wb") as log, subprocess.Popen(command, stderr=log) as job:
            try:
                eventually(self._listens)
                yield self
            finally:
                job.kill()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self.host.split(":")[1]))) == 0

    def push(self, layout, name, *options):
        login = ["--dest-creds", ":".join(self.login)] if self.login else []
        target = f"docker://{self.host}/{name}"
        run(
            "skopeo", "copy", "--dest-tls-verify=0", *login, *options, f"oci:{layout.image}", target
        )
        return f"{self.host}/{name}"

    def put_blob(self, repository, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        place = httpx.post(f"http://{self.host}/v2/{repository}/blobs/uploads/").headers["location"]
        httpx.put(f"{place}&digest={digest}", content=content, timeout=600).raise_for_status()
        return {"digest": digest, "size": len(content)}

    def put_manifest(self, name, kind=spec.MANIFEST, **fields):
        repository, tag = name.split(":")
        body = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
        url = f"http://{self.host}/v2/{repository}/manifests/{tag}"
        httpx.put(url, content=body, headers={"Content-Type": kind}).raise_for_status()
        return {"mediaType": kind, "digest": spec.digest_of(body), "size": len(body)}

    def put_image(self, name, layers, diff_ids, **config):
        """For what no tool would make. `layers` are descriptors."""
        config = {"os": "linux", "rootfs": {"type": "layers", "diff_ids": diff_ids}, **config}
        blob = self.put_blob(name.split(":")[0], json.dumps(config).encode())
        layers = [{"mediaType": spec.GZIP_LAYER, **layer} for layer in layers]
        return self.put_manifest(name, config={"mediaType": spec.CONFIG, **blob}, layers=layers)

    def file_of(self, digest):
        name = digest.removeprefix("sha256:")
        return self.directory / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data"


class Front:
    """Passes requests on. It redirects blobs to another origin, as registries do to a store."""

    def __init__(self, registry):
        self.registry = registry
        # If set, it asks for a token, which it gives to this name and password, or for () to all.
        self.login = None
        # Each answers one request in the registry's place: a status, or "cut".
        self.faults = []
        self.is_down = False
        self.paths, self.blob_bytes = [], 0
        # As on Docker Hub, only a GET of a manifest counts, and past the limit it gets 429.
        self.pulls, self.pull_limit = 0, math.inf
        # A blob's answer ends after so many bytes.
        self.cut_after = None
        # As a proxy cache has: a project's name after /v2. Other paths get a page of HTML.
        self.project = None
        # A token that has been given, and the one that has expired, which gets 403 as on ECR.
        self.token, self.expired_token = "granted", None

    @classmethod
    @contextlib.contextmanager
    def running(cls, registry):
        self = cls(registry)

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(handler):
                status, headers, body = self._answer(handler)
                handler.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    handler.send_header(name, value)
                handler.end_headers()
                handler.wfile.write(body * (handler.command != "HEAD"))

            do_POST = do_HEAD = do_GET

            def log_message(*_):
                pass

        with (
            httpx.Client(base_url=f"http://{registry.host}") as self._client,
            http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        ):
            self.host, self._port = f"127.0.0.1:{server.server_port}", server.server_port
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                yield self
            finally:
                server.shutdown()

    def _token(self, request):
        basic = "Basic " + base64.b64encode(":".join(self.login).encode()).decode()
        form = parse_qs(request.rfile.read(int(request.headers["Content-Length"] or 0)).decode())
        asked = parse_qs(urlsplit(request.path).query) | form
        is_known = request.headers["Authorization"] == basic or form.get("refresh_token") == [basic]
        if asked["service"] != ["front"] or (self.login and not is_known):
            return 401, {}, b""
        return 200, {}, json.dumps({"access_token": self.token}).encode()

    def _answer(self, request):
        path, is_store = request.path, request.headers["Host"].startswith("localhost")
        if self.is_down:
            return 503, {}, b""
        if path.startswith("/token"):
            return self._token(request)
        if is_store and request.headers["Authorization"]:
            return 400, {}, b"credentials have followed a redirect"
        if request.headers["Authorization"] == f"Bearer {self.expired_token}":
            return 403, {}, b""
        is_granted = request.headers["Authorization"] == f"Bearer {self.token}"
        if self.login is not None and not is_store and not is_granted:
            challenge = f'Bearer realm="http://{self.host}/token",service="front"'
            return 401, {"WWW-Authenticate": challenge}, b""
        if "/blobs/" in path and not is_store:
            return 307, {"Location": f"http://localhost:{self._port}{path}"}, b""
        if self.project and not path.startswith(f"/v2/{self.project}/"):
            return 200, {}, b"<html>"
        path = path.replace(f"/v2/{self.project}/", "/v2/")
        if request.command == "GET" and "/manifests/" in path:
            self.pulls += 1
            if self.pulls > self.pull_limit:
                return 429, {"Retry-After": 3600}, b""
        self.paths.append(path)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return fault, {"Retry-After": 0}, b""
        passed = {name: value for name in ("Accept", "Range") if (value := request.headers[name])}
        response = self._client.get(path, headers=passed)
        headers = {name: response.headers.get(name, "") for name in _PASSED_BACK}
        self.blob_bytes += len(response.content) * is_store
        if is_store and self.cut_after:
            request.close_connection = True
            headers["Content-Length"] = len(response.content)
            return response.status_code, headers, response.content[: self.cut_after]
        if fault == "cut":
            request.close_connection = True
            return 200, {"Content-Length": len(response.content)}, response.content[:10]
        return response.status_code, headers, response.content
