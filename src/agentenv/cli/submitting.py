"""Reads a Dockerfile and its context, and gives the server what it lacks of them."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agentenv.cli.bars import bar, counted
from agentenv.cli.builds import Build
from agentenv.cli.client import route
from agentenv.cli.local_files import pieces_of
from agentenv.cli.signals import unwind_on_signals
from agentenv.cli.terminal import warn
from agentenv.errors import prefix_errors
from agentenv.templates.dockerfile import context, plans
from agentenv.templates.dockerfile.stages import Files, Stage


class Archive(NamedTuple):
    path: Path
    # None if it is empty.
    key: str | None


def read(
    dockerfile: Path, arguments: Mapping[str, str], target: str | None, image: str | None
) -> plans.Plan:
    text = context.read_text(dockerfile)
    with prefix_errors(str(dockerfile)):
        plan = plans.plan(text, arguments, target, image)
    for warning in plan.warnings:
        warn(f"{dockerfile}: {warning}")
    return plan


@contextlib.contextmanager
def packed(plan: plans.Plan, dockerfile: Path, root: Path) -> Iterator[dict[Files, Archive]]:
    """All of it comes before the build is asked for, so a mistake leaves nothing on the server."""
    unwind_on_signals()
    byte_bar = functools.partial(bar, unit="bytes")
    sources, archives = context.Context(root, dockerfile), dict[Files, Archive]()
    with tempfile.TemporaryDirectory(prefix="aenv-") as directory:
        for files in (step.files for stage in plan.stages for step in stage.steps):
            if files and files not in archives:
                path = Path(directory, str(len(archives)))
                with prefix_errors(f"{dockerfile}: line {files.line}"):
                    archives[files] = Archive(path, context.pack(sources, files, path, byte_bar))
        yield archives


def _send(build: Build, archive: Archive) -> None:
    place = build.server.get(route("/templates/{}/files/{}", build.template_id, archive.key))
    if place["present"]:
        return
    # The server may know itself by an address that this host cannot reach.
    path = f"{route('/uploads/{}', archive.key)}?{urlsplit(place['url']).query}"
    with (
        archive.path.open("rb") as file,
        bar("Sending the context", archive.path.stat().st_size, "bytes") as advance,
        build.server.request("PUT", path, counted(pieces_of(file), advance)) as reply,
    ):
        reply.json()


def upload(build: Build, plan: plans.Plan, archives: Mapping[Files, Archive]) -> dict[str, object]:
    """Returns the request that starts the build."""
    for archive in archives.values():
        if archive.key:
            _send(build, archive)

    def described(stage: Stage) -> dict[str, object]:
        steps = [
            {"type": step.kind, "args": step.arguments, "label": step.label, "filesHash": key}
            for step in stage.steps
            if (key := step.files and archives[step.files].key) or not step.files
        ]
        return {"fromImage": stage.image, "steps": steps}

    *earlier, last = map(described, plan.stages)
    return {**last, "dockerfile": {"escape": plan.escape, "stages": earlier}}
