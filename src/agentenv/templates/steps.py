"""What each step of a build does to a guest and to its defaults."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from agentenv.errors import BuildError, InvalidRequest, Unsupported
from agentenv.guest import commands, files
from agentenv.sandboxes.booting import make_workdir
from agentenv.sandboxes.microvm import MicroVm
from agentenv.sandboxes.scripts import Transcript, printable, shell
from agentenv.templates import copying
from agentenv.templates.accounts import ensure_user

# How many arguments each takes. The last three only describe, and change nothing.
_ARITIES = {
    "RUN": (1, 2),
    "COPY": (2, 4),
    "ENV": (2, 10_000),
    "ARG": (2, 10_000),
    "WORKDIR": (1, 1),
    "USER": (1, 1),
    **dict.fromkeys(("EXPOSE", "VOLUME", "LABEL"), (0, 10_000)),
}
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)(?:(:?[-+])((?:[^{}]|\{[^{}]*\})*))?\})")


@dataclass(frozen=True)
class Step:
    kind: str
    arguments: tuple[str, ...]
    files_key: str | None = None

    def check(self) -> None:
        if self.kind not in _ARITIES:
            raise Unsupported(f"a step of type {self.kind[:50]!r}")
        least, most = _ARITIES[self.kind]
        if not least <= len(self.arguments) <= most:
            raise InvalidRequest(f"{self.kind} takes from {least} to {most} arguments")
        if self.kind in ("ENV", "ARG") and (
            len(self.arguments) % 2 or any(not key or "=" in key for key in self.arguments[::2])
        ):
            raise InvalidRequest(f"{self.kind} takes names, without '=', and a value after each")
        if self.kind == "COPY" and not re.fullmatch("[0-7]{0,4}", self.argument(3)):
            raise InvalidRequest("COPY's mode must be octal, such as 0755")

    def argument(self, number: int) -> str:
        return self.arguments[number] if number < len(self.arguments) else ""

    def __str__(self) -> str:
        # Values can be secrets.
        shown = self.arguments[::2] if self.kind in ("ENV", "ARG") else self.arguments
        return printable(" ".join((self.kind, *shown)).strip()[:300])


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As a Dockerfile does. No command is ever substituted."""

    def value(found: re.Match[str]) -> str:
        name, operator = found[1] or found[2], found[3] or ""
        counts = bool(variables.get(name)) if operator.startswith(":") else name in variables
        if operator and counts == operator.endswith("+"):
            return expand(found[4], variables)
        return "" if operator.endswith("+") else variables.get(name, "")

    return _VARIABLE.sub(value, text)


@dataclass(frozen=True)
class Performer:
    machine: MicroVm
    uploads: copying.Uploads
    seconds: float
    say: Callable[[str], None]

    async def perform(self, step: Step) -> None:
        defaults = self.machine.defaults
        first, second, owner = (expand(step.argument(at), defaults.environment) for at in range(3))
        if step.kind == "RUN":
            await self._run(step.arguments[0], step.argument(1))
        elif step.kind == "COPY":
            if not (archive := self.uploads.find(step.files_key or "")):
                raise BuildError("its files have not been uploaded")
            mode = int(step.argument(3), 8) if step.argument(3) else None
            where, link = await self._absolute(second), self.machine.link
            await copying.copy(
                link, archive, self.uploads.limit, where, owner or defaults.user, mode
            )
        elif step.kind in ("ENV", "ARG"):
            pairs = zip(step.arguments[::2], step.arguments[1::2], strict=True)
            new = {name: expand(value, defaults.environment) for name, value in pairs}
            self._set(environment=defaults.environment | new)
        elif step.kind == "WORKDIR":
            self._set(workdir=posixpath.normpath(await self._absolute(first)))
            await make_workdir(self.machine)
        elif step.kind == "USER":
            await ensure_user(self.machine.link, first)
            await files.stat(self.machine.link, first, "/")  # It refuses an unknown group.
            self._set(user=first)

    def _set(self, **changes: object) -> None:
        self.machine.defaults = self.machine.defaults.model_copy(update=changes)

    async def _absolute(self, path: str) -> str:
        defaults = self.machine.defaults
        path = path if path.startswith("~") else posixpath.join(defaults.workdir, path)
        if path.partition("/")[0] == "~":
            return await files.home_of(self.machine.link, defaults.user) + path[1:]
        return posixpath.join("/", path)

    async def _run(self, script: str, user: str) -> None:
        transcript, launch = (
            Transcript(self.say),
            await shell(self.machine, script, user, self.seconds),
        )
        async with commands.start(self.machine.link, launch) as stream:
            if (ending := await transcript.follow(stream)).wait_status:
                raise BuildError(transcript.explain(f"it failed with {ending}"))
