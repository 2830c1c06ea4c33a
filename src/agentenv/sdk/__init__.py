"""What E2B's SDK lacks, as functions of its `Sandbox` objects.

`agentenv.sdk.aio` has the same functions for `AsyncSandbox`. Both need `pip install e2b`, and raise
that package's exceptions. They load on first use, because the `aenv` command uses `client` and
`guest`, and must start quickly and without `e2b`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Change",
    "Ending",
    "Fault",
    "Reason",
    "Snapshot",
    "diff",
    "ending",
    "fault",
    "prune",
    "rewind",
    "rollouts",
    "tree",
]

if TYPE_CHECKING:
    from agentenv.sdk.blocking import (
        Change,
        Ending,
        Fault,
        Reason,
        Snapshot,
        diff,
        ending,
        fault,
        prune,
        rewind,
        rollouts,
        tree,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("agentenv.sdk.blocking"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
