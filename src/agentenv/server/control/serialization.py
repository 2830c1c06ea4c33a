"""What the control plane's routes share: how times, lists and pages are written."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from fastapi import Query, Response
from starlette.responses import JSONResponse

from agentenv.storage.catalog.paging import Page

# The version of E2B's envd whose protocol is spoken, which is what the SDKs test for features.
ENVD_VERSION = "0.6.4"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

EVERYTHING = 1 << 30
Limit = Annotated[int, Query(ge=1, le=100)]
Cursor = Annotated[str | None, Query(alias="nextToken")]
Several = Annotated[list[str] | None, Query()]


def rfc3339(microseconds: int) -> str:
    return (_EPOCH + microseconds * _MICROSECOND).isoformat(timespec="microseconds")


def microseconds_of(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def words_of(values: Sequence[str] | None) -> list[str]:
    """A parameter may be repeated, or have commas."""
    return [word for value in values or () for word in value.split(",") if word]


def paged(page: Page[Any], items: list[dict[str, Any]]) -> Response:
    return JSONResponse(items, headers={"X-Next-Token": page.cursor} if page.cursor else None)
