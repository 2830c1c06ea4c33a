"""Docker's Engine API, for the harnesses that speak only that."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import click

from agentenv.cli import credentials, options
from agentenv.cli.terminal import Signalled, say, unwind_on_signals
from agentenv.client import Client

_MEMORY_MIB = 4096
# Each of these would send Docker's clients elsewhere, or have them speak TLS.
_CONFLICTING = "DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"


def _run(command: tuple[str, ...], variables: dict[str, str]) -> int:
    """Run a command to its end, and return its status as a shell would."""
    inherited = {name: value for name, value in os.environ.items() if name not in _CONFLICTING}
    with subprocess.Popen(command, env=inherited | variables) as child:
        # Ctrl-C reaches the command by itself, and it needs the socket to clean up.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: child.send_signal(received))
        status = child.wait()
    return 128 - status if status < 0 else status


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--socket",
    "path",
    type=click.Path(path_type=Path),
    help="Listen on the Unix socket at this path.",
)
@click.option(
    "--cpu",
    type=options.POSITIVE,
    metavar="COUNT",
    help="Give this many vCPUs to a container that has no --cpus.",
)
@click.option(
    "--memory",
    type=options.POSITIVE,
    default=_MEMORY_MIB,
    metavar="MIB",
    help=f"Give this much memory to a container that has no --memory. Default: {_MEMORY_MIB}.",
)
@click.option(
    "--lifetime",
    type=options.Duration(),
    default="24h",
    metavar="TIME",
    help="Remove a container that no client has used for this long. Default: 24h.",
)
@click.option("--verbose", "-v", is_flag=True, help="Print each request.")
def docker(
    command: tuple[str, ...],
    path: Path | None,
    cpu: int | None,
    memory: int,
    lifetime: int,
    verbose: bool,
) -> int:
    """Serve Docker's API on a socket, with a sandbox for each container.

    It prints the variables to export, and serves until it is stopped. With `-- COMMAND` it serves
    that command, and ends with it. Containers go on running either way.

    \b
    Example:
      aenv docker -- docker run --rm python:3.12 python -c 'print(1)'
    """
    from agentenv.cli.docker import serving
    from agentenv.cli.docker.engine import Engine
    from agentenv.cli.docker.state import Store

    logging.basicConfig(format="aenv docker: %(message)s")
    logging.getLogger("agentenv").setLevel(logging.DEBUG if verbose else logging.WARNING)
    found = credentials.load()
    engine = Engine(Client(found), Store(serving.state_directory(found)), cpu, memory, lifetime)
    unwind_on_signals()
    with contextlib.ExitStack() as stack:
        directory = engine.store.directory
        if command and not path:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-")))
        path = (path or directory / "docker.sock").absolute()
        stack.enter_context(serving.serving(engine, path))
        variables = {"DOCKER_HOST": f"unix://{path}", "DOCKER_BUILDKIT": "0"}
        if command:
            return _run(command, variables)
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}", flush=True)
        say("Serving Docker's API. Ctrl-C stops this, and leaves the containers running.")
        with contextlib.suppress(KeyboardInterrupt, Signalled):
            threading.Event().wait()
    return 0
