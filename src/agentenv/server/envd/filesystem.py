"""E2B's `filesystem.Filesystem` service."""

import contextlib
import errno
import json
import posixpath
import stat
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import Field
from starlette.types import ASGIApp

from agentenv.errors import GuestError
from agentenv.runtime.guest import files
from agentenv.server.envd.call import Call, Route
from agentenv.server.http.bodies import Body, Text

_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Through the year 9999, as far as a protobuf timestamp goes.
_LATEST_SECONDS = 253402300799

NamedPath = Annotated[Text, Field(min_length=1)]


class PathRequest(Body):
    path: Text = ""


class ChangeRequest(Body):
    """An empty path means the working directory, which nobody means to make or remove."""

    path: NamedPath


class ListRequest(PathRequest):
    depth: Annotated[int, Field(ge=0, lt=2**32)] = 1


class MoveRequest(Body):
    source: NamedPath
    destination: NamedPath


def describe(entry: files.Entry) -> dict[str, Any]:
    seconds, nanoseconds = divmod(entry.modified_ns, 10**9)
    modified = _EPOCH + timedelta(seconds=max(-(2**31), min(seconds, _LATEST_SECONDS)))
    described = {
        "name": posixpath.basename(entry.path) or "/",
        "path": entry.path,
        "size": str(entry.size),
        "mode": entry.target_mode & 0o777,
        "permissions": stat.filemode(entry.mode),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": f"{modified:%Y-%m-%dT%H:%M:%S}.{nanoseconds:09}Z",
    }
    if kind := _TYPES.get(stat.S_IFMT(entry.target_mode)):
        described["type"] = kind
    if stat.S_ISLNK(entry.mode):
        described["permissions"] = "L" + stat.filemode(entry.mode)[1:]
        described["symlinkTarget"] = entry.link_target
    return described | ({"metadata": entry.metadata} if entry.metadata else {})


async def stat_path(call: Call) -> ASGIApp:
    path = (await call.message(PathRequest)).path or call.visit.workdir
    try:
        return call.reply({"entry": describe(await files.stat(call.envd, call.user, path))})
    except GuestError as error:
        if error.code == errno.ENOTDIR:
            raise GuestError(errno.ENOENT, str(error)) from error
        raise


async def make_directory(call: Call) -> ASGIApp:
    path = (await call.message(ChangeRequest)).path
    entry = await files.make_directory(call.envd, call.user, path)
    return call.reply({"entry": describe(entry)})


async def move(call: Call) -> ASGIApp:
    request = await call.message(MoveRequest)
    entry = await files.move(call.envd, call.user, request.source, request.destination)
    return call.reply({"entry": describe(entry)})


async def remove(call: Call) -> ASGIApp:
    await files.remove(call.envd, call.user, (await call.message(ChangeRequest)).path)
    return call.reply({})


async def list_directory(call: Call) -> ASGIApp:
    request = await call.message(ListRequest)
    path, depth = request.path or call.visit.workdir, request.depth or 1
    # Encoded as they come, so that a long listing does not hold up the event loop at its end.
    async with contextlib.aclosing(
        files.list_directory(call.envd, call.user, path, depth)
    ) as found:
        entries = [json.dumps(describe(entry)) async for entry in found]
    return call.reply(f'{{"entries":[{",".join(entries)}]}}'.encode())


ROUTES = {
    ("POST", "/filesystem.Filesystem/Stat"): Route(stat_path, "Path", "OneEntry"),
    ("POST", "/filesystem.Filesystem/MakeDir"): Route(make_directory, "Path", "OneEntry"),
    ("POST", "/filesystem.Filesystem/Move"): Route(move, "Move", "OneEntry"),
    ("POST", "/filesystem.Filesystem/Remove"): Route(remove, "Path"),
    ("POST", "/filesystem.Filesystem/ListDir"): Route(list_directory, "Path", "Entries"),
}
