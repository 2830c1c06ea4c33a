"""`aenv build-interpreter`, which builds its template as any client would."""

import json
import shlex
import time
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from agentenv.cli.client import request
from agentenv.cli.terminal import say
from agentenv.errors import AenvError

NAME = "code-interpreter-v1"
PACKAGES = ("matplotlib", "numpy", "pandas", "pillow", "scipy")

_SERVER = "/opt/aenv-interpreter.py"
_READY = 'curl -s -o /dev/null -w "%{http_code}" http://localhost:49999/contexts | grep -q "200"'
_POLL_SECONDS = 0.5


def _call(method: str, path: str, body: object = None) -> Any:
    with request(method, path, json.dumps(body).encode() if body else b"") as response:
        return json.loads(response.read() or "null")


def build(packages: Sequence[str], index_url: str | None, memory_mib: int) -> None:
    source = files("agentenv.interpreter").joinpath("server.py").read_text()
    index = ["--index-url", index_url] if index_url else []
    install = ["pip", "install", "--no-cache-dir", "--root-user-action=ignore", *index]
    scripts = (
        shlex.join([*install, "ipykernel", *packages]),
        f"printf %s {shlex.quote(source)} >{_SERVER}",
    )
    made = _call("POST", "/v3/templates", {"name": NAME, "memoryMB": memory_mib})
    path = f"/templates/{made['templateID']}/builds/{made['buildID']}"
    steps = [{"type": "RUN", "args": [script, "root"]} for script in scripts]
    commands = {"startCmd": f"exec python3 {_SERVER}", "readyCmd": _READY}
    _call("POST", f"/v2{path}", {"fromTemplate": "base", "steps": steps, **commands})
    seen = 0
    while True:
        status = _call("GET", f"{path}/status?logsOffset={seen}")
        for line in status["logs"]:
            say(line)
        seen += len(status["logs"])
        if status["status"] == "error":
            raise AenvError(status["reason"]["message"])
        if status["status"] == "ready":
            return print(NAME)
        time.sleep(_POLL_SECONDS)
