"""Building, listing, watching and deleting templates."""

import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, escaped, print_result, say, tables, unwind_on_signals, warn
from agentenv.client import Client, Json, route
from agentenv.errors import AenvError, BuildError, NotFound

INTERPRETER_PACKAGES = ("matplotlib", "numpy", "pandas", "pillow", "scipy")

_POLL_SECONDS = 0.3
_COLUMNS: tables.Columns = {
    "NAME": lambda item: ",".join(item["names"]),
    "TEMPLATE ID": "templateID",
    "STATUS": "buildStatus",
    "CPU": "cpuCount",
    "MEM (MiB)": "memoryMB",
    "DISK (MiB)": "diskSizeMB",
    "UPDATED": tables.when("updatedAt"),
    "IMAGE DIGEST": lambda item: (item.get("image") or "").partition("@")[2][:19],
}

start_options = options.together(
    click.option(
        "--start-cmd", help="Start this command, so that it already runs in every new sandbox."
    ),
    click.option(
        "--ready-cmd",
        help="Count the start command as ready once this command succeeds. Default: wait 20 s.",
    ),
    click.option(
        "--probe",
        type=options.PORT,
        metavar="PORT",
        help="Count the start command as ready once this port listens.",
    ),
)
wait_timeout = click.option(
    "--timeout",
    type=click.IntRange(0),
    metavar="SECS",
    help="Stop waiting after this many seconds. The build goes on.",
)


class Build(NamedTuple):
    """A template's build on the server."""

    client: Client
    name: str
    template_id: str
    id: str

    @classmethod
    def request(
        cls,
        client: Client,
        name: str,
        cpu: int | None,
        memory: int | None,
        tags: Sequence[str] = (),
    ) -> Self:
        """Create a build, which then waits for `start`."""
        body = {"name": name, "tags": tags, "cpuCount": cpu, "memoryMB": memory}
        created = client.call("POST", "/v3/templates", body)
        return cls(client, name, created["templateID"], created["buildID"])

    @classmethod
    def newest(cls, client: Client, name: str) -> Self:
        """Find a template's newest build, or that of one of its tags."""
        tag = name.partition(":")[2]
        builds = client.get(route("/templates/{}/builds", name))
        if not builds:
            raise NotFound(f"template {name!r} has no builds; `aenv template ls` lists the ready")
        # A build gets its tags only when it is ready.
        likely = (build for build in builds if tag in build["tags"] or build["status"] != "ready")
        build_id = next(likely, builds[0])["buildID"] if tag else builds[0]["buildID"]
        status = client.get(route("/templates/{}/builds/{}/status", name, build_id))
        return cls(client, name, status["templateID"], build_id)

    @property
    def path(self) -> str:
        """The build's route."""
        return route("/templates/{}/builds/{}", self.template_id, self.id)

    @property
    def watch_command(self) -> str:
        """The command with which a user can follow the build."""
        return f"aenv template watch {shlex.quote(self.name)}"

    def start(
        self, recipe: Json, start_cmd: str | None, ready_cmd: str | None, probe: int | None = None
    ) -> None:
        """Give the build its base, its steps and its commands, and start it."""
        if probe:
            # This is E2B's wording, which the server checks without running it.
            ready_cmd = f'[ -n "$(ss -Htuln sport = :{probe})" ]'
        commands = {"startCmd": start_cmd, "readyCmd": ready_cmd}
        self.client.call("POST", f"/v2{self.path}", {**recipe, **commands})

    def follow(self, seconds: float | None = None, show: Callable[[str], None] = say) -> None:
        """Show the build's log until it ends, and raise if it fails or takes too long."""
        began = time.monotonic()
        seen = 0
        with bar(f"Building {self.name}"):
            while True:
                status = self.client.get(f"{self.path}/status?logsOffset={seen}")
                for entry in status["logEntries"]:
                    if entry["level"] != "error":
                        show(escaped(entry["message"]))
                seen += len(status["logEntries"])
                if status["status"] in ("ready", "error"):
                    if not status["logEntries"]:
                        break
                elif seconds is not None and time.monotonic() > began + seconds:
                    raise AenvError(
                        f"the build goes on after {seconds} s; run `{self.watch_command}`"
                    )
                else:
                    time.sleep(_POLL_SECONDS)
        if status["status"] == "error":
            # The message's other lines repeat the end of the log.
            cause = status["reason"]["message"].partition("\n")[0].removesuffix(":")
            raise BuildError(f"the build failed: {escaped(cause)}")


def _wait_for(build: Build, seconds: int | None) -> None:
    build.follow(seconds)
    print_result(f"Build succeeded: template {build.template_id} is ready.")


def report_build(build: Build, *, wait: bool, seconds: int | None) -> None:
    """Announce a build that has started, and follow it if `wait` is set."""
    print_result(f"Created template {build.template_id} (build {build.id})")
    if wait:
        _wait_for(build, seconds)
    else:
        print_result("Build started.")
        print_result(f"Watch with: {build.watch_command}")


