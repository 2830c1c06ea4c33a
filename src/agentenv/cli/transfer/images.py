"""Imports, exports and pulls images."""

import contextlib
import json
import re
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from agentenv.cli.terminal import bar, counted, run_batch
from agentenv.cli.transfer import chunks_of
from agentenv.errors import AenvError, InvalidRequest
from agentenv.sdk.client import ApiError, Client, Json, route
from agentenv.templates.oci import references

# The lifetime of the sandbox that proves an image, in case this process dies before killing it.
_TRIAL_SECONDS = 30


def upload(client: Client, source: Path, name: str, ref: str | None) -> str:
    """Import an OCI layout or an archive, and return the template's name."""
    with contextlib.ExitStack() as stack:
        if source.is_dir():
            if not (source / "index.json").exists():
                raise AenvError(f"{source} is no OCI layout: it has no index.json")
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
            return str(response.json()["names"][0])


def push(client: Client, snapshot: str, target: str) -> Json:
    """Have the server push a snapshot's disk to a registry."""
    with bar(f"Pushing {target}"):
        return client.call("POST", "/images/export", {"snapshotID": snapshot, "target": target})


def save(client: Client, snapshot: str, output: Path) -> None:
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


def pull_all(
    client: Client, images: Sequence[str], cpu: int | None, memory: int | None, jobs: int
) -> None:
    """Make of each image the template that `Sandbox.create(image)` uses."""

    def pull(image: str) -> str:
        known = route("/snapshots/{}", references.parse(image))
        # Only a create can tell whether it has been booted at that size.
        if not (cpu or memory) and client.find(known):
            return f"Already have {image}"
        body = {"image": image, "cpuCount": cpu, "memoryMB": memory, "secure": True}
        body |= {"timeout": _TRIAL_SECONDS, "autoPause": False, "allowInternetAccess": False}
        trial = client.call("POST", "/sandboxes-cold", body)
        with contextlib.suppress(ApiError):
            client.kill(trial["sandboxID"])
        return f"Pulled {image}"

    images = list(dict.fromkeys(images))
    if failures := run_batch("Pulling", images, pull, jobs):
        raise AenvError(f"{failures} of {len(images)} images failed; a second run tries only those")
