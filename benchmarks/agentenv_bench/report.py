"""Turns samples into figures, and holds them against the targets."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from agentenv_bench import samples as names
from agentenv_bench.samples import Samples


@dataclass(frozen=True)
class Figures:
    p50: float
    p99: float
    samples: int

    @classmethod
    def of(cls, values: list[float]) -> Self:
        p50, p99 = (round(float(each), 1) for each in np.percentile(values, [50, 99]))
        return cls(p50, p99, len(values))


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    aenv: Figures
    stock: Figures | None
    floor: Figures | None


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    bound: Literal["at most", "at least", "under"]
    limit: float
    met: bool


def _target(
    name: str, value: float, bound: Literal["at most", "at least", "under"], limit: float
) -> Target:
    met = {"at most": value <= limit, "at least": value >= limit, "under": value < limit}[bound]
    return Target(name, round(value, 2), bound, limit, met)


@dataclass(frozen=True)
class Sides:
    aenv: Samples
    stock: Samples
    floor: Samples


def measures(sides: Sides) -> list[Measure]:
    def figures(samples: Samples, name: str) -> Figures | None:
        return Figures.of(samples[name]) if name in samples else None

    return [
        Measure(
            name,
            names.UNITS.get(name, "ms"),
            Figures.of(values),
            figures(sides.stock, name),
            figures(sides.floor, name),
        )
        for name, values in sides.aenv.items()
    ]


def _medians(samples: Samples) -> dict[str, float]:
    """What has not been measured is not a number."""
    found = {name: float(np.median(values)) for name, values in samples.items()}
    return defaultdict(
        lambda: math.nan, {re.sub(r"^fork \d+$", "fork", n): found[n] for n in found}
    )


def targets(sides: Sides, *, is_firecracker: bool) -> list[Target]:
    """Each is a ratio of medians from this one run, a size, or a time that others publish."""
    our, stock, floor = map(_medians, (sides.aenv, sides.stock, sides.floor))

    def over(name: str, first: str, second: str, limit: float) -> Target:
        return _target(name, our[first] / our[second], "at most", limit)

    def over_floor(name: str, measure: str) -> Target:
        return _target(f"{name}, aenv / floor", our[measure] / floor[measure], "at most", 1.5)

    def under_stock(name: str, measure: str, limit: float) -> Target:
        return _target(f"{name}, stock / aenv", stock[measure] / our[measure], "at least", limit)

    found = [
        over(
            "create and command / later command", names.CREATE_AND_COMMAND, names.LATER_COMMAND, 2
        ),
        over_floor("resume", "resume"),
        under_stock("resume", "resume", 1 if is_firecracker else 5),
        over("rewind / resume", names.REWIND, names.RESUME_BESIDE, 1.2),
        over("aenv ls / Python's own start", names.LISTING, names.PYTHON, 4),
        over_floor("burst", names.BURST),
        over("heavy pause / idle pause", names.HEAVY_PAUSE, "pause", 2),
        over("heavy snapshot / idle snapshot", names.HEAVY_SNAPSHOT, "snapshot", 4),
        under_stock("heavy pause", names.HEAVY_PAUSE, 20),
        under_stock("heavy snapshot", names.HEAVY_SNAPSHOT, 20),
        under_stock("read back", names.READ_BACK, 1.2),
        _target("second snapshot, MiB", our[names.SECOND_SNAPSHOT], "under", 16),
        over("last / first steps of the loop", names.LAST_STEPS, names.FIRST_STEPS, 1.2),
        under_stock("loop", names.LOOP, 10),
        over_floor("wide fork", "fork"),
        under_stock("wide fork", "fork", 10),
        *(
            over(f"last / first {each}", f"last {each}", f"first {each}", 2)
            for each in ("fork of one parent", "fork in a chain")
        ),
        over_floor("later command", names.LATER_COMMAND),
        *(_target(f"{n}, aenv / raw file", our[n] / stock[n], "at least", 0.8) for n in names.DISK),
        *(
            _target(f"{name}, MiB", our[measure], "at most", 12 if is_firecracker else 40)
            for name, measure in (
                ("idle memory", names.IDLE_MEMORY),
                ("idle memory after a command", names.USED_MEMORY),
            )
        ),
        _target("idle CPU, % of a core", our[names.IDLE_CPU] / 10, "at most", 0.2),
        over("resumed / idle memory", names.RESUMED_MEMORY, names.USED_MEMORY, 1.5),
        _target("overcommit", our[names.OVERCOMMIT], "at least", 15),
        *(
            over(f"{each}, many / few paused", f"{each}, many paused", f"{each}, few paused", 1.5)
            for each in names.CATALOG
        ),
        *(
            _target(f"{name}, ms", our[name], "under", limit)
            for name, limit in (("create", 50), ("resume", 50), ("pause", 100), ("snapshot", 100))
        ),
    ]
    return [target for target in found if not math.isnan(target.value)]
