"""What E2B's SDK lacks, for its `Sandbox` objects. `agentenv.sdk.aio` has the same for
`AsyncSandbox`. It needs `pip install e2b`, and raises that package's exceptions."""

from agentenv.sdk.blocking import diff, ending, fault, prune, rewind, rollouts, tree
from agentenv.sdk.results import Change, Ending, Fault, Reason, Snapshot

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
