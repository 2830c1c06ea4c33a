"""Turns samples into figures, compares them with the targets, and prints and draws them."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from agentenv_bench import samples as names
from agentenv_bench.samples import Samples

Bound = Literal["at most", "at least", "under"]

# The plot's colours, and its dimensions in pixels.
_SIDES = (("aenv", "#1f6feb"), ("stock", "#9a9a9a"), ("runc", "#2da44e"))
_LEFT, _TOP, _DECADE, _BAR, _GAP = 270, 50, 110, 11, 10


@dataclass(frozen=True)
class Figures:
    """The percentiles of one measure on one side."""

    p50: float
    p99: float
    samples: int

    @classmethod
    def of(cls, values: list[float]) -> Self:
        """Summarise samples."""
        p50, p99 = (round(float(value), 1) for value in np.percentile(values, [50, 99]))
        return cls(p50, p99, len(values))


@dataclass(frozen=True)
class Measure:
    """One row of the results."""

    name: str
    unit: str
    aenv: Figures
    stock: Figures | None
    floor: Figures | None
    runc: Figures | None


@dataclass(frozen=True)
class Target:
    """A value and the bound that it should meet."""

    name: str
    value: float
    bound: Bound
    limit: float
    met: bool

    @classmethod
    def of(cls, name: str, value: float, bound: Bound, limit: float) -> Self:
        """Compare a value with its limit."""
        met = {"at most": value <= limit, "at least": value >= limit, "under": value < limit}
        return cls(name, round(value, 2), bound, limit, met[bound])


@dataclass(frozen=True)
class Sides:
    """The samples of our server, of the stock VMM, of the floor and of containers."""

    aenv: Samples
    stock: Samples
    floor: Samples
    runc: Samples


def measures(sides: Sides) -> list[Measure]:
    """Return a row for each measure that our server has."""
    found = []
    for name, values in sides.aenv.items():
        baselines = (sides.stock, sides.floor, sides.runc)
        others = (Figures.of(side[name]) if name in side else None for side in baselines)
        found.append(Measure(name, names.UNITS.get(name, "ms"), Figures.of(values), *others))
    return found


def _medians(samples: Samples) -> dict[str, float]:
    """Return the medians, with NaN for what was not measured."""
    return defaultdict(lambda: math.nan, samples.medians())


def targets(sides: Sides, *, is_firecracker: bool) -> list[Target]:
    """Check each target that was measured: a ratio within this run, a size or a published time."""
    our, stock, floor = map(_medians, (sides.aenv, sides.stock, sides.floor))

    def over(name: str, first: str, second: str, limit: float) -> Target:
        return Target.of(name, our[first] / our[second], "at most", limit)

    def over_floor(name: str, measure: str) -> Target:
        return Target.of(f"{name}, aenv / floor", our[measure] / floor[measure], "at most", 1.5)

    def under_stock(name: str, measure: str, limit: float) -> Target:
        return Target.of(f"{name}, stock / aenv", stock[measure] / our[measure], "at least", limit)

    idle_mib = 10 if is_firecracker else 40
    forks = f"{names.FORK} and a command in each"
    waits = (
        *(f"{name} and command" for name in ("create", names.FROM_SNAPSHOT, names.REWIND)),
        *(names.RESUME_AND_COMMAND, names.SNAPSHOT_AND_COMMAND),
    )
    found = [
        *(over(f"{name} / warm command", name, names.WARM_COMMAND, 1.5) for name in waits),
        over(
            "first rewind and command / warm command",
            "first rewind and command",
            names.WARM_COMMAND,
            1.5,
        ),
        *(
            Target.of(
                f"{name}, less the tests / warm command",
                (our[name] - our[names.TESTS]) / our[names.WARM_COMMAND],
                "at most",
                2,
            )
            for name in (names.GRADE, names.LARGE_GRADE)
        ),
        over(
            f"{names.RECORDING} / {names.EMPTY_COMMAND}", names.RECORDING, names.EMPTY_COMMAND, 0.05
        ),
        over(f"{forks} / {names.WARM_GROUP}", forks, names.WARM_GROUP, 2),
        *(under_stock(name, name, 1) for name in (*waits, forks) if is_firecracker),
        under_stock("heavy snapshot until durable", names.HEAVY_DURABLE, 1),
        over_floor("resume", "resume"),
        under_stock("resume", "resume", 2 if is_firecracker else 5),
        over("rewind / resume", names.REWIND, "resume", 1.2),
        over("aenv ls / Python's own start", names.LISTING, names.PYTHON, 4),
        over_floor("burst", names.BURST),
        over("heavy pause / idle pause", names.HEAVY_PAUSE, "pause", 2),
        over("heavy snapshot / idle snapshot", names.HEAVY_SNAPSHOT, "snapshot", 4),
        under_stock("heavy pause", names.HEAVY_PAUSE, 20),
        under_stock("heavy snapshot", names.HEAVY_SNAPSHOT, 20),
        under_stock("read back", names.READ_BACK, 1.2),
        Target.of("second snapshot, MiB", our[names.SECOND_SNAPSHOT], "under", 16),
        over("last / first steps of the loop", names.LAST_STEPS, names.FIRST_STEPS, 1.2),
        under_stock("loop", names.LOOP, 10),
        over_floor("wide fork", "fork"),
        under_stock("wide fork", "fork", 10),
        *(over(f"last / first {n}", f"last {n}", f"first {n}", 2) for n in names.FORK_SERIES),
        over_floor("warm command", names.WARM_COMMAND),
        *(
            Target.of(f"{n}, aenv / raw file", our[n] / stock[n], "at least", 0.8)
            for n in names.DISK
        ),
        Target.of("idle memory, MiB", our[names.IDLE_MEMORY], "at most", idle_mib),
        Target.of("idle memory after a command, MiB", our[names.USED_MEMORY], "at most", idle_mib),
        Target.of("the same once idle, MiB", our[names.RESTED_MEMORY], "at most", idle_mib),
        Target.of("the same of all processes, MiB", our[names.PROCESS_MEMORY], "at most", idle_mib),
        Target.of("idle CPU, % of a core", our[names.IDLE_CPU] / 10, "at most", 0.2),
        over("resumed / idle memory", names.RESUMED_MEMORY, names.USED_MEMORY, 1.5),
        Target.of("overcommit", our[names.OVERCOMMIT], "at least", 15),
        *(
            over(f"{n}, many / few paused", f"{n}, many paused", f"{n}, few paused", 1.5)
            for n in names.CATALOG
        ),
        *(
            Target.of(f"{name}, ms", our[name], "under", limit)
            for name, limit in (("create", 50), ("resume", 50), ("pause", 100), ("snapshot", 100))
        ),
    ]
    return [target for target in found if not math.isnan(target.value)]


def show(results: Any, *, as_json: bool) -> None:
    """Print the results of a run or of a soak."""
    if as_json:
        print(json.dumps(asdict(results), indent=2))
    else:
        results.print()


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, with every column but the first aligned to the right."""
    numbers = (Column(heading, justify="right") for heading in headings[1:])
    table = Table(headings[0], *numbers, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(str(round(cell, 2) if isinstance(cell, float) else cell) for cell in row))
    Console(width=120, markup=False).print(table)


