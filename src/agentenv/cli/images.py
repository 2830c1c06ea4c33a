"""`aenv import` and `aenv export`."""

import contextlib
import json
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from urllib.parse import quote, urlencode

from agentenv.cli.client import request
from agentenv.errors import AenvError


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AenvError(f"{error.filename}: {error.strerror}") from None


def upload(source: Path, name: str, ref: str | None) -> None:
    path = f"/images/{quote(name, safe='')}?{urlencode({'ref': ref} if ref else {})}"
    with _translating(), contextlib.ExitStack() as stack:
        if source.is_dir():
            if not (source / "index.json").exists():
                raise AenvError(f"{source} is no OCI layout: it has no index.json")
            body: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            with tarfile.open(fileobj=body, mode="w", dereference=True) as archive:
                archive.add(source, ".")
            body.seek(0)
        else:
            body = stack.enter_context(source.open("rb"))
        with request("PUT", path, body) as response:
            print(json.load(response)["names"][0])


def export(snapshot: str, target: str | None, output: Path | None) -> None:
    if (target is None) == (output is None):
        raise AenvError("give either --to IMAGE or --output FILE")
    body = json.dumps({"snapshotID": snapshot, "target": target}).encode()
    with _translating(), request("POST", "/images/export", body) as response:
        if output is None:
            return print("{image}@{digest}".format_map(json.load(response)))
        with tempfile.TemporaryDirectory(dir=output.parent) as directory:
            with open(partial := Path(directory, "archive"), "wb") as file:
                shutil.copyfileobj(response, file)
            partial.replace(output)
    return None
