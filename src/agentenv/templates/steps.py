"""The steps of a build: their arguments, their checks, and the expansion of their words."""

import asyncio
import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from e2b_dockerfile_utils import ShellLex

from agentenv.errors import BuildError, InvalidRequest, Unsupported
from agentenv.runtime.scripts import printable
from agentenv.storage.snapshots.manifest import GuestDefaults
from agentenv.templates.oci.workers import run_python

# How many arguments each takes. The last three only describe, and change nothing.
_ARGUMENT_COUNTS = {
    "RUN": (1, 2),
    "COPY": (2, 4),
    "ENV": (2, 10_000),
    "ARG": (2, 10_000),
    "WORKDIR": (1, 1),
    "USER": (1, 1),
    **dict.fromkeys(("EXPOSE", "VOLUME", "LABEL"), (0, 10_000)),
}
# For a Dockerfile's steps. docs/images.md has their arguments.
_DOCKER_ARGUMENT_COUNTS = {
    **{kind: _ARGUMENT_COUNTS[kind] for kind in ("COPY", "ENV", "WORKDIR", "USER")},
    "ARG": (1, 2),
    "EXEC": (1, 10_000),
    "COPY_FROM": (5, 10_000),
    "WRITE": (6, 6),
    "RUN": (1, 1),
    "MOUNT": (3, 3),
    "MOUNT_FROM": (4, 4),
    "MOUNT_SECRET": (6, 6),
    "MOUNT_TMPFS": (2, 2),
    **dict.fromkeys(("SHELL", "CMD", "ENTRYPOINT"), (1, 10_000)),
    "ONBUILD": (0, 1),
    "PLATFORM": (1, 1),
}
COPIES = "COPY", "COPY_FROM", "WRITE"
# These change only what an image says of itself.
SETTINGS = "SHELL", "CMD", "ENTRYPOINT", "ONBUILD"
# What execve takes for one string.
_MAX_WORD_BYTES = 128 * 1024
_MAX_EXPANSION_BYTES = 16 << 20
_PATTERN = re.compile(r"\$\{[^}]?\w*[#%/]")
_EXPANSION_SECONDS = 30
_EXPANSION_REVISION = 2
_OTHER_SPELLINGS = {"amd64": "x86_64", "arm64": "aarch64"}
_EXPANDER = """
import json, resource, sys
from e2b_dockerfile_utils import ShellLex
resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29))
resource.setrlimit(resource.RLIMIT_CPU, (2, 2))
word, options = json.load(sys.stdin)
try:
    json.dump([ShellLex(**options).process_word(word)[: 1 << 24], None], sys.stdout)
except ValueError as error:
    json.dump([None, str(error)], sys.stdout)
"""
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)(?:(:?[-+])((?:[^{}]|\{[^{}]*\})*))?\})")
_PATTERN_WORD = re.compile(r"\$\{\w+[#%/][^{}]*\}")


@dataclass(frozen=True)
class Step:
    """One instruction of a build, in E2B's form or a Dockerfile's."""

    kind: str
    arguments: tuple[str, ...]
    files_key: str | None = None
    # The rest is for a Dockerfile's steps.
    label: str | None = None
    # Nothing in it is left to expand.
    is_literal: bool = False
    # What ARG has set, and the mounts that came just before. Only a RUN or an EXEC has them.
    variables: tuple[tuple[str, str], ...] = ()
    mounts: tuple["Step", ...] = ()

    def check(self, earlier_stages: int | None = None) -> None:
        """Refuse a malformed step. `earlier_stages` is None unless it is a Dockerfile's."""
        counts = _ARGUMENT_COUNTS if earlier_stages is None else _DOCKER_ARGUMENT_COUNTS
        if self.kind not in counts:
            raise Unsupported(f"a step of type {self.kind[:50]!r}")
        minimum, maximum = counts[self.kind]
        if not minimum <= len(self.arguments) <= maximum:
            raise InvalidRequest(f"{self.kind} takes from {minimum} to {maximum} arguments")
        if self.kind in ("ENV", "ARG") and (
            len(self.arguments) % minimum
            or any(not key or "=" in key for key in self.arguments[::2])
        ):
            raise InvalidRequest(f"{self.kind} takes names, without '=', and a value after each")
        has_mode = self.kind in (*COPIES, "MOUNT_SECRET")
        if has_mode and not re.fullmatch("[0-7]{0,4}", self.argument(3)):
            raise InvalidRequest(f"{self.kind}'s mode must be octal, such as 0755")
        if self.kind in ("COPY", "MOUNT") and not self.files_key:
            raise InvalidRequest(f"{self.kind} needs filesHash")
        stages = map(str, range(earlier_stages or 0))
        if self.kind in ("COPY_FROM", "MOUNT_FROM") and self.argument(0) not in stages:
            raise InvalidRequest(f"{self.kind} begins with the number of an earlier stage")

    @property
    def facts(self) -> tuple[object, ...]:
        """All that the step's result depends on besides the disk, for its cache key."""
        facts = self.kind, self.arguments, self.files_key
        if self.is_literal:
            return *facts, self.variables, *(mount.facts for mount in self.mounts)
        # A step that expands a variable depends on how that is done.
        is_expanded = self.kind != "RUN" and "$" in "".join(self.arguments)
        return (*facts, _EXPANSION_REVISION) if is_expanded else facts

    @property
    def clears_triggers(self) -> bool:
        """Whether the step says that the base image's ONBUILD instructions follow it."""
        return self.kind == "ONBUILD" and not self.arguments

    def argument(self, number: int) -> str:
        """Return an argument, or "" if there are fewer."""
        return self.arguments[number] if number < len(self.arguments) else ""

    def __str__(self) -> str:
        # Values can be secrets.
        shown = self.arguments[::2] if self.kind in ("ENV", "ARG") else self.arguments
        return printable((self.label or " ".join((self.kind, *shown))).strip()[:300])


