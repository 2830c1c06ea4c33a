"""Finds in transcripts where sandboxes' present states come from, and how they were graded."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, select

from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import steps

_KINDS = "created", "forked", "restored", "rewound", "snapshot", "graded"
_STEPS = select(steps).where(
    steps.c.sandbox_id == bindparam("key"),
    steps.c.owner == bindparam("owner"),
    steps.c.kind.in_(_KINDS),
)
# A fork of a fork of a fork, and so on, is followed this far in search of a snapshot.
_MAX_GENERATIONS = 100


@dataclass(frozen=True)
class Origin:
    """Where a sandbox stands in the tree of snapshots and forks."""

    # The latest snapshot or template that it had taken or come from, perhaps through its parents.
    snapshot_id: str | None
    # The sandbox that it was forked from, unless it has been rewound or snapshotted since.
    parent_id: str | None
    grade_exit_code: int | None
    # The time of the latest step that this rests on.
    time: int


def find(db: Connection, sandbox_ids: Iterable[str]) -> dict[str, Origin]:
    """Return the origins of those of the current owner's sandboxes that have steps on this node."""

    @functools.cache
    def steps_of(sandbox_id: str) -> list[Step]:
        rows = db.execute(_STEPS, {"key": sandbox_id, "owner": owners.current.get()})
        found = [Step(row.kind, json.loads(row.facts), row.time) for row in rows]
        return sorted(found, key=lambda step: step.time)

    def last_move(sandbox_id: str, until: int) -> Step | None:
        moves = (step for step in reversed(steps_of(sandbox_id)) if step.kind != "graded")
        return next((step for step in moves if step.time <= until), None)

    def snapshot_behind(step: Step | None) -> str | None:
        for _ in range(_MAX_GENERATIONS):
            if not step or "snapshotID" in step.facts or not step.source:
                break
            step = last_move(*step.source)
        return step.facts.get("snapshotID") if step else None

    origins = {}
    for sandbox_id in sandbox_ids:
        if own := steps_of(sandbox_id):
            move = last_move(sandbox_id, own[-1].time)
            grades = [step.facts["exitCode"] for step in own if step.kind == "graded"]
            origins[sandbox_id] = Origin(
                snapshot_id=snapshot_behind(move),
                parent_id=move.facts.get("parentID") if move else None,
                grade_exit_code=grades[-1] if grades else None,
                time=own[-1].time,
            )
    return origins
