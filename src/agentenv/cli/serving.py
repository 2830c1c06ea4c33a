"""Runs the server's side: `aenv setup`, `demo`, `serve`, `gateway` and `bench`."""

import asyncio
import gc
import os
import resource
import shlex
import signal
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from agentenv.cli import demo
from agentenv.cli.doctor import require_usable_host, require_vmm, settings_with_privileges
from agentenv.cli.terminal import progress, say
from agentenv.client import Client, Credentials
from agentenv.config import CPUS, Settings
from agentenv.config.loading import load_settings
from agentenv.server import console, serving
from agentenv.server.gateway import server as gateway_server
from agentenv.server.node import claimed, open_node
from agentenv.tasks import cancel_on
from agentenv.templates.base import SelfTestResults
from agentenv.templates.dependencies import Dependencies

T = TypeVar("T")
# What is run in a thread against a server that is ready, with the SDKs' variables.
_Job = Callable[[dict[str, str]], None]

# They mostly wait for the kernel. Python's own default never exceeds 32.
_THREADS = 4 + 4 * CPUS
_YOUNG_OBJECTS = 20_000


def stop_on_signals() -> asyncio.Event:
    """Return an event that SIGINT, SIGTERM and SIGHUP set.

    A second signal changes nothing, because leaving early would leave sandboxes running.
    """
    stop = asyncio.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def _announce(environment: dict[str, str]) -> None:
    say(f"Ready. The console is at {environment['E2B_API_URL']}{console.PATH}")
    say("Point the E2B SDKs here with:")
    lines = [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    if "E2B_API_KEY" not in environment:
        lines.append("# Set E2B_API_KEY to the api_key of the server's settings.")
    print("\n".join(lines), flush=True)


async def _run(
    settings: Settings, endpoint: serving.Endpoint | None, job: _Job | None = None
) -> None:
    """Open a node, and serve it at `endpoint` until a signal comes, or until `job` is done."""
    stop = stop_on_signals()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    # Each full collection would otherwise visit all the code that has been imported.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    _, port = endpoint.listener.getsockname()[:2] if endpoint else settings.listen_address
    async with open_node(settings, progress, stop, port, joins=endpoint is not None) as node:
        if endpoint and not stop.is_set():

            def restart() -> None:
                if not stop.is_set():
                    node.restart.set()
                stop.set()

            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, restart)
            jobs: list[asyncio.Task[None]] = []

            def begin(environment: dict[str, str]) -> None:
                if job:
                    jobs.append(asyncio.create_task(asyncio.to_thread(job, environment)))
                    jobs[0].add_done_callback(lambda _: stop.set())
                else:
                    _announce(environment)

            await serving.serve(node, endpoint, stop, begin)
            await asyncio.gather(*jobs)


def _warn_of_plain_http(settings: Settings) -> None:
    host = settings.listen_address[0]
    if not settings.tls.is_on and not host.startswith(("127.", "::1", "localhost")):
        say(
            f"warning: {settings.api_addr} speaks plain HTTP, so whoever sees its traffic has the"
            " key; set tls.local_ca, or keep that network private"
        )


def setup(config: Path | None) -> None:
    """Fetch what is missing, test the VMMs again, and build the base template."""
    settings = settings_with_privileges(config)
    require_usable_host(settings)
    with claimed(settings):
        Dependencies(settings).fetch(progress)
        SelfTestResults(settings).forget_failures()
        require_vmm(settings)
        uvloop.run(_run(settings, None))
    say(f"The base template is ready in {settings.home_path}.")


def serve(config: Path | None) -> None:
    """Run a node until it is told to stop."""
    _serve(settings_with_privileges(config), None)


def demonstrate(config: Path | None) -> None:
    """Run a node for as long as the demonstration takes."""

    def job(environment: dict[str, str]) -> None:
        # Among them is the certificate of the server's own authority, if it has one.
        os.environ.update(environment)
        key = settings.api_key or environment["E2B_API_KEY"]
        demo.run(Client(Credentials(environment["E2B_API_URL"], key, "the server's settings")))

    settings = settings_with_privileges(config)
    _serve(settings, job)
    say("The server has stopped. docs/tutorial.md shows how to start it for your own work.")


def _serve(settings: Settings, job: _Job | None) -> None:
    if settings.database_url:
        settings = settings.listening_by_default_on("0.0.0.0:8000")
    require_usable_host(settings)
    with claimed(settings), serving.bind(settings) as listener:
        endpoint = serving.Endpoint.of(settings, listener)
        _warn_of_plain_http(settings)
        Dependencies(settings).fetch(progress)
        SelfTestResults(settings).forget_failures(unless_repeated=True)
        require_vmm(settings)
        uvloop.run(_run(settings, endpoint, job))


def gateway(config: Path | None) -> None:
    """Run a cluster's gateway until it is told to stop."""

    async def run(endpoint: serving.Endpoint) -> None:
        await gateway_server.serve(settings, endpoint, stop_on_signals(), _announce)

    settings = load_settings(config).listening_by_default_on("0.0.0.0:8080")
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with serving.bind(settings) as listener:
        uvloop.run(run(serving.Endpoint.of(settings, listener)))


def run_benchmark(
    config: Path | None, benchmark: Callable[..., Coroutine[Any, Any, T]], plan: object
) -> T:
    """Check the host, fetch what guests need, and run a benchmark until it ends or is stopped."""

    async def run() -> T:
        measuring = benchmark(settings, plan, progress)
        return await cancel_on(stop_on_signals(), measuring)

    settings = settings_with_privileges(config)
    require_usable_host(settings)
    Dependencies(settings).fetch(progress)
    require_vmm(settings)
    return uvloop.run(run())
