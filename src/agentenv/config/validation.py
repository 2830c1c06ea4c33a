"""Says in plain words why pydantic refused a value, without its patterns or its types' names."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

Problem = Mapping[str, Any]

# What is said of a problem that has no words of its own.
UNEXPLAINED = "is not valid here"

_WHOLE_NUMBER = "must be a whole number"
_NUMBER = "must be a number"
_BOOLEAN = "must be true or false"
_OBJECT = "must be an object, in braces"
_LIST = "must be a list"
_TIME = "must be a time with its zone, as in 2025-01-31T12:00:00Z"
# By pydantic's type of error. The names in braces come from the error's context.
_REASONS = {
    "missing": "is required",
    "extra_forbidden": "is not supported by this server",
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "string_too_short": "must have at least {min_length} characters",
    "string_too_long": "must have at most {max_length} characters",
    "too_short": "must have at least {min_length} items",
    "too_long": "must have at most {max_length} items",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
    "union_tag_invalid": "must have one of {expected_tags} as its {discriminator}",
    "string_type": "must be a string, in quotes",
    "string_unicode": "must be valid Unicode text",
    "path_type": "must be a path, in quotes",
    "bytes_type": "must be a string, in quotes",
    "base64_decode": "must be valid base64",
    "finite_number": "must be a finite number",
    "int_parsing_size": "must be a smaller number",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), _WHOLE_NUMBER),
    **dict.fromkeys(("float_type", "float_parsing"), _NUMBER),
    **dict.fromkeys(("bool_type", "bool_parsing"), _BOOLEAN),
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), _OBJECT),
    **dict.fromkeys(("list_type", "tuple_type", "set_type", "frozen_set_type"), _LIST),
    **dict.fromkeys(("datetime_type", "datetime_parsing", "timezone_aware"), _TIME),
    "datetime_from_date_parsing": _TIME,
}


def reason_for(problem: Problem) -> str:
    """Say what is wrong with a value, as words that follow its name: "must be at least 1"."""
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "json_invalid":
        return f"is not valid JSON: {context['error']}"
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return "cannot be empty"
    shown = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in context.items()
    }
    return _REASONS.get(kind, UNEXPLAINED).format_map(shown)


def describe(problem: Problem, whole: str) -> str:
    """Say which field is wrong, and why. `whole` names the document, if no field is at fault."""
    parts = [str(part)[:100] for part in problem["loc"]]
    if parts[-1:] == ["[key]"] and len(parts) > 1:
        place = f"the name {parts[-2]!r} in {'.'.join(parts[:-2]) or whole}"
    else:
        place = ".".join(parts) or whole
    reason = reason_for(problem)
    is_predicate = re.match(r"(must|cannot|is) ", reason)
    return f"{place} {reason}" if is_predicate else f"{place}: {reason}"


def first_problem(error: Exception) -> str:
    """Say briefly why a stored or a fetched document could not be parsed."""
    if isinstance(error, ValidationError):
        return describe(error.errors()[0], "it")
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return "it is not a JSON object" if isinstance(error, TypeError) else str(error)


def explained(reason: str) -> WrapValidator:
    """Give words to a mismatch of the `pattern`, or of all of a union's types, that precedes this.

    For example: `Annotated[str, Field(pattern="^/"), explained("must be absolute, as in /tmp")]`.
    """

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            problems = error.errors()
            # A union has a problem for each of its types, with the type's name as its place.
            if not any(
                each["loc"] or each["type"] == "string_pattern_mismatch" for each in problems
            ):
                raise
            checks = [each for each in problems if each["type"] == "value_error"]
            raise ValueError(reason_for(checks[0]) if checks else reason) from None

    return WrapValidator(validate)
