"""What all routes share: the server's client, the records, and the table of the routes."""

import collections
import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentenv.cli.docker.http import ClientGone, DockerError, Request, parse_json
from agentenv.cli.docker.state import POLL_SECONDS, Store
from agentenv.cli.guest import Guest
from agentenv.client import Client, Json, route
from agentenv.errors import AenvError

log = logging.getLogger(__name__)

Handler = Callable[..., Json]

# The API's routes: a method, a path's pattern, the status of success, and the handler.
ROUTES: list[tuple[str, re.Pattern[str], int, Handler]] = []


def handles(method: str, path: str, status: int = 200) -> Callable[[Handler], Handler]:
    """Add a route, whose handler gets the engine, the request, and the text of each `{}`.

    What the handler returns is the answer, unless it has answered by itself.
    """

    def add(handler: Handler) -> Handler:
        ROUTES.append((method, re.compile(path.replace("{}", "(.+)")), status, handler))
        return handler

    return add


class Removed(DockerError):
    """A container that does not exist, or not any more."""

    def __init__(self, name: str) -> None:
        super().__init__(404, f"No such container: {name}")


@dataclass(frozen=True, eq=False)
class Engine:
    """One `aenv docker`."""

    client: Client
    store: Store
    # The size of a container whose flags name none. None is the image's own.
    cpus: int | None
    memory_mib: int
    # For how many seconds a new container is kept after its last use.
    lifetime: int
    # How many requests and connections each container has open, and which have had any of late.
    _open: collections.Counter[str] = field(default_factory=collections.Counter)
    _used: set[str] = field(default_factory=set)
    _mutex: threading.Lock = field(default_factory=threading.Lock)

    def container(self, typed: str) -> Json:
        """Return the container that has this name or ID, or whose ID begins so."""
        name = typed.removeprefix("/")
        found = [each for each in self.store.search("container", name) if each["Sandbox"]]
        if len(found) > 1:
            raise DockerError(400, f"multiple IDs found with provided prefix: {typed}")
        if not found:
            raise Removed(typed)
        with self.using(found[0]):
            return found[0]

    def containers(self) -> list[Json]:
        """List the containers, newest first."""
        made = (each for each in self.store.all("container") if each["Sandbox"])
        return sorted(made, key=lambda each: each["Created"], reverse=True)

    @contextlib.contextmanager
    def using(self, container: Json) -> Iterator[None]:
        """Count a container as in use during the body, so that its lifetime begins anew."""
        with self._mutex:
            self._open[container["Id"]] += 1
        try:
            yield
        finally:
            with self._mutex:
                self._open[container["Id"]] -= 1
                if not self._open[container["Id"]]:
                    del self._open[container["Id"]]
                self._used.add(container["Id"])

    def take_used(self) -> set[str]:
        """Return the IDs of the containers that have been in use since the last call."""
        with self._mutex:
            used = self._used | self._open.keys()
            self._used.clear()
        return used

    @contextlib.contextmanager
    def locked(self, container: Json) -> Iterator[Json]:
        """Keep others from starting, pausing or removing a container, and yield it as it is now."""
        with self.store.locked(f"containers/{container['Id']}/lock"):
            current = self.store.get("container", container["Id"])
            if not current:
                raise Removed(container["Name"])
            yield current

    def change(self, container: Json, event: str | None = None, **state: object) -> Json:
        """Change a container's "State", and announce that. Return it, or None if it is gone."""
        with self.store.changing("container", container["Id"]) as current:
            if current:
                current["State"] |= state
                if event:
                    self.announce(current, event)
            return current

    def announce(self, container: Json, action: str, **more: str) -> None:
        """Record an event of a container."""
        config, state = container["Config"], container["State"]
        attributes = config["Labels"] | {"image": config["Image"], "name": container["Name"]}
        if action in ("die", "destroy"):
            attributes |= {"exitCode": str(state["ExitCode"]), "error": state["Error"]}
        self.store.announce("container", action, container["Id"], attributes | more)

    def events_of(
        self, container: Json, after: int, request: Request | None = None
    ) -> Iterator[Json]:
        """Yield a container's events as they come, and None whenever there may be more output."""
        while True:
            bell = self.store.bell(container["Id"])
            for number, event in self.store.events(after, container["Id"]):
                after = number
                yield event
            yield None
            if request and request.is_gone:
                raise ClientGone
            bell.wait(POLL_SECONDS)

    def wait_for_exit(self, container: Json, seconds: float) -> bool:
        """Wait until a container's present run is over, and tell whether it is."""
        deadline = time.monotonic() + seconds
        for _ in self.events_of(container, self.store.last_event()):
            current = self.store.get("container", container["Id"])
            if not current or current["State"]["Status"] not in ("running", "paused"):
                return True
            if current["State"]["StartedAt"] != container["State"]["StartedAt"]:
                return True
            if time.monotonic() > deadline:
                break
        return False

    def guest(self, container: Json) -> Guest:
        """Return the client of a container's files and processes."""
        return Guest(self.client, container["Sandbox"], container["Token"], "root")

    def call(self, container: Json, method: str, path: str = "", body: Json = None) -> Json:
        """Send a request about a container's sandbox."""
        return self.client.call(method, route("/sandboxes/{}", container["Sandbox"]) + path, body)


def is_running(container: Json) -> bool:
    """Tell whether a container has been started and has not ended. A paused one counts."""
    return container["State"]["Status"] in ("running", "paused", "restarting")


def matches_any(patterns: list[str], *texts: str) -> bool:
    """Tell whether one of a filter's regular expressions is found in one of the texts."""
    try:
        return any(re.search(pattern, text) for pattern in patterns for text in texts)
    except re.error as error:
        raise DockerError(400, f"invalid filter: {error}") from None


def _has_label(labels: Mapping[str, str], wanted: str) -> bool:
    name, equals, value = wanted.partition("=")
    return name in labels and (not equals or labels[name] == value)


class Filters:
    """A list's filters. Every kind has those on labels, and `tests` are the others, by name."""

    def __init__(self, request: Request, **tests: Callable[[Any, list[str]], bool]) -> None:
        self._tests = tests
        self.given: dict[str, list[str]] = {}
        for name, values in parse_json(request.text("filters"), "filters").items():
            if name not in (*tests, "label", "label!"):
                raise DockerError(400, f"invalid filter '{name}'")
            if not isinstance(values, list | dict) or not all(isinstance(v, str) for v in values):
                raise DockerError(400, f"invalid filter '{name}': its values must be strings")
            if values:
                self.given[name] = list(values)

    def allow(self, item: Json, labels: Mapping[str, str]) -> bool:
        """Tell whether an item, which has these labels, passes."""
        given = self.given
        if not all(_has_label(labels, wanted) for wanted in given.get("label", ())):
            return False
        if any(_has_label(labels, unwanted) for unwanted in given.get("label!", ())):
            return False
        return all(test(item, given[name]) for name, test in self._tests.items() if name in given)


def says(values: list[str], truth: bool) -> bool:
    """Tell whether a filter's "true" or "false" agrees with a truth."""
    return (values[0].lower() in ("true", "1")) == truth


def in_background(work: Callable[..., object], *arguments: object) -> None:
    """Run work in a thread that does not keep this process alive, and log its failure."""

    def run() -> None:
        try:
            work(*arguments)
        except AenvError as error:
            log.warning("%r", str(error))

    threading.Thread(target=run, daemon=True).start()
