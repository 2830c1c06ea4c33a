"""What has happened to each sandbox: its events, and its connections that did not work.

These outlast a sandbox by a week. Each function is part of a transaction.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from agentenv.runtime.network.rules import ConnectionCounts
from agentenv.runtime.telemetry import transcript
from agentenv.runtime.telemetry.transcript import RETENTION_MICROSECONDS, Step
from agentenv.storage.catalog.schema import endings, events, now, refusals, steps

LIFECYCLE, CONSOLE = "lifecycle", "console"

# A sandbox keeps this many lines of each source.
_MAX_LINES = 5000
# A scan of ports must not push the commands out of a transcript.
_MAX_CONNECTION_STEPS = 32
_OWN = select(events.c.id).filter_by(sandbox_id=bindparam("sandbox_id"), source=bindparam("source"))
_TRIM = delete(events).where(events.c.id.in_(_OWN.order_by(events.c.id.desc()).offset(_MAX_LINES)))
_NOTE = insert(events)


class Event(NamedTuple):
    """One line of a sandbox's log."""

    time: int
    source: str
    text: str


def note(db: Connection, sandbox_id: str, *texts: str, source: str = LIFECYCLE) -> None:
    """Add lines to a sandbox's log."""
    own = {"sandbox_id": sandbox_id, "source": source}
    if texts:
        # Clients page by time, so no two events may have the same.
        start = now()
        rows = [{**own, "time": start + at, "text": text} for at, text in enumerate(texts)]
        db.execute(_NOTE, rows)
        db.execute(_TRIM, own)


def read(db: Connection, sandbox_id: str) -> list[Event]:
    """Return a sandbox's log, oldest first."""
    query = select(events).filter_by(sandbox_id=sandbox_id).order_by(events.c.id)
    return [Event(row.time, row.source, row.text) for row in db.execute(query)]


def count_connections(
    db: Connection, sandbox_id: str, owner: str, counters: Iterable[ConnectionCounts]
) -> None:
    """Save the counts of connections that did not work, and put the new ones in the transcript."""
    for epoch, outcome, counts in counters:
        own = {"sandbox_id": sandbox_id, "epoch": epoch}
        query = select(refusals.c.destination, refusals.c["count"]).filter_by(**own)
        news = counts - Counter(dict(db.execute(query).all()))
        if not news:
            continue
        rows = [{"destination": each, "count": counts[each], "outcome": outcome} for each in news]
        db.execute(insert(refusals).prefix_with("OR REPLACE"), [row | own for row in rows])
        for destination, count in news.most_common(_MAX_CONNECTION_STEPS):
            facts = {"destination": destination, "outcome": outcome, "count": count}
            transcript.add(db, sandbox_id, owner, Step("connection", facts))


def refusals_of(db: Connection, sandbox_id: str) -> Iterable[tuple[str, int]]:
    """Return how often each destination has been refused to a sandbox in all."""
    query = select(refusals.c.destination, func.sum(refusals.c["count"]))
    query = query.filter_by(sandbox_id=sandbox_id, outcome="refused").group_by(
        refusals.c.destination
    )
    return [(destination, count) for destination, count in db.execute(query)]


def prune(db: Connection) -> None:
    """Delete all that is kept of the sandboxes that ended over a week ago."""
    old = select(endings.c.sandbox_id).where(endings.c.ended_at < now() - RETENTION_MICROSECONDS)
    for table in (events, refusals, steps, endings):
        db.execute(delete(table).where(table.c.sandbox_id.in_(old)))
