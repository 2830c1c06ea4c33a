"""Prints results: as tables for people, and with the API's own fields as JSON for scripts."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping

from agentenv.cli.terminal import escaped
from agentenv.client import Json

# The field that a column shows, or a function of the item.
Column = str | Callable[[Json], object]
Columns = Mapping[str, Column]

_MAX_CELL_WIDTH = 120


def wants_json(output: str | None) -> bool:
    """Return whether to print JSON: if --output says so, or by default in a pipe."""
    return output == "json" if output else not sys.stdout.isatty()


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2))


def when(field: str) -> Callable[[Json], str | None]:
    """Return a column that shows a time in the local zone."""

    def cell(item: Json) -> str | None:
        from datetime import datetime

        moment = item.get(field)
        return moment and f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"

    return cell


def mebibytes(size: int | None) -> int | None:
    """Round a number of bytes to MiB."""
    return None if size is None else round(size / 2**20)


def pairs(mapping: Mapping[str, object]) -> str:
    """Format a mapping as NAME=VALUE words."""
    return " ".join(f"{name}={value}" for name, value in mapping.items())


def _cell(value: object) -> str:
    text = "-" if value in (None, "") else escaped(value)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def value_of(item: Json, column: Column) -> object:
    """Return what a column shows for an item."""
    return column(item) if callable(column) else item.get(column)


def table(items: Iterable[Json], columns: Columns) -> str:
    """Format items as a table. Nothing is wrapped, so that an ID can always be copied."""
    from rich.cells import cell_len, set_cell_size

    rows = [list(columns)]
    rows += [[_cell(value_of(item, column)) for column in columns.values()] for item in items]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def show(items: list[Json], columns: Columns, output: str | None) -> None:
    """Print items as a table or as JSON."""
    if wants_json(output):
        print_json(items)
    else:
        print(table(items, columns))
