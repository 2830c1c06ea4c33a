"""E2B's `filesystem.Filesystem` service: paths, listings, and streamed or polled watchers."""

import contextlib
import errno
import json
import posixpath
import stat
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import Field
from starlette.types import ASGIApp, Scope

from agentenv.errors import GuestError, InvalidRequest
from agentenv.runtime.guest import files
from agentenv.server.envd import messages
from agentenv.server.envd.call import Call, Route
from agentenv.server.envd.streams import ServerStream
from agentenv.server.http.bodies import Body, Text

_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Through the year 9999, as far as a protobuf timestamp goes.
_MAX_TIMESTAMP = 253402300799

NamedPath = Annotated[Text, Field(min_length=1)]


class PathRequest(Body):
    """A request about a path. An empty path means the working directory."""

    path: Text = ""


class ChangeRequest(Body):
    """A request to make or remove a path, which must not default to the working directory."""

    path: NamedPath


class ListRequest(PathRequest):
    """A request to list a directory down to a depth."""

    depth: Annotated[int, Field(ge=0, lt=2**32)] = 1


class MoveRequest(Body):
    """A request to rename a path."""

    source: NamedPath
    destination: NamedPath


def _describe(entry: files.Entry) -> dict[str, Any]:
    seconds, nanoseconds = divmod(entry.modified_ns, 10**9)
    modified = _EPOCH + timedelta(seconds=max(-(2**31), min(seconds, _MAX_TIMESTAMP)))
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
    """Describe a path."""
    path = (await call.message(PathRequest)).path or call.defaults.workdir
    try:
        return call.reply({"entry": _describe(await files.stat(call.envd, call.user, path))})
    except GuestError as error:
        if error.code == errno.ENOTDIR:
            raise GuestError(errno.ENOENT, str(error)) from error
        raise


async def make_directory(call: Call) -> ASGIApp:
    """Make a directory and its parents."""
    path = (await call.message(ChangeRequest)).path
    entry = await files.make_directory(call.envd, call.user, path)
    return call.reply({"entry": _describe(entry)})


async def move(call: Call) -> ASGIApp:
    """Rename a path."""
    request = await call.message(MoveRequest)
    entry = await files.move(call.envd, call.user, request.source, request.destination)
    call.observer.note("move", path=request.source[:4096], destination=entry.path[:4096])
    return call.reply({"entry": _describe(entry)})


async def remove(call: Call) -> ASGIApp:
    """Remove a path and all that is under it."""
    path = (await call.message(ChangeRequest)).path
    await files.remove(call.envd, call.user, path)
    call.observer.note("remove", path=path[:4096])
    return call.reply({})


async def list_directory(call: Call) -> ASGIApp:
    """List a directory."""
    request = await call.message(ListRequest)
    found = files.list_directory(
        call.envd, call.user, request.path or call.defaults.workdir, request.depth or 1
    )
    # Encoded as they come, so that a long listing does not hold up the event loop at its end.
    async with contextlib.aclosing(found):
        entries = [json.dumps(_describe(entry)) async for entry in found]
    return call.reply(f'{{"entries":[{",".join(entries)}]}}'.encode())


class WatchRequest(PathRequest):
    """A request to watch a directory."""

    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False

    def watch(self, call: Call) -> files.Watch:
        """Check the request, and return what envd is to watch."""
        path = self.path or call.defaults.workdir
        for mount in call.sandbox.spec.options.mounts:
            if not self.allow_network_mounts and f"{path}/".startswith(f"{mount.path}/"):
                raise InvalidRequest(
                    f"{path} is in a volume, where only this sandbox's own changes can be seen;"
                    " set allowNetworkMounts"
                )
        return files.Watch(call.user, path, self.recursive, self.include_entry)


class WatcherRequest(Body):
    """A request about a polled watcher."""

    watcher_id: Text


def _describe_event(event: files.Event) -> dict[str, Any]:
    entry = {"entry": _describe(event.entry)} if event.entry else {}
    return {"name": event.name, "type": f"EVENT_TYPE_{event.kind}", **entry}


class _EventStream(ServerStream):
    """The stream of one directory's events."""

    def __init__(self, call: Call, watch: files.Watch) -> None:
        super().__init__(call, {"keepalive": {}})
        self._watch = watch

    async def run(self, scope: Scope) -> None:
        async with files.watch_events(self._call.envd, self._watch) as next_events:
            await self.send({"start": {}})
            await self.run_while_connected(self._pump(next_events))

    async def _pump(self, next_events: Callable[[], Awaitable[list[files.Event]]]) -> None:
        while True:
            for event in await next_events():
                await self.send({"filesystem": _describe_event(event)})


async def watch(call: Call) -> ASGIApp:
    """Stream a directory's events until the client goes."""
    return _EventStream(call, (await call.streamed_message(WatchRequest)).watch(call))


async def create(call: Call) -> ASGIApp:
    """Create a watcher whose events the guest keeps until they are fetched."""
    wanted = (await call.message(WatchRequest)).watch(call)
    return call.reply({"watcherId": await files.create_watcher(call.envd, wanted)})


async def fetch(call: Call) -> ASGIApp:
    """Return the events that a watcher has gathered since the last fetch."""
    events = await files.fetch_events(call.envd, (await call.message(WatcherRequest)).watcher_id)
    return call.reply({"events": list(map(_describe_event, events))})


async def remove_watcher(call: Call) -> ASGIApp:
    """Remove a polled watcher."""
    request = await call.message(WatcherRequest)
    await files.fetch_events(call.envd, request.watcher_id, remove=True)
    return call.reply({})


_SERVICE = "/filesystem.Filesystem"
ROUTES = {
    ("POST", f"{_SERVICE}/Stat"): Route(stat_path, messages.Path, messages.OneEntry),
    ("POST", f"{_SERVICE}/MakeDir"): Route(make_directory, messages.Path, messages.OneEntry),
    ("POST", f"{_SERVICE}/Move"): Route(move, messages.Move, messages.OneEntry),
    ("POST", f"{_SERVICE}/Remove"): Route(remove, messages.Path),
    ("POST", f"{_SERVICE}/ListDir"): Route(list_directory, messages.Path, messages.EntryList),
    ("POST", f"{_SERVICE}/WatchDir"): Route(watch, messages.Watch, messages.WatchUpdate),
    ("POST", f"{_SERVICE}/CreateWatcher"): Route(create, messages.Watch, messages.Watcher),
    ("POST", f"{_SERVICE}/GetWatcherEvents"): Route(
        fetch, messages.Watcher, messages.FileEventList
    ),
    ("POST", f"{_SERVICE}/RemoveWatcher"): Route(remove_watcher, messages.Watcher),
}
