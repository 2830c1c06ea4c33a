"""Turns samples into figures, and holds them against the targets."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from agentenv.bench.scenarios import HEAVY_PAUSE, READ_BACK, SECOND_SNAPSHOT, Samples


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


def measures(ours: Samples, stock: Samples) -> list[Measure]:
    return [
        Measure(
            name,
            "MiB" if name == SECOND_SNAPSHOT else "ms",
            Figures.of(values),
            Figures.of(stock[name]) if name in stock else None,
        )
        for name, values in ours.items()
    ]


def targets(ours: Samples, stock: Samples) -> list[Target]:
    """Each is a ratio of medians from this one run, or a size."""
    our, their = (
        {name: float(np.median(values)) for name, values in samples.items()}
        for samples in (ours, stock)
    )
    return [
        _target("heavy pause / idle pause", our[HEAVY_PAUSE] / our["pause"], "at most", 2),
        _target("heavy pause, stock / aenv", their[HEAVY_PAUSE] / our[HEAVY_PAUSE], "at least", 10),
        _target("read back, stock / aenv", their[READ_BACK] / our[READ_BACK], "at least", 1),
        _target("second snapshot, MiB", our[SECOND_SNAPSHOT], "under", 16),
        *(
            _target(
                f"last / first {each}", our[f"last {each}"] / our[f"first {each}"], "at most", 2
            )
            for each in ("fork of one parent", "fork in a chain")
        ),
    ]
