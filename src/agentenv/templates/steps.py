"""What each step of a build does to a guest and to its defaults."""

import asyncio
import contextlib
import itertools
import json
import posixpath
import re
import stat
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from e2b_dockerfile_utils import ShellLex

from agentenv.errors import BuildError, GuestError, InvalidRequest, Unsupported
from agentenv.runtime.booting import make_workdir
from agentenv.runtime.guest import commands, files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.files import Member
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.scripts import OutputLog, printable, shell_command
from agentenv.templates import copying
from agentenv.templates.dependencies import USER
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
}
_COPIES = "COPY", "COPY_FROM", "WRITE"
# What execve takes for one string.
_MAX_WORD_BYTES = 128 * 1024
_MAX_EXPANSION_BYTES = 16 << 20
_PATTERN = re.compile(r"\$\{[^}]?\w*[#%/]")
_EXPANSION_SECONDS = 30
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
_FIRST_UID = 1000
_ROOT_ENTRIES = {"passwd": b"root:x:0:0:root:/root:/bin/sh\n", "group": b"root:x:0:\n"}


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
    # What ARG has set, which only an EXEC sees.
    variables: tuple[tuple[str, str], ...] = ()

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
        if self.kind in _COPIES and not re.fullmatch("[0-7]{0,4}", self.argument(3)):
            raise InvalidRequest("COPY's mode must be octal, such as 0755")
        if self.kind == "COPY" and not self.files_key:
            raise InvalidRequest("COPY needs filesHash")
        stages = map(str, range(earlier_stages or 0))
        if self.kind == "COPY_FROM" and self.argument(0) not in stages:
            raise InvalidRequest("COPY_FROM begins with the number of an earlier stage")

    @property
    def facts(self) -> tuple[object, ...]:
        """All that the step's result depends on besides the disk, for its cache key."""
        facts = self.kind, self.arguments, self.files_key
        return (*facts, self.variables) if self.is_literal else facts

    def argument(self, number: int) -> str:
        """Return an argument, or "" if there are fewer."""
        return self.arguments[number] if number < len(self.arguments) else ""

    def __str__(self) -> str:
        # Values can be secrets.
        shown = self.arguments[::2] if self.kind in ("ENV", "ARG") else self.arguments
        return printable((self.label or " ".join((self.kind, *shown))).strip()[:300])


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand variables as a Dockerfile does. No command is ever substituted."""

    def value(found: re.Match[str]) -> str:
        name, operator = found[1] or found[2], found[3] or ""
        is_set = bool(variables.get(name)) if operator.startswith(":") else name in variables
        if operator and is_set == operator.endswith("+"):
            return expand(found[4], variables)
        return "" if operator.endswith("+") else variables.get(name, "")

    return _VARIABLE.sub(value, text)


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

    async def _expand(self, word: str, known: Mapping[str, str], *, is_text: bool = False) -> str:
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

    async def resolve(self, step: Step, environment: Mapping[str, str]) -> Step | None:
        """Return the step with its words expanded, or None if it leaves a guest nothing to do."""
        known = {**self._arguments, **environment}
        words = list(step.arguments)
        expanded = {
            "ARG": range(1, len(words)),
            "ENV": range(1, len(words), 2),
            "WORKDIR": [0],
            "USER": [0],
            "COPY_FROM": [1, 2, *range(4, len(words))],
            "EXEC": [],
        }.get(step.kind, range(1, min(3, len(words))))
        for at in expanded:
            words[at] = await self._expand(words[at], known)
        if step.kind == "ARG":
            self._arguments[words[0]] = words[1] if words[1:] else self._predefined(words[0])
            return None
        if step.kind == "WRITE" and words[5]:
            words[4] = await self._expand(words[4], known, is_text=True)
        variables = tuple(sorted(self._arguments.items())) if step.kind == "EXEC" else ()
        return replace(step, arguments=tuple(words), is_literal=True, variables=variables)


@dataclass(frozen=True)
class StepExecutor:
    """The runner of steps in a build's guest."""

    machine: MicroVm
    uploads: copying.Uploads
    seconds: float
    say: Callable[[str], None]
    # The files of a stage, by its disk's ID.
    stage_archive: Callable[[str], Awaitable[Path]]

    def _word(self, step: Step, number: int) -> str:
        word = step.argument(number)
        return word if step.is_literal else expand(word, self.machine.defaults.environment)

    async def perform(self, step: Step) -> None:
        """Apply a step to the guest's disk, or to its defaults."""
        first = self._word(step, 0)
        if step.kind == "RUN":
            await self._run(
                await shell_command(self.machine, step.argument(0), step.argument(1), self.seconds)
            )
        elif step.kind == "EXEC":
            spec = await shell_command(self.machine, "", seconds=self.seconds)
            variables = {**dict(step.variables), **spec.environment}
            await self._run(replace(spec, arguments=step.arguments, environment=variables))
        elif step.kind in _COPIES:
            await self._copy(step)
        elif step.kind in ("ENV", "ARG"):
            names = range(0, len(step.arguments), 2)
            new = {step.arguments[at]: self._word(step, at + 1) for at in names}
            self._set(environment=self.machine.defaults.environment | new)
        elif step.kind == "WORKDIR":
            self._set(workdir=posixpath.normpath(await self._absolute(first)))
            await make_workdir(self.machine)
        elif step.kind == "USER":
            if not step.is_literal:
                await ensure_user(self.machine.envd, first)
            await files.stat(self.machine.envd, first, "/")  # It refuses an unknown user or group.
            self._set(user=first)

    async def _copy(self, step: Step) -> None:
        envd = self.machine.envd
        owner = self._word(step, 2)
        if not step.is_literal:
            owner = owner or self.machine.defaults.user
        elif owner.isdecimal():
            owner = f"{owner}:{owner}"
        mode = int(step.argument(3), 8) if step.argument(3) else None
        how = copying.CopyOptions(await self._absolute(self._word(step, 1)), owner or None, mode)
        if step.kind == "WRITE":
            await self._write(step.argument(0), step.argument(4), how)
        elif step.kind == "COPY_FROM":
            stage = await self.stage_archive(step.files_key or "")
            await copying.copy(envd, stage, self.uploads.limit, how, step.arguments[4:])
        elif archive := self.uploads.find(step.files_key or ""):
            await copying.copy(envd, archive, self.uploads.limit, how)
        else:
            raise BuildError("its files have not been uploaded")

    async def _write(self, name: str, text: str, how: copying.CopyOptions) -> None:
        envd = self.machine.envd
        path = how.destination
        path = posixpath.join(path, name) if await copying.is_directory(envd, path) else path
        mode = stat.S_IFREG | (0o644 if how.mode is None else how.mode)
        member = files.Member(path, mode, int(time.time()))
        await files.put(envd, how.owner or "0:0", member, text.encode())

    def _set(self, **changes: object) -> None:
        self.machine.defaults = self.machine.defaults.model_copy(update=changes)

    async def _absolute(self, path: str) -> str:
        defaults = self.machine.defaults
        path = path if path.startswith("~") else posixpath.join(defaults.workdir, path)
        if path.partition("/")[0] == "~":
            return await files.home_of(self.machine.envd, defaults.user) + path[1:]
        return posixpath.join("/", path)

    async def _run(self, spec: commands.CommandSpec) -> None:
        # An image may name a directory that it lacks, and envd would then run this in "/".
        if self.machine.defaults.workdir != "~":
            await make_workdir(self.machine)
        output_log = OutputLog(self.say)
        async with commands.start(self.machine.envd, spec) as stream:
            status = await output_log.follow(stream)
            if status.wait_status:
                raise BuildError(output_log.explain(f"it failed with {status}"))


