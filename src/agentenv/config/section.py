"""What all sections of the settings have in common."""

from collections.abc import Callable
from ipaddress import ip_address
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    field_validator,
)


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [word for word in map(str.strip, value.split(",")) if word]
    return value


# A list in the file; in a variable, words with commas between them.
Words = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]


class Section(BaseModel):
    """A table of the settings file. It never changes, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        wanted = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and wanted in (int, float, int | None):
            raise ValueError("must be a number")
        return value


def check_ip_address(text: str) -> None:
    """Raise ValueError unless the text is an IPv4 or an IPv6 address."""
    try:
        ip_address(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address, such as 10.0.0.5") from None


def check_each(check: Callable[[str], object]) -> AfterValidator:
    """Return a validator of a list, which calls `check` on each word."""

    def check_all(words: tuple[str, ...]) -> tuple[str, ...]:
        for word in words:
            check(word)
        return words

    return AfterValidator(check_all)
