"""Translates each instruction into a stage's steps. A mistake is a ValueError."""

import csv
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    ShellLex,
    chomp_heredoc_content,
    parse_heredoc,
)

from agentenv.templates.dockerfile.descriptions import describe, health_check

HEALTH_CHECK_WARNING = (
    "HEALTHCHECK is ignored, except by containers; --ready-cmd and --probe say when it is ready"
)
# Only the server knows the values of these.
PLATFORM_ARGUMENTS = frozenset(
    side + part for side in ("TARGET", "BUILD") for part in ("PLATFORM", "OS", "ARCH", "VARIANT")
)
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link", "checksum"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_MOUNT_OPTIONS = {
    "bind": {"target", "source", "from", "rw", "ro"},
    "secret": {"target", "source", "id", "env", "required", "mode", "uid", "gid"},
    "tmpfs": {"target"},
}
_MOUNT_ALIASES = {
    **dict.fromkeys(("dst", "destination"), "target"),
    "src": "source",
    "readwrite": "rw",
    "readonly": "ro",
}
_DESCRIPTIVE = {"EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"}
_GIT = re.compile(r"git@|git://|ssh://|https?://[^#]*\.git(#|$)")
# $0 is the script, and the arguments are its interpreter. /dev/shm is no part of the disk.
_INTERPRET = 'printf %s "$0" >/dev/shm/heredoc.$$ && exec "$@" /dev/shm/heredoc.$$'
_MAX_LABEL_CHARS = 200


class Unknown(ValueError):
    """A value that depends on the base image. It is raised if the client needs it."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"${name} is needed before the base image is read; give it a value with ARG or ENV"
            " that does not depend on the image, or with --build-arg"
        )


class _Lookup(dict[str, str | Unknown | None]):
    is_strict = True

    def get(self, name: str, _default: Any = None) -> Any:
        if name not in self and self.is_strict:
            raise _Escape(Unknown(name))
        value = super().get(name)
        if isinstance(value, Unknown):
            raise _Escape(value)
        return value


class _Escape(Exception):
    """A wrapper that carries `Unknown` past the lexer, which would reword a ValueError."""


@dataclass
class Variables:
    """A stage's ARG and ENV values, as far as they can be known without its base image."""

    escape: str
    # Before the first FROM there is no image, so a name that is missing is simply unset.
    has_image: bool = True
    # A value of None is declared but unset.
    arguments: dict[str, str | Unknown | None] = field(default_factory=dict)
    environment: dict[str, str | Unknown] = field(default_factory=dict)

    def evaluate(self, word: str) -> str | Unknown:
        """Expand a word if its variables are known. Raise ValueError if it is malformed."""
        ShellLex(self.escape).process_word(word)
        known: Any = _Lookup(self.arguments | self.environment)
        known.is_strict = self.has_image
        try:
            return ShellLex(self.escape, env=known, skip_unset_env=False).process_word(word)
        except _Escape as escape:
            unknown: Unknown = escape.args[0]
            return unknown

    def value(self, word: str) -> str:
        """Expand a word that the client must know."""
        found = self.evaluate(word)
        if isinstance(found, Unknown):
            raise found
        return found

    def passed_on(self, word: str) -> str:
        """Check a word's syntax, and return it for the server to expand."""
        self.evaluate(word)
        return word

    def quoted(self, text: str) -> str:
        """Return a word that expands to exactly this text."""
        return "".join(char if char.isalnum() else self.escape + char for char in text)


@dataclass(frozen=True)
class Files:
    """The sources that a COPY, an ADD or a mount takes from the client."""

    line: int
    sources: tuple[str, ...]
    is_add: bool
    checksum: str | None


@dataclass(frozen=True)
class Step:
    """One step for the server to run. docs/images.md lists the kinds and their arguments."""

    kind: str
    arguments: tuple[str, ...]
    label: str
    files: Files | None = None