def print_measures(found: Iterable[Measure]) -> None:
    """Print each measure beside its baselines."""

    def cells(figures: Figures | None) -> list[str]:
        return [f"{figures.p50:.1f}", f"{figures.p99:.1f}"] if figures else ["", ""]

    rows = (
        [f"{m.name}, {m.unit}", m.aenv.samples, *cells(m.aenv)]
        + [cells(side)[0] for side in (m.stock, m.floor, m.runc)]
        for m in found
    )
    print_table(["measure", "samples", "p50", "p99", "stock p50", "floor p50", "runc p50"], rows)


def print_targets(found: Iterable[Target]) -> None:
    """Print each target, and whether it is met."""
    rows = ([t.name, t.value, f"{t.bound} {t.limit}", "yes" if t.met else "NO"] for t in found)
    print_table(["target", "value", "goal", "met"], rows)


def _add(svg: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(svg, tag, named).text = text


def draw(measures: Sequence[Measure], title: str) -> str:
    """Draw the times until a command's answer as SVG bars, on a logarithmic scale."""
    shown = [m for m in measures if m.unit == "ms" and m.stock and "command" in m.name]
    rows = [
        [(getattr(m, side), colour) for side, colour in _SIDES if getattr(m, side)] for m in shown
    ]
    decades = math.ceil(math.log10(max([10, *(figures.p50 for row in rows for figures, _ in row)])))
    width = _LEFT + decades * _DECADE + 60
    height = _TOP + sum(len(row) * _BAR + _GAP for row in rows) + 25
    style = {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "11"}
    svg = Element("svg", style, width=str(width), height=str(height))
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", f"Medians, in milliseconds: {title}", x=10, y=18)
    for number, (side, colour) in enumerate(_SIDES):
        _add(svg, "text", f"■ {side}", x=_LEFT + 60 * number, y=38, fill=colour)
    for decade in range(decades + 1):
        x = _LEFT + decade * _DECADE
        _add(svg, "line", x1=x, x2=x, y1=_TOP, y2=height - 25, stroke="#ddd")
        _add(svg, "text", f"{10**decade:,}", x=x, y=height - 10, text_anchor="middle")
    y = _TOP
    for measure, row in zip(shown, rows, strict=True):
        middle = y + len(row) * _BAR // 2 + 4
        _add(svg, "text", measure.name, x=_LEFT - 8, y=middle, text_anchor="end")
        for figures, colour in row:
            length = round(_DECADE * math.log10(max(1, figures.p50)))
            _add(svg, "rect", x=_LEFT, y=y, width=length, height=_BAR - 1, fill=colour)
            _add(svg, "text", f"{figures.p50:,.0f}", x=_LEFT + length + 4, y=y + _BAR - 2)
            y += _BAR
        y += _GAP
    indent(svg)
    return tostring(svg, "unicode") + "\n"
