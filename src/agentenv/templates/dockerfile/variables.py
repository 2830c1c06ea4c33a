"""Tracks a stage's ARG and ENV values, as far as they can be known without its base image."""

from dataclasses import dataclass, field
from typing import Any

from e2b_dockerfile_utils import ShellLex

# Only the server knows the values of these.
PLATFORM_ARGUMENTS = frozenset(
    side + part for side in ("TARGET", "BUILD") for part in ("PLATFORM", "OS", "ARCH", "VARIANT")
)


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
    """The variables that a stage's words can expand."""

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
