"""`aenv build-interpreter`, which builds its template as any client would."""

import shlex
from collections.abc import Sequence
from importlib.resources import files

from agentenv.cli.builds import Build
from agentenv.cli.client import Server

NAME = "code-interpreter-v1"
PACKAGES = ("matplotlib", "numpy", "pandas", "pillow", "scipy")

_SERVER = "/opt/aenv-interpreter.py"
_READY = 'curl -s -o /dev/null -w "%{http_code}" http://localhost:49999/contexts | grep -q "200"'


def build(packages: Sequence[str], index_url: str | None, memory_mib: int) -> None:
    source = files("agentenv.templates.interpreter").joinpath("server.py").read_text()
    index = ["--index-url", index_url] if index_url else []
    install = ["pip", "install", "--no-cache-dir", "--root-user-action=ignore", *index]
    scripts = (
        shlex.join([*install, "ipykernel", *packages]),
        f"printf %s {shlex.quote(source)} >{_SERVER}",
    )
    steps = [{"type": "RUN", "args": [script, "root"]} for script in scripts]
    commands = {"startCmd": f"exec python3 {_SERVER}", "readyCmd": _READY}
    made = Build.request(Server(), NAME, None, memory_mib)
    made.start({"fromTemplate": "base", "steps": steps, **commands})
    made.follow()
    print(NAME)