@dataclass
class Stage:
    """An image, the steps to run on it, and the settings that its instructions have left."""

    image: str
    variables: Variables
    steps: list[Step] = field(default_factory=list)
    # The ONBUILD instructions that a stage on top of this one begins with.
    triggers: list[str] = field(default_factory=list)
    # Unless the stage has a CMD of its own, an ENTRYPOINT cancels the one that it inherits.
    has_own_command: bool = False
    # What LABEL, EXPOSE and the like have said, as an image's configuration has it.
    description: dict[str, Any] = field(default_factory=dict)


def flags_of(instruction: DockerfileInstruction) -> list[tuple[str, str]]:
    """Return an instruction's flags as (name, value), and refuse those that are not supported."""
    found = [flag.removeprefix("--").partition("=")[::2] for flag in instruction.flags]
    for name, _ in found:
        if name not in _FLAGS.get(instruction.name, ()):
            raise ValueError(f"{instruction.name} --{name} is not supported")
    return found


def declarations(instruction: DockerfileInstruction) -> list[tuple[str, str | None]]:
    """Return an ARG's names, each with its default."""
    parts = [word.partition("=") for word in instruction.args]
    if not parts or not all(name for name, _, _ in parts):
        raise ValueError("ARG needs a name, as in ARG VERSION=1")
    return [(name, word if equals else None) for name, equals, word in parts]


