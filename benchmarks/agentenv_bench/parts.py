"""The parts of the benchmark, in the order that they run."""

from enum import StrEnum, auto


class Part(StrEnum):
    LIFECYCLE = auto()
    REWIND = auto()
    CLIENT = auto()
    FORKS = auto()
    HEAVY = auto()
    LOOP = auto()
    CHAINS = auto()
    DISK = auto()
    BURST = auto()
    IDLE = auto()
    OVERCOMMIT = auto()
    CATALOG = auto()
