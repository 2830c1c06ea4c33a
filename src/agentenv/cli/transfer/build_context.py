"""Reads a Dockerfile and its context, and gives the server what it lacks of them."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agentenv.cli.terminal import bar, counted, unwind_on_signals, warn
from agentenv.cli.transfer.uploads import chunks_of
from agentenv.client import Client, route
from agentenv.errors import prefix_errors
from agentenv.templates.dockerfile import context, plans
from agentenv.templates.dockerfile.stages import Files, Stage


class Archive(NamedTuple):
    """The files of one COPY or ADD, and their key, which is None if there are none."""

    path: Path
    key: str | None


def read(
    dockerfile: Path, arguments: Mapping[str, str], target: str | None, image: str | None
) -> plans.Plan:
    """Plan a Dockerfile's build, and print its warnings."""
    text = context.read_text(dockerfile)
    with prefix_errors(str(dockerfile)):
        plan = plans.plan(text, arguments, target, image)
    for warning in plan.warnings:
        warn(f"{dockerfile}: {warning}")
    return plan


@contextlib.contextmanager
def packed(plan: plans.Plan, dockerfile: Path, root: Path) -> Iterator[dict[Files, Archive]]:
    """Pack every COPY and ADD before the build is made, so a mistake leaves nothing behind."""
    unwind_on_signals()
    byte_bar = functools.partial(bar, unit="bytes")
    sources = context.Context(root, dockerfile)
    archives: dict[Files, Archive] = {}
    with tempfile.TemporaryDirectory(prefix="aenv-") as directory:
        for files in (step.files for stage in plan.stages for step in stage.steps):
            if files and files not in archives:
                path = Path(directory, str(len(archives)))
                with prefix_errors(f"{dockerfile}: line {files.line}"):
                    archives[files] = Archive(path, context.pack(sources, files, path, byte_bar))
        yield archives


def _send(client: Client, template_id: str, archive: Archive) -> None:
    place = client.get(route("/templates/{}/files/{}", template_id, archive.key))
    if place["present"]:
        return
    # The server may know itself by an address that this host cannot reach.
    path = f"{route('/uploads/{}', archive.key)}?{urlsplit(place['url']).query}"
    with (
        archive.path.open("rb") as file,
        bar("Sending the context", archive.path.stat().st_size, "bytes") as advance,
        client.stream("PUT", path, counted(chunks_of(file), advance)) as response,
    ):
        response.json()


def upload(
    client: Client, template_id: str, plan: plans.Plan, archives: Mapping[Files, Archive]
) -> dict[str, object]:
    """Send the archives that the server lacks, and return the request that starts the build."""
    for archive in archives.values():
        if archive.key:
            _send(client, template_id, archive)

    def described(stage: Stage) -> dict[str, object]:
        steps = []
        for step in stage.steps:
            key = archives[step.files].key if step.files else None
            if key or not step.files:
                fields = {"type": step.kind, "args": step.arguments, "label": step.label}
                steps.append({**fields, "filesHash": key})
        return {"fromImage": stage.image, "steps": steps}

    *earlier, last = map(described, plan.stages)
    return {**last, "dockerfile": {"escape": plan.escape, "stages": earlier}}