def _text_of(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


@dataclass
class Translator:
    """The translation of one instruction."""

    stage: Stage
    # The values of --build-arg, and those of the ARGs before the first FROM.
    given: Mapping[str, str]
    outer: Mapping[str, str | Unknown | None]
    # Turns the value of --from into the number of a stage that the server builds.
    source_stage: Callable[[str], int]
    warn: Callable[[str], None]
    instruction: DockerfileInstruction

    def translate(self) -> None:
        """Add the instruction's steps and settings to the stage."""
        name, flags = self.instruction.name, flags_of(self.instruction)
        if name == "ONBUILD":
            self._add_trigger()
            return
        if not (self.instruction.args or self.instruction.json):
            raise ValueError(f"{name} needs an argument")
        if name == "RUN":
            self._run(flags)
        elif name in ("COPY", "ADD"):
            self._copy(dict(flags))
        elif name == "ARG":
            self._declare()
        elif name == "ENV":
            self._export()
        elif name in ("WORKDIR", "USER"):
            self._add(name, self.stage.variables.passed_on(self.instruction.args[0]))
        elif name == "HEALTHCHECK":
            self.warn(HEALTH_CHECK_WARNING)
            self.stage.description["Healthcheck"] = health_check(self.instruction, flags)
        elif name in _DESCRIPTIVE:
            describe(self.stage.description, self.instruction, self._described)
        else:
            self._configure()

    def _described(self, word: str) -> str:
        """Expand a word of LABEL, EXPOSE or the like, as far as the client can."""
        found = self.stage.variables.evaluate(word)
        if isinstance(found, Unknown):
            self.warn(f"{word} stays as it is written, since only the base image has its value")
            return word
        return found

    def _add(self, kind: str, *arguments: str, files: Files | None = None, shown: str = "") -> None:
        shown = shown or " ".join(self.instruction.original.split())
        label = f"line {self.instruction.start_line}: {shown}"[:_MAX_LABEL_CHARS]
        self.stage.steps.append(Step(kind, arguments, label, files))

    def _configure(self) -> None:
        name, is_list = self.instruction.name, self.instruction.json
        words = self.instruction.args
        if name == "SHELL":
            if not (is_list and words):
                raise ValueError('SHELL needs a list, such as ["/bin/bash", "-c"]')
            self._add(name, *words)
            return
        if name == "CMD":
            self.stage.has_own_command = True
        elif not self.stage.has_own_command:
            self._add("CMD", "exec")
        if name == "ENTRYPOINT" and words == [""]:
            words = []
        self._add(name, "exec" if is_list else "shell", *words)

    def _add_trigger(self) -> None:
        text = re.sub(r"(?i)^\s*ONBUILD\s*", "", self.instruction.original)
        first_word = "".join(text.split()[:1]).upper()
        if first_word in ("", "ONBUILD", "FROM", "MAINTAINER") or self.instruction.heredocs:
            raise ValueError("ONBUILD takes one instruction: no FROM, ONBUILD or heredoc")
        self.stage.triggers.append(text)
        self._add("ONBUILD", text)

    def _declare(self) -> None:
        variables = self.stage.variables
        for name, default in declarations(self.instruction):
            value = self.given.get(name, self.outer.get(name) if default is None else None)
            if isinstance(value, str):
                self._add("ARG", name, variables.quoted(value), shown=f"ARG {name}")
            elif default is not None:
                value = variables.evaluate(default)
                self._add("ARG", name, default, shown=f"ARG {name}")
            elif name in PLATFORM_ARGUMENTS:
                self._add("ARG", name, shown=f"ARG {name}")
            elif value:
                raise value
            else:
                value = variables.arguments.get(name)
            variables.arguments[name] = value

    def _export(self) -> None:
        variables, given = self.stage.variables, self.instruction.args
        pairs = dict(zip(map(variables.value, given[::3]), given[1::3], strict=True))
        if any(not name or "=" in name for name in pairs):
            raise ValueError("ENV needs a name before each value, as in ENV MODE=test")
        variables.environment |= {name: variables.evaluate(word) for name, word in pairs.items()}
        # Values can be secrets.
        words = (word for pair in pairs.items() for word in pair)
        self._add("ENV", *words, shown=" ".join(["ENV", *pairs]))

    def _run(self, flags: list[tuple[str, str]]) -> None:
        for name, value in flags:
            if name == "mount":
                self._mount(value)
            elif (name, value) not in (("network", "default"), ("security", "sandbox")):
                raise ValueError(f"RUN --{name}={value} is not supported")
        words, heredocs = list(self.instruction.args), self.instruction.heredocs
        # The server puts the image's SHELL before the script of a RUN.
        kind = "EXEC" if self.instruction.json else "RUN"
        if not words or not words[0]:
            raise ValueError("RUN needs a command")
        if len(heredocs) == 1 and parse_heredoc(words[-1]):
            words[-1] = script = _text_of(heredocs[0])
            first_line = script.partition("\n")[0]
            program = first_line[2:].strip().split(None, 1)
            if first_line.startswith("#!") and program:
                kind, words = "EXEC", ["/bin/sh", "-c", _INTERPRET, script, *program]
        elif heredocs:
            words[-1] += "".join(f"\n{heredoc.content}{heredoc.name}" for heredoc in heredocs)
        self._add(kind, *words)

    def _mount(self, text: str) -> None:
        """Add the step for one --mount, which the RUN that follows it gets."""
        pairs = (option.partition("=") for option in next(csv.reader([text]), ()))
        options = {
            _MOUNT_ALIASES.get(name.lower(), name.lower()): value if equals else "true"
            for name, equals, value in pairs
        }
        kind, variables = options.pop("type", "bind"), self.stage.variables
        if kind == "cache" and "from" not in options:
            self.warn("RUN --mount=type=cache is ignored, so that directory is in the template")
            return
        if kind not in _MOUNT_OPTIONS:
            raise ValueError(f"RUN --mount={text} is not supported")
        if unknown := sorted(options.keys() - _MOUNT_OPTIONS[kind]):
            raise ValueError(f"RUN --mount=type={kind} has no option {unknown[0]!r}")
        if kind == "secret":
            self._mount_secret({name: variables.value(word) for name, word in options.items()})
            return
        if not options.get("target"):
            raise ValueError(f"RUN --mount=type={kind} needs a target")
        target, source = variables.passed_on(options["target"]), options.get("source", "/")
        access = "rw" if options.get("rw") == "true" or options.get("ro") == "false" else ""
        shown = f"--mount={text}"
        if kind == "tmpfs":
            self._add("MOUNT_TMPFS", "", target, shown=shown)
        elif "from" in options:
            stage = str(self.source_stage(options["from"]))
            self._add("MOUNT_FROM", stage, target, access, variables.passed_on(source), shown=shown)
        else:
            self._add("MOUNT", "", target, access, files=self._files([source], None), shown=shown)

    def _mount_secret(self, options: Mapping[str, str]) -> None:
        target, variable = options.get("target", ""), options.get("env", "")
        secret_id = options.get("id") or options.get("source") or posixpath.basename(target)
        if not secret_id:
            raise ValueError("RUN --mount=type=secret needs an id, as in id=token")
        if not target and not variable:
            target = f"/run/secrets/{posixpath.basename(secret_id)}"
        owner = f"{options.get('uid', '0')}:{options.get('gid', '0')}"
        mode = options.get("mode", "")
        if not re.fullmatch(r"\d+:\d+", owner) or not re.fullmatch("[0-7]{0,4}", mode):
            raise ValueError("a secret's uid and gid are numbers, and its mode is octal")
        need = "required" if options.get("required") == "true" else ""
        words = secret_id, self.stage.variables.quoted(target), owner, mode, variable, need
        self._add("MOUNT_SECRET", *words, shown=f"--mount=type=secret,id={secret_id}")

    def _copy(self, flags: dict[str, str]) -> None:
        variables, name = self.stage.variables, self.instruction.name
        # A heredoc's name may stand apart from its mark.
        words = self.instruction.args
        while "<<" in words[:-1] or "<<-" in words[:-1]:
            at = next(at for at, word in enumerate(words) if word in ("<<", "<<-"))
            words = [*words[:at], words[at] + words[at + 1], *words[at + 2 :]]
        if len(words) < 2 or (self.instruction.heredocs and parse_heredoc(words[-1])):
            raise ValueError(f"{name} needs a source and a destination, as in {name} src /app")
        mode = variables.value(flags.get("chmod", ""))
        if not re.fullmatch("[0-7]{0,4}", mode):
            raise ValueError(f"{name} --chmod={mode} is not supported; write it in octal, as 0755")
        how = variables.passed_on(words[-1]), variables.passed_on(flags.get("chown", "")), mode
        sources = [word for word in words[:-1] if self.instruction.json or not parse_heredoc(word)]
        if "from" in flags and sources:
            stage = str(self.source_stage(flags["from"]))
            self._add("COPY_FROM", stage, *how, *map(variables.passed_on, sources))
        elif sources:
            self._add("COPY", "", *how, files=self._files(sources, flags.get("checksum")))
        for heredoc in self.instruction.heredocs:
            self._add(
                "WRITE", heredoc.name, *how, _text_of(heredoc), "expand" if heredoc.expand else ""
            )

    def _files(self, words: list[str], checksum: str | None) -> Files:
        sources = tuple(map(self.stage.variables.value, words))
        is_add = self.instruction.name == "ADD"
        for source in sources:
            if not source or "\0" in source:
                raise ValueError(f"a source of {self.instruction.name} is empty, or holds a NUL")
            if is_add and _GIT.match(source):
                raise ValueError("ADD of a git repository is not supported; use RUN git clone")
            if is_url(source) and not is_add:
                raise ValueError("COPY cannot take a URL; use ADD")
        if checksum is not None:
            checksum = self.stage.variables.value(checksum)
            is_digest = re.fullmatch("sha256:[0-9a-f]{64}", checksum)
            if not (is_digest and len(sources) == 1 and is_url(sources[0])):
                raise ValueError("ADD --checksum takes sha256:DIGEST, and one URL")
        return Files(self.instruction.start_line, sources, is_add, checksum)


def is_url(source: str) -> bool:
    """Return whether an ADD must download this source."""
    return source.startswith(("http://", "https://"))
