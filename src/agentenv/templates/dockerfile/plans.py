"""Turns a Dockerfile's text into the stages that the server builds. It touches no file."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from e2b_dockerfile_utils import DockerfileInstruction, DockerfileSyntaxError, parse_dockerfile_ast

from agentenv.errors import BuildError
from agentenv.templates.dockerfile.stages import (
    PLATFORM_ARGUMENTS,
    Stage,
    Step,
    Translator,
    Unknown,
    Variables,
    declarations,
    flags_of,
)

_MAX_STAGES = 50
# Docker passes these to every stage, with no ARG.
_PROXIES = re.compile("(https?|ftp|no|all)_proxy", re.IGNORECASE)

# Given an image's name, it returns that image's ONBUILD instructions.
TriggerLookup = Callable[[str], Sequence[str]]


@dataclass
class Plan:
    """What the server must build for one target of a Dockerfile."""

    escape: str
    # The stages that are copied from, then the template's. Each includes its ancestors' steps.
    stages: list[Stage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class _Block:
    opening: DockerfileInstruction
    name: str | None
    body: list[DockerfileInstruction] = field(default_factory=list)


@contextlib.contextmanager
def _errors_at(instruction: DockerfileInstruction) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BuildError(f"line {instruction.start_line}: {error}") from None


def _take_triggers(stage: Stage, opening: DockerfileInstruction) -> list[DockerfileInstruction]:
    """Return the base's ONBUILD instructions, as if they stood on the line of its FROM."""
    triggers, stage.triggers = stage.triggers, []
    if not triggers:
        return []
    stage.steps.append(Step("ONBUILD", (), f"line {opening.start_line}: the base's ONBUILD"))
    try:
        parsed = [each for text in triggers for each in parse_dockerfile_ast(text).instructions]
    except DockerfileSyntaxError as error:
        raise ValueError(f"an ONBUILD instruction of its base is malformed: {error}") from None
    if any(each.name in ("FROM", "ONBUILD") for each in parsed):
        raise ValueError("its base has a FROM or an ONBUILD as an ONBUILD instruction")
    return [replace(each, start_line=opening.start_line) for each in parsed]


