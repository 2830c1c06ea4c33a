"""`aenv bench`: the server beside the stock VMM, in one run. Start reading at `run`."""

from enum import StrEnum, auto


class Part(StrEnum):
    """A part of the benchmark. They run in this order."""

    LIFECYCLE = auto()
    REWIND = auto()
    CLIENT = auto()
    FORKS = auto()
    TRAINING = auto()
    GRADING = auto()
    HEAVY = auto()
    LOOP = auto()
    CHAINS = auto()
    DISK = auto()
    BURST = auto()
    IDLE = auto()
    OVERCOMMIT = auto()
    CATALOG = auto()
