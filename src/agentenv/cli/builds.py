"""Starts builds on the server, and follows them."""

import shlex
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from agentenv.cli.bars import bar
from agentenv.cli.client import Server, route
from agentenv.cli.terminal import escaped, say
from agentenv.errors import AenvError, BuildError, NotFound

_POLL_SECONDS = 0.3


def probe_command(port: int | None) -> str | None:
    """E2B's wording, which the server checks with no program in the image."""
    return f'[ -n "$(ss -Htuln sport = :{port})" ]' if port else None


class Build(NamedTuple):
    server: Server
    name: str
    template_id: str
    id: str

    @classmethod
    def request(
        cls,
        server: Server,
        name: str,
        cpu: int | None,
        memory: int | None,
        tags: Sequence[str] = (),
    ) -> Self:
        body = {"name": name, "tags": tags, "cpuCount": cpu, "memoryMB": memory}
        made = server.call("POST", "/v3/templates", body)
        return cls(server, name, made["templateID"], made["buildID"])

    @classmethod
    def newest(cls, server: Server, name: str) -> Self:
        tag = name.partition(":")[2]
        builds = server.get(route("/templates/{}/builds", name))
        if not builds:
            raise NotFound(f"template {name!r} has no builds; `aenv template ls` lists the ready")
        # A build gets its tags only when it is ready.
        likely = (each for each in builds if tag in each["tags"] or each["status"] != "ready")
        build_id = next(likely, builds[0])["buildID"] if tag else builds[0]["buildID"]
        status = server.get(route("/templates/{}/builds/{}/status", name, build_id))
        return cls(server, name, status["templateID"], build_id)

    @property
    def path(self) -> str:
        return route("/templates/{}/builds/{}", self.template_id, self.id)

    @property
    def watch_command(self) -> str:
        return f"aenv template watch {shlex.quote(self.name)}"

    def start(self, recipe: Mapping[str, object]) -> None:
        self.server.call("POST", f"/v2{self.path}", recipe)

    def follow(self, seconds: float | None = None) -> None:
        """Its log goes to stderr."""
        began, seen = time.monotonic(), 0
        with bar(f"Building {self.name}"):
            while True:
                status = self.server.get(f"{self.path}/status?logsOffset={seen}")
                for entry in status["logEntries"]:
                    if entry["level"] != "error":
                        say(escaped(entry["message"]))
                seen += len(status["logEntries"])
                if status["status"] in ("ready", "error"):
                    if not status["logEntries"]:
                        break
                elif seconds is not None and time.monotonic() > began + seconds:
                    raise AenvError(
                        f"the build goes on after {seconds} s; run `{self.watch_command}`"
                    )
                else:
                    time.sleep(_POLL_SECONDS)
        if status["status"] == "error":
            # The rest is the end of the log again.
            cause = status["reason"]["message"].partition("\n")[0].removesuffix(":")
            raise BuildError(f"the build failed: {escaped(cause)}")