class _Planner:
    def __init__(self, escape: str, given: Mapping[str, str], triggers_of: TriggerLookup) -> None:
        self.plan = Plan(escape)
        self.blocks: list[_Block] = []
        self._given = given
        self._triggers_of = triggers_of
        platform = {name: given.get(name) or Unknown(name) for name in PLATFORM_ARGUMENTS}
        self._outer = Variables(escape, has_image=False, arguments=dict(platform))
        self._stages: dict[int, Stage] = {}
        self._numbers: dict[int | str, int] = {}

    def add(self, instruction: DockerfileInstruction) -> None:
        words = instruction.args
        if instruction.name == "FROM":
            if len(words) != 1 and (len(words) != 3 or words[1].lower() != "as"):
                raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME")
            name = words[2].lower() if words[2:] else None
            if name and (not re.fullmatch(r"[a-z][\w.-]*", name) or self.find(name) is not None):
                raise ValueError(f"{name!r} cannot name a stage, or names one already")
            if len(self.blocks) == _MAX_STAGES:
                raise ValueError(f"there are more than {_MAX_STAGES} stages")
            self.blocks.append(_Block(instruction, name))
        elif self.blocks:
            self.blocks[-1].body.append(instruction)
        elif instruction.name == "ARG":
            for name, default in declarations(instruction):
                if name in self._given:
                    self._outer.arguments[name] = self._given[name]
                elif default is not None:
                    self._outer.arguments[name] = self._outer.evaluate(default)
        else:
            raise ValueError(f"{instruction.name} comes before any FROM; move it below FROM")

    def find(self, name: str) -> int | None:
        names = [block.name for block in self.blocks]
        return names.index(name.lower()) if name.lower() in names else None

    def _warn(self, instruction: DockerfileInstruction, text: str) -> None:
        self.plan.warnings.append(f"line {instruction.start_line}: {text}")

    def _on_image(self, image: str) -> Stage:
        if not image:
            raise ValueError("the image's name is empty; give its ARG a value")
        stage = Stage(image, Variables(self.plan.escape))
        for name in filter(_PROXIES.fullmatch, self._given):
            stage.variables.arguments[name] = value = self._given[name]
            stage.steps.append(Step("ARG", (name, stage.variables.quoted(value)), f"ARG {name}"))
        return stage

    def _platform(self, word: str) -> str:
        """Expand the value of --platform, unless it names facts that only the server knows."""
        return word if any(name in word for name in PLATFORM_ARGUMENTS) else self._outer.value(word)

    def _base(self, number: int, image: str | None) -> Stage:
        opening = self.blocks[number].opening
        platform = dict(flags_of(opening)).get("platform", "")
        base = self._outer.value(opening.args[0])
        parent = self.find(base)
        if parent is None or parent >= number:
            stage = self._on_image(image or base)
            stage.triggers = list(self._triggers_of(stage.image))
            if platform:
                label = f"line {opening.start_line}: FROM --platform={platform}"
                stage.steps.append(Step("PLATFORM", (self._platform(platform),), label))
            return stage
        stage = copy.deepcopy(self.stage(parent, image))
        stage.has_own_command = False
        return stage

    def stage(self, number: int, image: str | None = None) -> Stage:
        """Translate a stage, and only those that it needs. `image` replaces its first base."""
        if number not in self._stages:
            with _errors_at(self.blocks[number].opening):
                stage = self._base(number, image)
                triggered = _take_triggers(stage, self.blocks[number].opening)
            source = functools.partial(self._source, number)
            for instruction in (*triggered, *self.blocks[number].body):
                with _errors_at(instruction):
                    warn = functools.partial(self._warn, instruction)
                    Translator(
                        stage, self._given, self._outer.arguments, source, warn, instruction
                    ).translate()
            self._stages[number] = stage
        return self._stages[number]

    def _source(self, reader: int, word: str) -> int:
        name = self._outer.value(word)
        number = int(name) if name.isdecimal() else self.find(name)
        if number is not None and number >= reader:
            raise ValueError(f"--from={name} must be a stage above this one")
        key = name if number is None else number
        if key not in self._numbers:
            stage = self._on_image(name) if number is None else self.stage(number)
            self._numbers[key] = len(self.plan.stages)
            self.plan.stages.append(stage)
        return self._numbers[key]


def plan(
    text: str,
    arguments: Mapping[str, str],
    target: str | None = None,
    image: str | None = None,
    triggers_of: TriggerLookup = lambda _: (),
) -> Plan:
    """Plan a build. Every mistake is a `BuildError` that names its line."""
    try:
        tree = parse_dockerfile_ast(text.replace("\r\n", "\n"))
    except DockerfileSyntaxError as error:
        raise BuildError(str(error).removeprefix("Dockerfile parse error on ")) from None
    except RecursionError:
        raise BuildError("a list is nested too deeply") from None
    instructions = tree.instructions
    if image and not any(instruction.name == "FROM" for instruction in instructions):
        instructions = [*parse_dockerfile_ast("FROM given").instructions, *instructions]
    planner = _Planner(tree.escape_token, arguments, triggers_of)
    for instruction in instructions:
        with _errors_at(instruction):
            planner.add(instruction)
    if not planner.blocks:
        raise BuildError("it has no FROM; add one, or give --image")
    number = len(planner.blocks) - 1 if target is None else planner.find(target)
    if number is None:
        names = ", ".join(block.name for block in planner.blocks if block.name) or "none"
        raise BuildError(f"--target: no stage is named {target!r}; the names are: {names}")
    planner.plan.stages.append(planner.stage(number, image))
    words = (
        word
        for instruction in instructions
        if instruction.name == "ARG"
        for word in instruction.args
    )
    declared = {word.partition("=")[0] for word in words} | PLATFORM_ARGUMENTS
    unused = (name for name in arguments if name not in declared and not _PROXIES.fullmatch(name))
    planner.plan.warnings += [f"no ARG takes --build-arg {name}" for name in unused]
    return planner.plan
