"""The latest commands that clients have run in each sandbox. Each function is in a transaction."""

from collections.abc import Iterable

from sqlalchemy import Connection, delete, insert, select, update

from agentenv.catalog.schema import commands
from agentenv.guest.history import Finish, Start

MOST_COMMANDS = 100


def add(db: Connection, sandbox_id: str, notes: Iterable[Start | Finish]) -> None:
    own = select(commands.c.id).filter_by(sandbox_id=sandbox_id).order_by(commands.c.id.desc())
    rows: list[dict[str, object]] = []
    latest: dict[int, dict[str, object]] = {}
    for note in notes:
        if isinstance(note, Start):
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
        db.execute(insert(commands), rows[-MOST_COMMANDS:])
        db.execute(delete(commands).where(commands.c.id.in_(own.offset(MOST_COMMANDS))))


def read(db: Connection, sandbox_id: str) -> list[tuple[Start, Finish | None]]:
    """Oldest first."""
    query = select(commands).filter_by(sandbox_id=sandbox_id).order_by(commands.c.id)
    return [(Start(**row.start), row.finish and Finish(**row.finish)) for row in db.execute(query)]
