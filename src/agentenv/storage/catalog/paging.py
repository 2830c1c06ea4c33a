"""Filtered lists in pages. A cursor names the last row, so new rows shift nothing."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, Select, exists, func, tuple_

from agentenv.errors import InvalidRequest

T = TypeVar("T")


@dataclass(frozen=True)
class PageRequest:
    """The page of a list that a client asks for."""

    limit: int
    cursor: str | None = None
    ascending: bool = False


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list, with the cursor of the next page if there is one."""

    items: list[T]
    cursor: str | None


def _decode(cursor: str, order: Sequence[ColumnElement[Any]]) -> list[Any]:
    try:
        values = json.loads(base64.urlsafe_b64decode(cursor))
        pairs = list(zip(values, order, strict=True))
        fits = all(type(value) is column.type.python_type for value, column in pairs)
        if fits and all(v.isascii() if isinstance(v, str) else abs(v) < 2**63 for v in values):
            return list(values)
    except (ValueError, TypeError):
        pass
    raise InvalidRequest(
        "nextToken is not one that this list gave out; leave it out to start from the first page"
    )


def fetch_page(
    db: Connection,
    query: Select[Any],
    order: Sequence[ColumnElement[Any]],
    request: PageRequest,
    convert: Callable[[Row[Any]], T],
) -> Page[T]:
    """Run `query` for one page, sorted by the columns in `order`, and `convert` each row."""
    if request.cursor:
        key = tuple_(*order)
        last = tuple_(*_decode(request.cursor, order))
        query = query.where(key > last if request.ascending else key < last)
    query = query.order_by(*(column if request.ascending else column.desc() for column in order))
    rows = db.execute(query.limit(request.limit + 1)).all()
    cursor = None
    if len(rows) > request.limit:
        values = [rows[request.limit - 1]._mapping[column] for column in order]
        cursor = base64.urlsafe_b64encode(json.dumps(values).encode()).decode()
    return Page([convert(row) for row in rows[: request.limit]], cursor)


def has_metadata(
    db: Connection, column: ColumnElement[Any], wanted: Mapping[str, str]
) -> list[ColumnElement[bool]]:
    """Return the SQL conditions for a column's JSON object to have all of these pairs."""
    members = func.json_each if db.dialect.name == "sqlite" else func.json_each_text
    conditions: list[ColumnElement[bool]] = []
    for key, value in wanted.items():
        pair = members(column).table_valued("key", "value")
        conditions.append(exists().where(pair.c.key == key, pair.c.value == value))
    return conditions
