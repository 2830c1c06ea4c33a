"""Images in and out of a server."""

import contextlib
import json
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from agentenv.cli.bars import bar, counted
from agentenv.cli.client import Json, Server, route
from agentenv.cli.local_files import pieces_of
from agentenv.errors import AenvError


def upload(server: Server, source: Path, name: str, ref: str | None) -> str:
    """Returns the template's name."""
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
            file, size = stack.enter_context(source.open("rb")), source.stat().st_size
        advance = stack.enter_context(bar(f"Importing {name}", size or None, "bytes"))
        body = counted(pieces_of(file), advance)
        with server.request("PUT", route("/images/{}", name, ref=ref), body) as reply:
            return str(reply.json()["names"][0])


def push(server: Server, snapshot: str, target: str) -> Json:
    with bar(f"Pushing {target}"):
        return server.call("POST", "/images/export", {"snapshotID": snapshot, "target": target})


def save(server: Server, snapshot: str, output: Path) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise AenvError(f"--output: cannot write {output}; name a file in a directory that exists")
    body = json.dumps({"snapshotID": snapshot}).encode()
    with (
        tempfile.TemporaryDirectory(dir=output.parent) as directory,
        bar(f"Exporting {snapshot}", unit="bytes") as advance,
        server.request("POST", "/images/export", body) as reply,
    ):
        with open(partial := Path(directory, "archive"), "wb") as file:
            file.writelines(counted(reply.pieces(), advance))
        partial.replace(output)
