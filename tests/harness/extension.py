"""An operator's extension, which remembers the hooks that it is sent."""

import collections
import contextlib
import http.server
import json
import threading


class Extension(http.server.ThreadingHTTPServer):
    """It accepts every hook, and takes a patch for the sandbox's new parameters."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # The name and the body of each hook, in order.
        self.heard = []

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        with cls() as extension:
            threading.Thread(target=extension.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield extension
            finally:
                extension.shutdown()

    def unstopped(self):
        """Return, for each run of a sandbox, by how many its starts outnumber its stops."""
        balance = collections.Counter()
        for name, body in list(self.heard):
            balance[body["sandboxInstanceId"]] += -1 if name == "stop" else 1
        return {instance: count for instance, count in balance.items() if count}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heard.append((self.path.removeprefix("/sandbox-hook/"), body))
        self.send_response(200)
        self.end_headers()
        if "patch" in body:
            self.wfile.write(json.dumps({"customExtensionParams": body["patch"]}).encode())

    def log_message(self, *_):
        pass