async def _append_to_etc(envd: EnvdClient, name: str, content: bytes | None, line: str) -> None:
    """Add a line to a file in /etc, whose present `content` is None if it is missing."""
    path, owner, mode = f"/etc/{name}", "root", 0o100644
    if content is not None:
        entry = await files.stat(envd, "root", path)
        owner, mode = f"{entry.owner}:{entry.group}", entry.target_mode
    lines = (content or _ROOT_ENTRIES.get(name, b"")).splitlines()
    await files.put(envd, owner, Member(path, mode, 0), b"\n".join([*lines, line.encode(), b""]))


async def ensure_user(envd: EnvdClient, user: str) -> None:
    """Add an account with a home, unless it exists. The image needs no program for that.

    E2B's own user also gets sudo without a password, for wherever sudo is or will be.
    """
    name = user.partition(":")[0]
    if name.isdecimal() or name == "root":
        return
    if not re.fullmatch(r"[A-Za-z_][\w.-]{0,31}", name, re.ASCII):
        raise BuildError(f"{user[:100]!r} is not a user's name")
    found = {
        each: await files.read_small(envd, f"/etc/{each}") for each in (*_ROOT_ENTRIES, "shadow")
    }
    users, groups = (
        dict(re.findall(rb"^([^:\n]+):[^:\n]*:(\d+)", found[each] or b"", re.MULTILINE))
        for each in _ROOT_ENTRIES
    )
    if name.encode() not in users:
        taken = set(map(int, (*users.values(), *groups.values())))
        uid = next(each for each in itertools.count(_FIRST_UID) if each not in taken)
        gid = int(groups.get(name.encode(), uid))
        shell = "/bin/sh"
        with contextlib.suppress(GuestError):
            shell = (await files.stat(envd, "root", "/bin/bash")).path
        await _append_to_etc(
            envd, "passwd", found["passwd"], f"{name}:x:{uid}:{gid}::/home/{name}:{shell}"
        )
        if name.encode() not in groups:
            await _append_to_etc(envd, "group", found["group"], f"{name}:x:{gid}:")
        if found["shadow"] is not None:
            await _append_to_etc(envd, "shadow", found["shadow"], f"{name}:!:::::::")
        await files.put(envd, "root", Member("/home", 0o40755, 0))
        await files.put(envd, name, Member(f"/home/{name}", 0o40755, 0))
    if name == USER:
        rule = f"{name} ALL=(ALL:ALL) NOPASSWD: ALL\n".encode()
        await files.put(envd, "root", Member(f"/etc/sudoers.d/{name}", 0o100440, 0), rule)
