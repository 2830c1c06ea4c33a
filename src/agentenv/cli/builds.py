"""Starts builds on the server, and follows them."""

import shlex
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from agentenv.cli.terminal import bar, escaped, say
from agentenv.errors import AenvError, BuildError, NotFound
from agentenv.sdk.client import Client, Json, route

_POLL_SECONDS = 0.3


class Build(NamedTuple):
    """A template's build on the server."""

    client: Client
    name: str
    template_id: str
    id: str

    @classmethod
    def request(
        cls,
        client: Client,
        name: str,
        cpu: int | None,
        memory: int | None,
        tags: Sequence[str] = (),
    ) -> Self:
        """Create a build, which then waits for `start`."""
        body = {"name": name, "tags": tags, "cpuCount": cpu, "memoryMB": memory}
        created = client.call("POST", "/v3/templates", body)
        return cls(client, name, created["templateID"], created["buildID"])

    @classmethod
    def newest(cls, client: Client, name: str) -> Self:
        """Find a template's newest build, or that of one of its tags."""
        tag = name.partition(":")[2]
        builds = client.get(route("/templates/{}/builds", name))
        if not builds:
            raise NotFound(f"template {name!r} has no builds; `aenv template ls` lists the ready")
        # A build gets its tags only when it is ready.
        likely = (build for build in builds if tag in build["tags"] or build["status"] != "ready")
        build_id = next(likely, builds[0])["buildID"] if tag else builds[0]["buildID"]
        status = client.get(route("/templates/{}/builds/{}/status", name, build_id))
        return cls(client, name, status["templateID"], build_id)

    @property
    def path(self) -> str:
        """The build's route."""
        return route("/templates/{}/builds/{}", self.template_id, self.id)

    @property
    def watch_command(self) -> str:
        """The command with which a user can follow the build."""
        return f"aenv template watch {shlex.quote(self.name)}"

    def start(
        self, recipe: Json, start_cmd: str | None, ready_cmd: str | None, probe: int | None = None
    ) -> None:
        """Give the build its base, its steps and its commands, and start it."""
        if probe:
            # This is E2B's wording, which the server checks without running it.
            ready_cmd = f'[ -n "$(ss -Htuln sport = :{probe})" ]'
        commands = {"startCmd": start_cmd, "readyCmd": ready_cmd}
        self.client.call("POST", f"/v2{self.path}", {**recipe, **commands})

    def follow(self, seconds: float | None = None) -> None:
        """Copy the build's log to stderr until it ends, and raise if it fails or takes too long."""
        began = time.monotonic()
        seen = 0
        with bar(f"Building {self.name}"):
            while True:
                status = self.client.get(f"{self.path}/status?logsOffset={seen}")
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
            # The message's other lines repeat the end of the log.
            cause = status["reason"]["message"].partition("\n")[0].removesuffix(":")
            raise BuildError(f"the build failed: {escaped(cause)}")
