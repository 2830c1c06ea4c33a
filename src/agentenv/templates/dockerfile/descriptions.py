"""The instructions that only describe an image, such as LABEL. A mistake is a ValueError."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from e2b_dockerfile_utils import DockerfileInstruction

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 6 * 10**10, "h": 36 * 10**11}
_SPAN = r"([0-9]{1,12}(?:\.[0-9]*)?)(ns|us|ms|s|m|h)"


def _ports(word: str) -> Iterator[str]:
    numbers, _, protocol = word.lower().partition("/")
    span = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", numbers)
    for port in range(int(span[1]), int(span[2]) + 1) if span else [numbers]:
        yield f"{port}/{protocol or 'tcp'}"


def describe(
    description: dict[str, Any], instruction: DockerfileInstruction, expand: Callable[[str], str]
) -> None:
    """Add what an instruction says to an image's configuration."""
    words = instruction.args
    match instruction.name:
        case "LABEL":
            pairs = zip(map(expand, words[::3]), map(expand, words[1::3]), strict=True)
            description.setdefault("Labels", {}).update(pairs)
        case "EXPOSE":
            ports = (
                port for word in words for part in expand(word).split() for port in _ports(part)
            )
            description.setdefault("ExposedPorts", {}).update((port, {}) for port in ports)
        case "VOLUME":
            description.setdefault("Volumes", {}).update((expand(word), {}) for word in words)
        case "STOPSIGNAL":
            description["StopSignal"] = expand(words[0])


def _duration(flag: str, text: str) -> int:
    if text != "0" and not re.fullmatch(f"({_SPAN})+", text):
        raise ValueError(f"HEALTHCHECK --{flag} takes a time such as 30s or 1m30s, not {text!r}")
    return sum(round(float(count) * _NANOSECONDS[unit]) for count, unit in re.findall(_SPAN, text))


def health_check(
    instruction: DockerfileInstruction, flags: list[tuple[str, str]]
) -> dict[str, Any]:
    """Return a HEALTHCHECK as an image's configuration has it."""
    kind, *words = instruction.args or [""]
    if kind.upper() == "NONE":
        return {"Test": ["NONE"]}
    if kind.upper() != "CMD" or not words:
        raise ValueError("write HEALTHCHECK CMD and a command, or HEALTHCHECK NONE")
    check: dict[str, Any] = {"Test": ["CMD" if instruction.json else "CMD-SHELL", *words]}
    for flag, text in flags:
        if flag == "retries" and not text.isdecimal():
            raise ValueError(f"HEALTHCHECK --retries takes a number, not {text!r}")
        value = int(text) if flag == "retries" else _duration(flag, text)
        check[flag.title().replace("-", "")] = value
    return check
