"""Pulling, importing and exporting images."""

import contextlib
import json
import re
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import click

from agentenv.cli import lookup, options
from agentenv.cli.commands import templates
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import bar, counted, print_result, run_batch
from agentenv.cli.transfer.uploads import chunks_of
from agentenv.client import ApiError, Client, Json, route
from agentenv.errors import AenvError, InvalidRequest
from agentenv.templates.oci import references

# The lifetime of the sandbox that proves an image, in case this process dies before killing it.
_TRIAL_SECONDS = 30
_PATH = click.Path(path_type=Path, readable=False)


def _push(client: Client, snapshot: str, target: str) -> Json:
    """Have the server push a snapshot's disk to a registry."""
    with bar(f"Pushing {target}"):
        return client.call("POST", "/images/export", {"snapshotID": snapshot, "target": target})


def _save(client: Client, snapshot: str, output: Path) -> None:
    """Write a snapshot's disk as an OCI archive, which appears only once it is whole."""
    if output.is_dir() or not output.parent.is_dir():
        raise AenvError(f"--output: cannot write {output}; name a file in a directory that exists")
    body = json.dumps({"snapshotID": snapshot}).encode()
    with (
        tempfile.TemporaryDirectory(dir=output.parent) as directory,
        bar(f"Exporting {snapshot}", unit="bytes") as advance,
        client.stream("POST", "/images/export", body) as response,
    ):
        partial = Path(directory, "archive")
        with partial.open("wb") as file:
            file.writelines(counted(response.chunks(), advance))
        partial.replace(output)


def read_list(content: bytes, source: str) -> list[str]:
    """Parse a list of images, one a line, in which `#` begins a comment."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidRequest(f"{source} is not UTF-8 text; save it as that")
    names = (line.partition("#")[0].strip() for line in re.split("[\r\n]", text))
    return [name for name in names if name]


def _pull_all(
    client: Client, images: Sequence[str], cpu: int | None, memory: int | None, jobs: int
) -> None:
    """Make of each image the template that `Sandbox.create(image)` uses."""

    def pull(image: str) -> str:
        known = route("/snapshots/{}", references.parse(image))
        # Only a create can tell whether it has been booted at that size.
        if not (cpu or memory) and client.find(known):
            return f"Already have {image}"
        body = {"image": image, "cpuCount": cpu, "memoryMB": memory}
        body |= {"timeout": _TRIAL_SECONDS, "autoPause": False, "allowInternetAccess": False}
        trial = client.call("POST", "/sandboxes-cold", body)
        with contextlib.suppress(ApiError):
            client.kill(trial["sandboxID"])
        return f"Pulled {image}"

    images = list(dict.fromkeys(images))
    if failures := run_batch("Pulling", images, pull, jobs):
        raise AenvError(f"{failures} of {len(images)} images failed; a second run tries only those")


@click.command()
@click.argument("wanted", nargs=-1, metavar="IMAGE...")
@click.option(
    "--file",
    "-f",
    type=click.File("rb"),
    help="Read the images from this file, one on each line. Use - for stdin.",
)
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 64),
    default=4,
    help="Pull this many images at once. Default: 4.",
)
@click.option(
    "--name", help="Give the template this name. Default: the last part of the image's name."
)
@options.size
@templates.start_options
@click.option("--detach", "-d", is_flag=True, help="Start the pull, and do not wait for it.")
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

    \b
    Examples:
      aenv pull python:3.12
      aenv pull --file images.txt --jobs 8
    """
    options.exclusive(ready_cmd=ready_cmd, probe=probe)
    options.exclusive(detach=detach, timeout=timeout is not None)
    if file or len(wanted) > 1:
        if name or start_cmd or ready_cmd or probe or detach or timeout is not None:
            raise click.UsageError("With several images, only --jobs, --cpu and --memory apply.")
        listed = [*wanted, *read_list(file.read(), file.name)] if file else wanted
        if not listed:
            raise InvalidRequest("the list names no image; write one a line")
        _pull_all(open_client(), listed, cpu, memory, jobs)
        return
    if not wanted:
        raise click.UsageError("Give an IMAGE, or --file.")
    image = references.parse(wanted[0])
    # From now on python:3.12 means this template's tag, and has its size and its start command.
    tags = [] if name or image.is_digest else ["default", image.version]
    name = name or image.repository.rpartition("/")[2]
    build = templates.Build.request(open_client(), name, cpu, memory, tags)
    build.start({"fromImage": wanted[0], "dockerfile": {"pull": True}}, start_cmd, ready_cmd, probe)
    templates.report_build(build, wait=not detach, seconds=timeout)


@click.command("import")
@click.argument("source", type=_PATH)
@click.argument("name")
@click.option("--ref", help="Import the image with this name, if SOURCE holds several.")
def import_image(source: Path, name: str, ref: str | None) -> None:
    """Upload an OCI layout or a `docker save` archive, and make it a template.

    \b
    Example:
      aenv import app.tar my-template
    """
    client = open_client()
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            if not (source / "index.json").exists():
                raise AenvError(
                    f"{source} is no OCI layout: it has no index.json; give an OCI layout,"
                    " or an archive from `docker save`"
                )
            file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                archive.add(source, ".")
            size = file.tell()
            file.seek(0)
        else:
            file = stack.enter_context(source.open("rb"))
            size = source.stat().st_size
        advance = stack.enter_context(bar(f"Importing {name}", size or None, "bytes"))
        body = counted(chunks_of(file), advance)
        with client.stream("PUT", route("/images/{}", name, ref=ref), body) as response:
            print_result(response.json()["names"][0])


@click.command()
@options.reference("snapshot")
@click.option("--to", metavar="IMAGE", help="Push the image to a registry, under this name.")
@click.option("--output", type=_PATH, help="Write the image to this archive.")
def export(snapshot: str, to: str | None, output: Path | None) -> None:
    """Turn a snapshot's or a template's disk into an ordinary OCI image.

    \b
    Example:
      aenv export my-template --output app.tar
    """
    if bool(to) == bool(output):
        raise click.UsageError("Give either --to IMAGE or --output FILE.")
    client = open_client()
    snapshot = lookup.reference(client, snapshot)
    if output:
        _save(client, snapshot, output)
    elif to:
        print_result("{image}@{digest}".format_map(_push(client, snapshot, to)))


@click.command()
@click.argument("snapshot")
@click.option(
    "--target-repository",
    required=True,
    help="Push to this repository, such as registry.example.com/team/app.",
)
@click.option("--tag", default="latest", help="Give the image this tag. Default: latest.")
@click.option("--config", hidden=True)
def snapshot_image(snapshot: str, target_repository: str, tag: str, config: str | None) -> None:
    """AgentENV's name for `aenv export --to`. It prints the image's name."""
    if config:
        raise InvalidRequest(
            "--config cannot be used: this asks a running server; leave it out, and run `aenv auth`"
        )
    client = open_client()
    snapshot = lookup.reference(client, snapshot)
    print_result(_push(client, snapshot, f"{target_repository}:{tag}")["image"])