def shell_of(defaults: GuestDefaults) -> tuple[str, ...]:
    """Return the words that come before the script of a RUN, a CMD or an ENTRYPOINT."""
    return defaults.shell or ("/bin/sh", "-c")


def configured(defaults: GuestDefaults, step: Step) -> GuestDefaults:
    """Return the defaults after one of the `SETTINGS`."""
    if step.kind == "SHELL":
        return defaults.model_copy(update={"shell": step.arguments})
    if step.kind == "ONBUILD":
        triggers = () if step.clears_triggers else defaults.triggers + step.arguments
        return defaults.model_copy(update={"triggers": triggers})
    form, words = step.arguments[0], step.arguments[1:]
    words = shell_of(defaults) + words if form == "shell" else words
    return defaults.model_copy(update={"command" if step.kind == "CMD" else "entrypoint": words})


async def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand the variables in a word of E2B's steps. No command is ever substituted."""
    scope = Scope("\\", "")
    matched = {
        word: await scope.expand(word, variables, is_text=True)
        for word in _PATTERN_WORD.findall(text)
    }

    def value(found: re.Match[str]) -> str:
        if found[0] in matched:
            return matched[found[0]]
        name, operator = found[1] or found[2], found[3] or ""
        is_set = bool(variables.get(name)) if operator.startswith(":") else name in variables
        if operator and is_set == operator.endswith("+"):
            return either.sub(value, found[4])
        return "" if operator.endswith("+") else variables.get(name, "")

    either = re.compile(f"{_VARIABLE.pattern}|{_PATTERN_WORD.pattern}")
    return either.sub(value, text)


async def _expand_in_subprocess(word: str, options: Mapping[str, object]) -> str:
    """Expand a word in a process with limits, since a pattern can take any time and memory."""
    status, output = 0, b""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXPANSION_SECONDS):
            status, output, _ = await run_python(["-c", _EXPANDER], [word, options])
    if status or not output:
        raise ValueError(f"{word[:100]!r} takes too much time or memory to expand")
    text, problem = json.loads(output)
    if problem:
        raise ValueError(problem)
    return str(text)


@dataclass
class Scope:
    """One stage's ARGs, for expanding a Dockerfile's words together with the image's variables."""

    escape: str
    # As Docker names it.
    architecture: str
    _arguments: dict[str, str] = field(default_factory=dict)
    _mounts: list[Step] = field(default_factory=list)

    async def expand(self, word: str, known: Mapping[str, str], *, is_text: bool = False) -> str:
        """Expand a word by Docker's rules. In a text, quotes are not special."""
        options = {"escape_token": self.escape, "skip_process_quotes": is_text, "env": known}
        largest = word.count("$") * max(map(len, known.values()), default=0)
        try:
            if _PATTERN.search(word) or largest > _MAX_EXPANSION_BYTES:
                text = await _expand_in_subprocess(word, {**options, "skip_unset_env": False})
            else:
                lexer = ShellLex(self.escape, False, False, is_text, known, skip_unset_env=False)
                text = await asyncio.to_thread(lexer.process_word, word)
        except ValueError as error:
            raise BuildError(printable(str(error)[-300:])) from None
        if len(text) >= (_MAX_EXPANSION_BYTES if is_text else _MAX_WORD_BYTES):
            raise BuildError(f"{word[:100]!r} expands to more than it can hold")
        return text

    def _predefined(self, name: str) -> str:
        facts = {"OS": "linux", "ARCH": self.architecture, "PLATFORM": f"linux/{self.architecture}"}
        return facts.get(re.sub("^(TARGET|BUILD)", "", name), "")

    async def _require_platform(self, word: str) -> None:
        facts = {name: self._predefined(name) for name in re.findall(r"\w+", word)}
        wanted = (await self.expand(word, facts)).lower()
        own = self.architecture, _OTHER_SPELLINGS.get(self.architecture)
        if wanted not in ("", "linux") and wanted.removeprefix("linux/").split("/")[0] not in own:
            raise BuildError(f"it needs {wanted}, and guests here are linux/{self.architecture}")

    async def resolve(self, step: Step, environment: Mapping[str, str]) -> Step | None:
        """Return the step with its words expanded, or None if it leaves a guest nothing to do."""
        if step.kind == "PLATFORM":
            await self._require_platform(step.argument(0))
            return None
        known = {**self._arguments, **environment}
        words = list(step.arguments)
        expanded = {
            "ARG": range(1, len(words)),
            "ENV": range(1, len(words), 2),
            "WORKDIR": [0],
            "USER": [0],
            "COPY_FROM": [1, 2, *range(4, len(words))],
            "MOUNT_FROM": [1, 3],
            **{kind: [] for kind in ("RUN", "EXEC", *SETTINGS)},
        }.get(step.kind, range(1, min(3, len(words))))
        for at in expanded:
            words[at] = await self.expand(words[at], known)
        if step.kind == "ARG":
            self._arguments[words[0]] = words[1] if words[1:] else self._predefined(words[0])
            return None
        if step.kind == "WRITE" and words[5]:
            words[4] = await self.expand(words[4], known, is_text=True)
        step = replace(step, arguments=tuple(words), is_literal=True)
        if step.kind.startswith("MOUNT"):
            self._mounts.append(step)
            return None
        if step.kind not in ("RUN", "EXEC"):
            return step
        mounts, self._mounts = tuple(self._mounts), []
        return replace(step, variables=tuple(sorted(self._arguments.items())), mounts=mounts)
