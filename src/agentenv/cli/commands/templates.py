"""Building, listing, watching and deleting templates."""

from pathlib import Path

import click

from agentenv.cli import lookup, options, tables
from agentenv.cli.builds import Build, probe_command
from agentenv.cli.client import Server, route
from agentenv.cli.groups import Commands
from agentenv.cli.terminal import tell

_COLUMNS: tables.Columns = {
    "NAME": lambda each: ",".join(each["names"]),
    "TEMPLATE ID": "templateID",
    "STATUS": "buildStatus",
    "CPU": "cpuCount",
    "MEM (MiB)": "memoryMB",
    "DISK (MiB)": "diskSizeMB",
    "UPDATED": tables.when("updatedAt"),
}

starting = options.together(
    click.option("--start-cmd", help="What to have running in the template."),
    click.option("--ready-cmd", help="What succeeds once that is ready. Default: wait 20 s."),
    click.option("--probe", type=options.PORT, metavar="PORT", help="Ready once this listens."),
)
patience = click.option(
    "--timeout", type=click.IntRange(0), metavar="SECS", help="Stop waiting after this."
)


def _wait_for(build: Build, seconds: int | None) -> None:
    build.follow(seconds)
    tell(f"Build succeeded: template {build.template_id} is ready.")


def attend(build: Build, *, wait: bool, seconds: int | None) -> None:
    tell(f"Created template {build.template_id} (build {build.id})")
    if wait:
        _wait_for(build, seconds)
    else:
        tell("Build started.")
        tell(f"Watch with: {build.watch_command}")


@click.group(cls=Commands)
def template() -> None:
    """List, watch and delete templates."""


@template.command("list")
@options.output
def list_templates(output: str | None) -> None:
    """List the templates that are ready."""
    tables.show(list(Server().listed("/v2/templates")), _COLUMNS, output)


@template.command()
@options.reference("name")
@patience
def watch(name: str, timeout: int | None) -> None:
    """Follow a template's newest build, and fail if it does."""
    server = Server()
    _wait_for(Build.newest(server, lookup.reference(server, name)), timeout)


@template.command()
@options.reference("names", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete templates, or with NAME:TAG only that tag. Their sandboxes stay."""
    server = Server()
    for each in [lookup.reference(server, typed) for typed in names]:
        server.call("DELETE", route("/templates/{}", each))
        tell(f"Deleted template {each}")


@click.command()
@click.argument("dockerfile", type=click.Path(exists=True, path_type=Path))
@click.option("--name", required=True, help="The template's, as NAME or NAME:TAG.")
@click.option(
    "--context",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="What COPY and ADD read. Default: the Dockerfile's directory.",
)
@options.variables("--build-arg", help="A value for an ARG.")
@click.option("--target", metavar="STAGE", help="The stage to build. Default: the last.")
@click.option("--image", "--user-image", "image", help="Build on this, in place of FROM's.")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@options.size
@starting
@click.option("--wait", "-w", is_flag=True, help="Follow the build, and fail if it does.")
@patience
def build(
    dockerfile: Path,
    name: str,
    context: Path | None,
    build_arg: dict[str, str],
    target: str | None,
    image: str | None,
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

    ENTRYPOINT and CMD are its start command, unless --start-cmd gives another or ''.
    """
    from agentenv.cli import submitting

    options.exclusive(ready_cmd=ready_cmd, probe=probe)
    dockerfile = dockerfile / "Dockerfile" if dockerfile.is_dir() else dockerfile
    server, plan = Server(), submitting.read(dockerfile, build_arg, target, image)
    with submitting.packed(plan, dockerfile, context or dockerfile.parent) as archives:
        made = Build.request(server, name, cpu, memory)
        recipe = submitting.upload(made, plan, archives)
    start_cmd = plan.start_command if start_cmd is None else start_cmd
    commands = {"startCmd": start_cmd or None, "readyCmd": ready_cmd or probe_command(probe)}
    made.start({**recipe, **commands, "force": no_cache})
    attend(made, wait=wait or timeout is not None, seconds=timeout)


@click.command("build-interpreter")
@click.option(
    "--package", multiple=True, help="What to install beside ipykernel. Default: a set for data."
)
@click.option("--index-url", help="A package index for pip.")
@click.option("--memory-mb", type=options.POSITIVE, default=1024, help="The template's memory.")
def build_interpreter(package: tuple[str, ...], index_url: str | None, memory_mb: int) -> None:
    """Build the template for E2B's code interpreter."""
    from agentenv.cli import interpreter

    interpreter.build(package or interpreter.PACKAGES, index_url, memory_mb)
