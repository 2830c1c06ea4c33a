"""What the control plane's routes share: how times, lists and pages are written."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from fastapi import Query, Response

# The version of E2B's envd whose protocol is spoken, which is what the SDKs test for features.
ENVD_VERSION = "0.6.4"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

EVERYTHING = 1 << 30
Limit = Annotated[int, Query(ge=1, le=100)]
Cursor = Annotated[str | None, Query(alias="nextToken")]
Repeated = Annotated[list[str] | None, Query()]


def rfc3339(microseconds: int) -> str:
    """Format a time in microseconds since the epoch."""
    return (_EPOCH + microseconds * _MICROSECOND).isoformat(timespec="microseconds")


def optional_rfc3339(microseconds: int | None) -> str | None:
    """Format a time that may be missing."""
    return None if microseconds is None else rfc3339(microseconds)


def microseconds_of(moment: datetime) -> int:
    """Convert a time to microseconds since the epoch."""
    return (moment - _EPOCH) // _MICROSECOND


def split_commas(values: Sequence[str] | None) -> list[str]:
    """List the words of a query parameter that may be repeated, or have commas."""
    return [word for value in values or () for word in value.split(",") if word]


def set_next_token(response: Response, cursor: str | None) -> None:
    """Tell the client how to ask for a list's next page, if there is one."""
    if cursor:
        response.headers["X-Next-Token"] = cursor


def raw_body(media_type: str) -> dict[str, Any]:
    """Describe for OpenAPI a response that is not JSON."""
    return {"content": {media_type: {"schema": {"type": "string"}}}}
