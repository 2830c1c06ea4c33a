"""The route that sums up a key's sandboxes: how many there are, and how they start and end."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import APIRouter, Query
from sqlalchemy import Connection, Table, func, select
from typing_extensions import TypedDict

from agentenv.runtime import endings
from agentenv.runtime.endings import Fault, Reason
from agentenv.runtime.records import State
from agentenv.runtime.telemetry.starts import KEPT_SECONDS, SLOT_SECONDS, StartCount
from agentenv.server.control.dependencies import ThisNode
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import sandboxes

router = APIRouter()

_INTERVALS = 60

Span = Annotated[int, Query(ge=_INTERVALS * SLOT_SECONDS, le=KEPT_SECONDS)]


class Interval(TypedDict):
    """What happened from `timestampUnix` to the next interval. Endings are counted by fault."""

    timestampUnix: int
    starts: int
    failedStarts: int
    totalWaitSeconds: float
    longestWaitSeconds: float
    workloadEndings: int
    platformEndings: int
    unknownEndings: int


class EndingTotal(TypedDict):
    """How many sandboxes ended for one reason, and through one side's fault."""

    reason: Reason
    fault: Fault | None
    count: int


class RunSummary(TypedDict):
    """The sandboxes that the caller may see. `key` names the caller, and is null for the operator.

    `running` includes those that are `hibernating`. Starts are creates, forks, resumes and rewinds.
    Starts and hibernation on a cluster's `silentNodes`, which did not answer, are not counted.
    """

    key: str | None
    running: int
    hibernating: int
    paused: int
    intervals: list[Interval]
    endings: list[EndingTotal]
    silentNodes: list[str]


@dataclass(frozen=True)
class Window:
    """The latest intervals of time. Each begins at a multiple of its length, so nodes agree."""

    since: int
    interval_seconds: int

    @classmethod
    def of_last(cls, seconds: int) -> Self:
        """Divide about so many seconds, up to now, into intervals."""
        length = seconds // (_INTERVALS * SLOT_SECONDS) * SLOT_SECONDS
        return cls((int(time.time()) // length - _INTERVALS + 1) * length, length)

    @property
    def times(self) -> list[int]:
        """The Unix time at which each interval begins."""
        return [self.since + number * self.interval_seconds for number in range(_INTERVALS)]


def summarize(
    db: Connection, table: Table, window: Window, starts: Mapping[int, StartCount]
) -> RunSummary:
    """Sum up a node's or a cluster's table of sandboxes. The caller adds those that hibernate."""
    query = select(table.c.state, func.count()).where(owners.visible(table.c.owner))
    states = Counter(dict(db.execute(query.group_by(table.c.state)).all()))
    by_time = Counter[tuple[int, Fault | None]]()
    by_cause = Counter[tuple[Reason, Fault | None]]()
    for ended in endings.count_by_interval(db, window.since, window.interval_seconds):
        by_time[ended.time, ended.fault] += ended.sandboxes
        by_cause[ended.reason, ended.fault] += ended.sandboxes

    def describe(start: int) -> Interval:
        count = starts.get(start, StartCount())
        return {
            "timestampUnix": start,
            "starts": count.started,
            "failedStarts": count.failed,
            "totalWaitSeconds": round(count.total_wait_seconds, 4),
            "longestWaitSeconds": round(count.longest_wait_seconds, 4),
            "workloadEndings": by_time[start, Fault.WORKLOAD],
            "platformEndings": by_time[start, Fault.PLATFORM],
            "unknownEndings": by_time[start, None],
        }

    return {
        "key": owners.current.get() or None,
        "running": states[State.RUNNING],
        "hibernating": 0,
        "paused": states[State.PAUSED],
        "intervals": list(map(describe, window.times)),
        "endings": [
            {"reason": reason, "fault": fault, "count": count}
            for (reason, fault), count in by_cause.most_common()
        ],
        "silentNodes": [],
    }


@router.get("/summary")
async def summary(node: ThisNode, seconds: Span = 3600) -> RunSummary:
    """Count sandboxes by state, and the starts, waits and endings of the last `seconds`."""
    window = Window.of_last(seconds)
    starts = node.sandboxes.starts.by_interval(window.since, window.interval_seconds)
    found = await node.store.database.run(summarize, sandboxes, window, starts)
    found["hibernating"] = sum(
        instance.is_hibernating and owners.may_see(instance.sandbox.spec.owner)
        for instance in node.sandboxes.instances.live()
    )
    return found
