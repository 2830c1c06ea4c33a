"""What the functions give."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

Fault = Literal["workload", "platform"]
Reason = Literal[
    "killed",
    "expired",
    "guest_shutdown",
    "guest_panic",
    "out_of_memory",
    "vmm_crash",
    "storage_failure",
    "node_lost",
    "start_failure",
    "unknown",
]


@dataclass(frozen=True)
class Ending:
    reason: Reason
    # None only if the reason is unknown.
    fault: Fault | None
    message: str
    ended_at: datetime


@dataclass(frozen=True)
class Snapshot:
    snapshot_id: str
    names: tuple[str, ...]
    # None for a root.
    parent_id: str | None
    # The sandbox that it was taken from, and the template that its line began with.
    sandbox_id: str | None
    template_id: str | None
    created_at: datetime
    # Those that are alive, and have this as their latest snapshot.
    sandboxes: tuple[str, ...]


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "removed", "modified"]
    type: Literal["file", "directory", "symlink", "other"]
    size: int