@click.group(cls=options.LazyGroup)
def template() -> None:
    """List, watch and delete templates."""


@template.command("list")
@options.output
def list_templates(output: str | None) -> None:
    """List the templates that are ready."""
    tables.show(list(open_client().paginate("/v2/templates")), _COLUMNS, output)


@template.command()
@options.reference("name")
@wait_timeout
def watch(name: str, timeout: int | None) -> None:
    """Follow a template's newest build, and fail if it does."""
    client = open_client()
    _wait_for(Build.newest(client, lookup.reference(client, name)), timeout)


@template.command()
@options.reference("names", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete templates, or with NAME:TAG only that tag. Their sandboxes stay."""
    client = open_client()
    for name in [lookup.reference(client, typed) for typed in names]:
        client.call("DELETE", route("/templates/{}", name))
        print_result(f"Deleted template {name}")


@click.command()
@click.argument("dockerfile", type=click.Path(exists=True, path_type=Path))
@click.option("--name", required=True, help="Give the template this name, as NAME or NAME:TAG.")
@click.option(
    "--context",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Let COPY and ADD read from this directory. Default: the Dockerfile's directory.",
)
@options.variables("--build-arg", help="Set the value of an ARG.")
@click.option(
    "--secret",
    multiple=True,
    metavar="id=ID,src=FILE|env=VARIABLE",
    help="Provide a secret for RUN --mount=type=secret, from a file or a variable.",
)
@click.option("--target", metavar="STAGE", help="Build this stage. Default: the last stage.")
@click.option(
    "--image", "--user-image", "image", help="Build on this image instead of the one in FROM."
)
@click.option(
    "--pull",
    is_flag=True,
    help="Ask the registry for FROM's image now, even if one of your templates has its name.",
)
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@options.size
@start_options
@click.option("--wait", "-w", is_flag=True, help="Follow the build, and fail if it does.")
@wait_timeout
def build(
    dockerfile: Path,
    name: str,
    context: Path | None,
    build_arg: dict[str, str],
    secret: tuple[str, ...],
    target: str | None,
    image: str | None,
    pull: bool,
    no_cache: bool,
    cpu: int | None,
    memory: int | None,
    start_cmd: str | None,
    ready_cmd: str | None,
    probe: int | None,
    wait: bool,
    timeout: int | None,
) -> None:
    """Build a template from a Dockerfile, or from a directory that has one.

    ENTRYPOINT and CMD are its start command, unless --start-cmd gives another or ''. If they end
    before the template is ready, as a test suite does, the template is booted without them.

    \b
    Example:
      aenv build ./task --name my-template --wait
    """
    from agentenv.cli.transfer import build_context

    options.exclusive(ready_cmd=ready_cmd, probe=probe)
    dockerfile = dockerfile / "Dockerfile" if dockerfile.is_dir() else dockerfile
    client = open_client()
    secrets = dict(map(build_context.read_secret, secret))
    plan = build_context.read(client, dockerfile, build_arg, target, image, pull=pull)
    for warning in plan.warnings:
        warn(f"{dockerfile}: {warning}")
    unwind_on_signals()
    with build_context.packed(plan, dockerfile, context or dockerfile.parent) as archives:
        created = Build.request(client, name, cpu, memory)
        recipe = build_context.upload(
            client, created.template_id, plan, archives, secrets, pull=pull
        )
    created.start({**recipe, "force": no_cache}, start_cmd, ready_cmd, probe)
    report_build(created, wait=wait or timeout is not None, seconds=timeout)


@click.command("build-interpreter")
@click.option(
    "--package",
    multiple=True,
    help="Install this package beside ipykernel. Default: common packages for data analysis.",
)
@click.option("--index-url", help="Have pip install from this package index.")
@click.option(
    "--memory-mb",
    type=options.POSITIVE,
    default=1024,
    help="Give the template this much memory, in MiB. Default: 1024.",
)
def build_interpreter(package: tuple[str, ...], index_url: str | None, memory_mb: int) -> None:
    """Build the template for E2B's code interpreter."""
    from importlib.resources import files

    source = files("agentenv.templates").joinpath("interpreter.py").read_text()
    server = "/opt/aenv-interpreter.py"
    ready = 'curl -s -o /dev/null -w "%{http_code}" http://localhost:49999/contexts | grep -q "200"'
    index = ["--index-url", index_url] if index_url else []
    install = ["pip", "install", "--no-cache-dir", "--root-user-action=ignore", *index]
    scripts = (
        shlex.join([*install, "ipykernel", *(package or INTERPRETER_PACKAGES)]),
        f"printf %s {shlex.quote(source)} >{server}",
    )
    steps = [{"type": "RUN", "args": [script, "root"]} for script in scripts]
    created = Build.request(open_client(), "code-interpreter-v1", None, memory_mb)
    created.start({"fromTemplate": "base", "steps": steps}, f"exec python3 {server}", ready)
    created.follow()
    print(created.name)
