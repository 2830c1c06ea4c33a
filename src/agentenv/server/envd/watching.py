"""The two kinds of watcher in E2B's `filesystem.Filesystem` service."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Scope

from agentenv.errors import InvalidRequest
from agentenv.runtime.guest import watchers
from agentenv.server.envd.call import Call, Route
from agentenv.server.envd.filesystem import PathRequest, describe
from agentenv.server.envd.streams import ServerStream
from agentenv.server.http.bodies import Body, Text


class WatchRequest(PathRequest):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False

    def watch(self, call: Call) -> watchers.Watch:
        path = self.path or call.visit.workdir
        for mount in () if self.allow_network_mounts else call.visit.options.mounts:
            if re.match(rf"{re.escape(mount.path)}(/|$)", path):
                raise InvalidRequest(
                    f"{path} is in a volume, where only this sandbox's own changes can be seen;"
                    " set allowNetworkMounts"
                )
        return watchers.Watch(call.user, path, self.recursive, self.include_entry)


class WatcherRequest(Body):
    watcher_id: Text


def _describe(event: watchers.Event) -> dict[str, Any]:
    entry = {"entry": describe(event.entry)} if event.entry else {}
    return {"name": event.name, "type": f"EVENT_TYPE_{event.kind}", **entry}


class _EventStream(ServerStream):
    def __init__(self, call: Call, watch: watchers.Watch) -> None:
        super().__init__(call, {"keepalive": {}})
        self._watch = watch

    async def run(self, scope: Scope) -> None:
        async with watchers.follow(self._call.envd, self._watch) as next_events:
            await self.send({"start": {}})
            await self.attend(self._pump(next_events))

    async def _pump(self, next_events: Callable[[], Awaitable[list[watchers.Event]]]) -> None:
        while True:
            for event in await next_events():
                await self.send({"filesystem": _describe(event)})


async def watch(call: Call) -> ASGIApp:
    return _EventStream(call, (await call.streamed_message(WatchRequest)).watch(call))


async def create(call: Call) -> ASGIApp:
    wanted = (await call.message(WatchRequest)).watch(call)
    return call.reply({"watcherId": await watchers.create(call.envd, wanted)})


async def fetch(call: Call) -> ASGIApp:
    events = await watchers.fetch(call.envd, (await call.message(WatcherRequest)).watcher_id)
    return call.reply({"events": list(map(_describe, events))})


async def remove(call: Call) -> ASGIApp:
    await watchers.fetch(call.envd, (await call.message(WatcherRequest)).watcher_id, remove=True)
    return call.reply({})


ROUTES = {
    ("POST", "/filesystem.Filesystem/WatchDir"): Route(watch, "Watch", "FileNews"),
    ("POST", "/filesystem.Filesystem/CreateWatcher"): Route(create, "Watch", "Watcher"),
    ("POST", "/filesystem.Filesystem/GetWatcherEvents"): Route(fetch, "Watcher", "FileEvents"),
    ("POST", "/filesystem.Filesystem/RemoveWatcher"): Route(remove, "Watcher"),
}
