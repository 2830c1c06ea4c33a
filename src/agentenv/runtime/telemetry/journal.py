"""What has happened to each sandbox: its events, refused connections and commands.

These outlast a sandbox by a week. Each function is part of a transaction.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update
from sqlalchemy.dialects.sqlite import insert as upsert

from agentenv.runtime.guest.client import CommandFinished, CommandStarted
from agentenv.storage.catalog.schema import commands, endings, events, now, refusals

RETENTION_MICROSECONDS = 7 * 24 * 3600 * 10**6
LIFECYCLE, CONSOLE = "lifecycle", "console"

# A sandbox keeps this many lines of each source.
_MAX_LINES = 5000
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


def count_refusals(db: Connection, sandbox_id: str, runs: Mapping[str, Mapping[str, int]]) -> None:
    """Save how often each destination has been refused, in each run of counters."""
    rows = [
        {"sandbox_id": sandbox_id, "epoch": epoch, "destination": destination, "count": count}
        for epoch, counts in runs.items()
        for destination, count in counts.items()
    ]
    if rows:
        change = upsert(refusals)
        newer = {"count": func.max(refusals.c["count"], change.excluded["count"])}
        db.execute(
            change.on_conflict_do_update(index_elements=refusals.primary_key, set_=newer), rows
        )


def refusals_of(db: Connection, sandbox_id: str) -> Iterable[tuple[str, int]]:
    """Return how often each destination has been refused to a sandbox in all."""
    query = select(refusals.c.destination, func.sum(refusals.c["count"]))
    query = query.where(refusals.c.sandbox_id == sandbox_id).group_by(refusals.c.destination)
    return [(destination, count) for destination, count in db.execute(query)]


def prune(db: Connection) -> None:
    """Delete all that is kept of the sandboxes that ended over a week ago."""
    old = select(endings.c.sandbox_id).where(endings.c.ended_at < now() - RETENTION_MICROSECONDS)
    for table in (events, refusals, commands, endings):
        db.execute(delete(table).where(table.c.sandbox_id.in_(old)))


MAX_COMMANDS = 100
_ADD_COMMAND = insert(commands)
_COMMANDS = (
    select(commands.c.id).filter_by(sandbox_id=bindparam("key")).order_by(commands.c.id.desc())
)
_TRIM_COMMANDS = delete(commands).where(commands.c.id.in_(_COMMANDS.offset(MAX_COMMANDS)))


def add_commands(
    db: Connection, sandbox_id: str, new_events: Iterable[CommandStarted | CommandFinished]
) -> None:
    """Save the starts and ends of commands, keeping only a sandbox's latest."""
    rows: list[dict[str, object]] = []
    latest: dict[int, dict[str, object]] = {}
    for event in new_events:
        if isinstance(event, CommandStarted):
            values = {"sandbox_id": sandbox_id, "pid": event.pid, "start": vars(event)}
            latest[event.pid] = {**values, "finish": None}
            rows.append(latest[event.pid])
        elif event.pid in latest:
            latest[event.pid]["finish"] = latest[event.pid]["finish"] or vars(event)
        else:
            is_this_one = commands.c.id.in_(_COMMANDS.filter_by(pid=event.pid).limit(1))
            change = update(commands).where(is_this_one, commands.c.finish.is_(None))
            db.execute(change.values(finish=vars(event)), {"key": sandbox_id})
    if rows:
        db.execute(_ADD_COMMAND, rows[-MAX_COMMANDS:])
        db.execute(_TRIM_COMMANDS, {"key": sandbox_id})


def read_commands(
    db: Connection, sandbox_id: str
) -> list[tuple[CommandStarted, CommandFinished | None]]:
    """Return a sandbox's latest commands, oldest first."""
    query = select(commands).filter_by(sandbox_id=sandbox_id).order_by(commands.c.id)
    return [
        (CommandStarted(**row.start), row.finish and CommandFinished(**row.finish))
        for row in db.execute(query)
    ]
