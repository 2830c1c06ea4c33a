"""Pulling, importing and exporting images."""

from pathlib import Path
from typing import IO

import click

from agentenv.cli import lookup, options
from agentenv.cli.builds import Build
from agentenv.cli.commands import templates
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import print_result
from agentenv.cli.transfer import images
from agentenv.errors import InvalidRequest
from agentenv.templates.oci import references

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("wanted", nargs=-1, metavar="IMAGE...")
@click.option("--file", "-f", type=click.File("rb"), help="A list of images, one a line, or -.")
@click.option("--jobs", "-j", type=click.IntRange(1, 64), default=4, help="At once. Default: 4.")
@click.option("--name", help="The template's. Default: the last part of the image's.")
@options.size
@templates.start_options
@click.option("--detach", "-d", is_flag=True, help="Do not wait for it.")
@templates.wait_timeout
def pull(
    wanted: tuple[str, ...],
    file: IO[bytes] | None,
    jobs: int,
    name: str | None,
    cpu: int | None,
    memory: int | None,
    start_cmd: str | None,
    ready_cmd: str | None,
    probe: int | None,
    detach: bool,
    timeout: int | None,
) -> None:
    """Make templates of images.

    One IMAGE gets a short name: python:3.12 becomes python. With several, or --file, each keeps its
    own name; failures are reported, and a second run does only what is left.
    """
    options.exclusive(ready_cmd=ready_cmd, probe=probe)
    options.exclusive(detach=detach, timeout=timeout is not None)
    if file or len(wanted) > 1:
        if name or start_cmd or ready_cmd or probe or detach or timeout is not None:
            raise click.UsageError("With several images, only --jobs, --cpu and --memory apply.")
        listed = [*wanted, *images.read_list(file.read(), file.name)] if file else wanted
        if not listed:
            raise InvalidRequest("the list names no image; write one a line")
        images.pull_all(open_client(), listed, cpu, memory, jobs)
        return
    if not wanted:
        raise click.UsageError("Give an IMAGE, or --file.")
    image = references.parse(wanted[0])
    # Once a template has its name, python:3.12 can mean only that template's tag.
    tags = [] if name or image.is_digest else ["default", image.version]
    name = name or image.repository.rpartition("/")[2]
    build = Build.request(open_client(), name, cpu, memory, tags)
    build.start({"fromImage": wanted[0], "dockerfile": {}}, start_cmd, ready_cmd, probe)
    templates.report_build(build, wait=not detach, seconds=timeout)


@click.command("import")
@click.argument("source", type=_PATH)
@click.argument("name")
@click.option("--ref", help="Which image, if it holds several.")
def import_image(source: Path, name: str, ref: str | None) -> None:
    """Upload an OCI layout or a `docker save` archive, and make it a template."""
    print_result(images.upload(open_client(), source, name, ref))


@click.command()
@options.reference("snapshot")
@click.option("--to", metavar="IMAGE", help="An image's name in a registry.")
@click.option("--output", type=_PATH, help="An archive to write.")
def export(snapshot: str, to: str | None, output: Path | None) -> None:
    """Turn a snapshot's or a template's disk into an ordinary OCI image."""
    if bool(to) == bool(output):
        raise click.UsageError("Give either --to IMAGE or --output FILE.")
    client = open_client()
    snapshot = lookup.reference(client, snapshot)
    if output:
        images.save(client, snapshot, output)
    elif to:
        print_result("{image}@{digest}".format_map(images.push(client, snapshot, to)))


@click.command()
@click.argument("snapshot")
@click.option("--target-repository", required=True, help="Such as registry.example.com/team/app.")
@click.option("--tag", default="latest", help="Default: latest.")
@click.option("--config", hidden=True)
def snapshot_image(snapshot: str, target_repository: str, tag: str, config: str | None) -> None:
    """AgentENV's name for `aenv export --to`. It prints the image's name."""
    if config:
        raise InvalidRequest(
            "--config cannot be used: this asks a running server; leave it out, and run `aenv auth`"
        )
    client = open_client()
    snapshot = lookup.reference(client, snapshot)
    print_result(images.push(client, snapshot, f"{target_repository}:{tag}")["image"])
