"""Reads a Dockerfile and its context, and gives the server what it lacks of them."""

import base64
import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agentenv.cli.terminal import bar, counted
from agentenv.cli.transfer.uploads import chunks_of
from agentenv.client import ApiError, Client, route
from agentenv.errors import InvalidRequest, prefix_errors
from agentenv.templates.dockerfile import context, plans
from agentenv.templates.dockerfile.stages import Files, Stage


class Archive(NamedTuple):
    """The files of one COPY or ADD, and their key, which is None if there are none."""

    path: Path
    key: str | None


def read(
    client: Client,
    dockerfile: Path,
    arguments: Mapping[str, str],
    target: str | None,
    image: str | None,
    *,
    pull: bool,
) -> plans.Plan:
    """Plan a Dockerfile's build."""

    @functools.cache
    def triggers_of(name: str) -> list[str]:
        # If the image cannot be read, the build says so. It never drops such instructions.
        with contextlib.suppress(ApiError):
            return list(client.get(route("/image-triggers", name=name, pull=str(pull))))
        return []

    text = context.read_text(dockerfile)
    with prefix_errors(str(dockerfile)):
        return plans.plan(text, arguments, target, image, triggers_of)


@contextlib.contextmanager
def packed(plan: plans.Plan, dockerfile: Path, root: Path) -> Iterator[dict[Files, Archive]]:
    """Pack every COPY and ADD before the build is made, so a mistake leaves nothing behind."""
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


def read_secret(option: str) -> tuple[str, bytes]:
    """Return the ID and the value that a --secret names, as `docker build` reads that flag."""
    fields = dict(part.partition("=")[::2] for part in option.split(","))
    secret_id, kind = fields.get("id"), fields.get("type")
    if not secret_id or fields.keys() - {"id", "type", "src", "source", "env"}:
        raise InvalidRequest("--secret takes id=ID, and then src=FILE or env=VARIABLE")
    source = fields.get("src") or fields.get("source")
    is_variable = kind == "env" or "env" in fields or (not kind and not source)
    name = fields.get("env") or source or secret_id
    if is_variable and name in os.environ:
        return secret_id, os.fsencode(os.environ[name])
    if kind == "env" or "env" in fields:
        raise InvalidRequest(f"--secret {secret_id}: the variable {name} is not set")
    return secret_id, Path(name).expanduser().read_bytes()


def upload(
    client: Client,
    template_id: str,
    plan: plans.Plan,
    archives: Mapping[Files, Archive],
    secrets: Mapping[str, bytes],
    *,
    pull: bool,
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
    encoded = {name: base64.b64encode(value).decode() for name, value in secrets.items()}
    dockerfile = {"escape": plan.escape, "stages": earlier, "secrets": encoded, "pull": pull}
    return {**last, "dockerfile": dockerfile | {"description": plan.stages[-1].description}}
