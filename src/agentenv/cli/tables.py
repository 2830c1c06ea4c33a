"""Results: tables for people, and the API's own fields as JSON for scripts."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping

from agentenv.cli.client import Json
from agentenv.cli.terminal import escaped

# Each heading, with the field that it shows or a function of the item.
Columns = Mapping[str, str | Callable[[Json], object]]

_WIDEST_CELL = 120


def wants_json(output: str | None) -> bool:
    return output == "json" if output else not sys.stdout.isatty()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def when(field: str) -> Callable[[Json], str | None]:
    """A column of times, in the local zone."""

    def cell(item: Json) -> str | None:
        from datetime import datetime

        moment = item.get(field)
        return moment and f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"

    return cell


def mebibytes(size: int | None) -> int | None:
    return None if size is None else round(size / 2**20)


def pairs(mapping: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in mapping.items())


def _cell(value: object) -> str:
    text = "-" if value in (None, "") else escaped(value)
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def aligned(rows: Iterable[Iterable[object]]) -> str:
    """Nothing is wrapped to fit the screen, so an ID can always be copied."""
    from rich.cells import cell_len, set_cell_size

    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def table(items: Iterable[Json], columns: Columns) -> str:
    def row(item: Json) -> list[object]:
        return [each(item) if callable(each) else item.get(each) for each in columns.values()]

    return aligned([columns, *map(row, items)])


def show(items: list[Json], columns: Columns, output: str | None) -> None:
    if wants_json(output):
        print_json(items)
    else:
        print(table(items, columns))
