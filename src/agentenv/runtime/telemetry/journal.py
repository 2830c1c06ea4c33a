"""What has happened to sandboxes. It outlasts them by a week. Each function is in a transaction."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update
from sqlalchemy.dialects.sqlite import insert as upsert

from agentenv.runtime.guest.history import CommandFinished, CommandStarted
from agentenv.storage.catalog.schema import commands, endings, events, now, refusals

RETENTION_MICROSECONDS = 7 * 24 * 3600 * 10**6
LIFECYCLE, CONSOLE = "lifecycle", "console"

# Of each source.
_MOST_LINES = 5000
_OWN = select(events.c.id).filter_by(sandbox_id=bindparam("sandbox_id"), source=bindparam("source"))
_TRIM = delete(events).where(events.c.id.in_(_OWN.order_by(events.c.id.desc()).offset(_MOST_LINES)))


class Event(NamedTuple):
    time: int
    source: str
    text: str


def note(db: Connection, sandbox_id: str, *texts: str, source: str = LIFECYCLE) -> None:
    own = {"sandbox_id": sandbox_id, "source": source}
    if texts:
        # No two have one time, which is what a client pages by.
        start = now()
        rows = [{**own, "time": start + at, "text": text} for at, text in enumerate(texts)]
        db.execute(insert(events), rows)
        db.execute(_TRIM, own)


def read(db: Connection, sandbox_id: str) -> list[Event]:
    query = select(events).filter_by(sandbox_id=sandbox_id).order_by(events.c.id)
    return [Event(row.time, row.source, row.text) for row in db.execute(query)]


def count_refusals(db: Connection, sandbox_id: str, runs: Mapping[str, Mapping[str, int]]) -> None:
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
    query = select(refusals.c.destination, func.sum(refusals.c["count"]))
    query = query.where(refusals.c.sandbox_id == sandbox_id).group_by(refusals.c.destination)
    return [(destination, count) for destination, count in db.execute(query)]


def prune(db: Connection) -> None:
    old = select(endings.c.sandbox_id).where(endings.c.ended_at < now() - RETENTION_MICROSECONDS)
    for table in (events, refusals, commands, endings):
        db.execute(delete(table).where(table.c.sandbox_id.in_(old)))


MAX_COMMANDS = 100


def add_commands(
    db: Connection, sandbox_id: str, notes: Iterable[CommandStarted | CommandFinished]
) -> None:
    own = select(commands.c.id).filter_by(sandbox_id=sandbox_id).order_by(commands.c.id.desc())
    rows: list[dict[str, object]] = []
    latest: dict[int, dict[str, object]] = {}
    for note in notes:
        if isinstance(note, CommandStarted):
            values = {"sandbox_id": sandbox_id, "pid": note.pid, "start": vars(note)}
            latest[note.pid] = {**values, "finish": None}
            rows.append(latest[note.pid])
        elif note.pid in latest:
            latest[note.pid]["finish"] = latest[note.pid]["finish"] or vars(note)
        else:
            its = commands.c.id.in_(own.filter_by(pid=note.pid).limit(1))
            change = update(commands).where(its, commands.c.finish.is_(None))
            db.execute(change.values(finish=vars(note)))
    if rows:
        db.execute(insert(commands), rows[-MAX_COMMANDS:])
        db.execute(delete(commands).where(commands.c.id.in_(own.offset(MAX_COMMANDS))))


def read_commands(
    db: Connection, sandbox_id: str
) -> list[tuple[CommandStarted, CommandFinished | None]]:
    """Oldest first."""
    query = select(commands).filter_by(sandbox_id=sandbox_id).order_by(commands.c.id)
    return [
        (CommandStarted(**row.start), row.finish and CommandFinished(**row.finish))
        for row in db.execute(query)
    ]
