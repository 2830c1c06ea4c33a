"""`aenv build-interpreter`, which builds its template as any client would."""

import shlex
from collections.abc import Sequence
from importlib.resources import files

from agentenv.cli.builds import Build
from agentenv.cli.credentials import open_client

NAME = "code-interpreter-v1"
PACKAGES = ("matplotlib", "numpy", "pandas", "pillow", "scipy")

_SERVER = "/opt/aenv-interpreter.py"
_READY = 'curl -s -o /dev/null -w "%{http_code}" http://localhost:49999/contexts | grep -q "200"'


def build(packages: Sequence[str], index_url: str | None, memory_mib: int) -> None:
    """Build the code interpreter's template on `base`, and print its name."""
    source = files("agentenv.templates.interpreter").joinpath("server.py").read_text()
    index = ["--index-url", index_url] if index_url else []
    install = ["pip", "install", "--no-cache-dir", "--root-user-action=ignore", *index]
    scripts = (
        shlex.join([*install, "ipykernel", *packages]),
        f"printf %s {shlex.quote(source)} >{_SERVER}",
    )
    steps = [{"type": "RUN", "args": [script, "root"]} for script in scripts]
    build = Build.request(open_client(), NAME, None, memory_mib)
    build.start({"fromTemplate": "base", "steps": steps}, f"exec python3 {_SERVER}", _READY)
    build.follow()
    print(NAME)
