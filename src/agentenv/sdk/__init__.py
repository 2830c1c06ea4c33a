"""What E2B's SDK lacks, as functions of its `Sandbox` objects.

`agentenv.sdk.aio` has the same functions for `AsyncSandbox`. Both need `pip install e2b`, and raise
that package's exceptions.
"""

from agentenv.sdk.groups import Group, rollouts
from agentenv.sdk.outcomes import (
    Ending,
    Fault,
    Grade,
    Reason,
    RunResult,
    ending,
    fault,
    grade,
    run,
    transcript,
)
from agentenv.sdk.runs import (
    Checkpoint,
    checkpoint,
    clean,
    delete_checkpoint,
    list_checkpoints,
    restore,
)
from agentenv.sdk.snapshots import (
    Change,
    Snapshot,
    diff,
    expire,
    label,
    list_snapshots,
    patch,
    pause,
    prune,
    rewind,
    snapshot,
    tree,
)

__all__ = [
    "Change",
    "Checkpoint",
    "Ending",
    "Fault",
    "Grade",
    "Group",
    "Reason",
    "RunResult",
    "Snapshot",
    "checkpoint",
    "clean",
    "delete_checkpoint",
    "diff",
    "ending",
    "expire",
    "fault",
    "grade",
    "label",
    "list_checkpoints",
    "list_snapshots",
    "patch",
    "pause",
    "prune",
    "restore",
    "rewind",
    "rollouts",
    "run",
    "snapshot",
    "transcript",
    "tree",
]
